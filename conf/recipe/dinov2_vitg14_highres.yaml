# @package _global_
# DINOv2's finish at 518 px, with every schedule squeezed into its length.
# Its learning rate is not published; ours is a tenth.
defaults:
  - dinov2_vitg14
  - _self_
run: {steps: 10000, needs: [init.weights]}
init: {carry: teacher, resize_table: true}
crops: {global_size: 518}
schedule:
  lr: {peak: 2.0e-5}
compute: {recompute: full}
