# @package _global_
# DINO ViT-S/16 on ImageNet-1k, as published (8 GPUs).
defaults:
  - /method: dino
  - _self_
  - override /model: vit_s
run: {epochs: 100}
batch: {size: 512, micro: 64}
schedule:
  lr: {warmup: {share: 0.1}}  # 10 epochs
  freeze: {share: 0.01}  # 1 epoch
