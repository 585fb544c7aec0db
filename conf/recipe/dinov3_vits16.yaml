# @package _global_
# Derived, not published: dinov3_vitl16 cut down for one 24 GB GPU, about 100,000 images and a day.
defaults:
  - dinov3_vitl16
  - _self_
  - override /model: vit_s
run: {steps: 80000}  # 205 epochs of 100,000 images; a day at 240 images/s
batch: {size: 256, micro: 32}
model: {drop_path: 0.1, registers: 4, norm_eps: 1.0e-5, qkv_bias: masked_key}  # the shape of the released ViT-S
