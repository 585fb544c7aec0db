# @package _global_
# DINOv2 ViT-L/14 for ImageNet-22k, as published (96 GPUs).
defaults:
  - dinov2_vitg14
  - _self_
  - override /model: vit_l
batch: {micro: 32}
model: {ffn: swiglu}
