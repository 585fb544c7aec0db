# @package _global_
# DINOv3's distillation into one student. These are the published settings of the late stage.
# For a student that starts from random weights, the paper trains for 1,000,000 steps.
defaults:
  - dinov3_7b
  - _self_
  - override /model: vit_s
run: {steps: 25000, needs: [distill.teacher]}
batch: {size: 1920, micro: 40}
model: {qkv_bias: masked_key, local_norm: false, drop_path: 0.0}
optim: {betas: [0.9, 0.999], clip: 3.0, layer_decay: 0.99}
schedule:
  lr: {peak: 0.0, end: 2.0e-4, warmup: {share: 0}, decay: {share: 0.5}}  # a rise to 4 × 5e-5 in 12,500 steps
  momentum: {end: 1.0}
  temperature: {warmup: {share: 0}}
  freeze: {share: 0}
compute: {sharding: hybrid, float8: none}
