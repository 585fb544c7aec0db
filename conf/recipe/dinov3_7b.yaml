# @package _global_
# DINOv3 7B pretraining, as published (256 GPUs).
defaults:
  - /method: dinov3
  - _self_
  - override /model: vit_7b
run: {steps: 1000000}
batch: {size: 4096, micro: 16}
model:
  registers: 4
  qkv_bias: none
  norm_eps: 1.0e-5
  local_norm: true
  rope_rescale: 2.0
  drop_path: 0.4
heads:
  cls: {hidden: 8192, bottleneck: 512, prototypes: 262144}
  patch: {hidden: 4096, bottleneck: 384, prototypes: 98304}
crops: {global_size: 256, local_size: 112, flip: 0.0}
optim: {betas: [0.9, 0.99], clip: 30.0, layer_decay: 0.98}
schedule:
  exact_end: true
  scale_lr_end: true
  lr: {peak: 2.0e-4, warmup: {share: 0.1}}  # 4 × 5e-5; 100,000 steps
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.994}
  temperature: {warmup: {share: 0.1}}  # 100,000 steps
  freeze: {share: 0.005}  # 5,000 steps
compute: {sharding: full, float8: rowwise}
