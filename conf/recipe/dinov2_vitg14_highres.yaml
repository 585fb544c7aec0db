# @package _global_
# DINOv2's final stage at 518 px. Every schedule is compressed to the stage's length.
# The learning rate of this stage is not published. We use a tenth of the pretraining's rate.
defaults:
  - dinov2_vitg14
  - _self_
run: {steps: 10000, needs: [init.weights]}
init: {carry: teacher, resize_table: true}
crops: {global_size: 518}
schedule:
  lr: {peak: 2.0e-5}
