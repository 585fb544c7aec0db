# @package _global_
# DINO ViT-S/16 "boosted", as published (16 GPUs).
defaults:
  - dino_vits16
  - _self_
run: {epochs: 300}
batch: {size: 1024}
heads:
  cls: {last_layer: gain}
schedule:
  lr: {warmup: {share: 0.0333333333}}  # 10 epochs
  temperature: {peak: 0.07, warmup: {share: 0.1}}  # 30 epochs
  freeze: {share: 0.0033333333}  # 1 epoch
