# @package _global_
# iBOT ViT-S/16 on ImageNet-1k, as published (16 GPUs).
defaults:
  - /method: ibot
  - _self_
  - override /model: vit_s
run: {epochs: 800}
batch: {size: 1024, micro: 64}
schedule:
  lr: {warmup: {share: 0.0125}}  # 10 epochs
  temperature: {peak: 0.07, warmup: {share: 0.0375}}  # 30 epochs
  freeze: {share: 0.00125}  # 1 epoch
