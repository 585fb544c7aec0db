# @package _global_
# DINO ResNet-50 on ImageNet-1k, as published (8 GPUs).
defaults:
  - dino_vits16
  - _self_
  - override /model: resnet50
model: {patch_size: 32, drop_path: 0.0}
crops: {global_area: [0.14, 1.0], local_area: [0.05, 0.14]}
optim: {name: sgd}
schedule:
  lr: {peak: 0.03}
  weight_decay: {peak: 1.0e-4, end: 1.0e-4}
