# @package _global_
# DINOv2's short ViT-L/16 recipe for ImageNet-1k, as published (32 GPUs).
defaults:
  - /method: dinov2
  - _self_
  - override /model: vit_l
run: {steps: 125000}
batch: {size: 2048, micro: 64}
model: {drop_path: 0.3}
heads:
  cls: {hidden: 2048, bottleneck: 256, prototypes: 65536}
  patch_mode: shared
loss: {targets: centering}
optim: {layer_decay: 0.9}
schedule:
  lr: {peak: 4.0e-3, end: 1.0e-6, warmup: {share: 0.1}}  # 12,500 steps
  weight_decay: {peak: 0.04, end: 0.4}
  momentum: {peak: 0.992, end: 1.0}
  temperature: {warmup: {share: 0.3}}  # 37,500 steps
  freeze: {share: 0.01}  # 1,250 steps
