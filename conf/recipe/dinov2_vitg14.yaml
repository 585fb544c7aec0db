# @package _global_
# DINOv2 ViT-g/14, as published (256 GPUs).
defaults:
  - /method: dinov2
  - _self_
  - override /model: vit_g
run: {steps: 625000}
batch: {size: 3072, micro: 12}
model: {patch_size: 14, drop_path: 0.4}
heads:
  cls: {hidden: 2048, bottleneck: 384, prototypes: 131072}
  patch: {hidden: 2048, bottleneck: 256, prototypes: 131072}
  patch_mode: separate
crops: {local_size: 98}
optim: {layer_decay: 1.0}
schedule:
  lr: {peak: 2.0e-4, end: 1.0e-6, warmup: {share: 0.16}}  # 100,000 steps
  weight_decay: {peak: 0.04, end: 0.2}
  momentum: {peak: 0.994, end: 1.0}
  temperature: {warmup: {share: 0.06}}  # 37,500 steps
  freeze: {share: 0.002}  # 1,250 steps
