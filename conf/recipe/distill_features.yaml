# @package _global_
# Our recipe for distilling from a teacher that has no heads.
# Linear layers on the student's CLS and patch tokens predict the teacher's tokens.
defaults:
  - distill
  - _self_
run: {steps: 25000}
distill: {loss: features}
crops: {local_count: 0}
masks: {share: 1.0, ratio: [1.0, 1.0]}  # in distillation, masks only select the patches for the loss
loss: {koleo_weight: 0.0}
