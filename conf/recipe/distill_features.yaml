# @package _global_
# Our own: linear maps of the student's CLS and patch tokens predict the teacher's, so the teacher needs no heads.
defaults:
  - distill
  - _self_
run: {steps: 25000}
distill: {loss: features}
crops: {local_count: 0}
masks: {share: 1.0, ratio: [1.0, 1.0]}  # in distillation they only choose the patches that count
loss: {koleo_weight: 0.0}
