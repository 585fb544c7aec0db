# @package _global_
# Our version of the papers' distillation, for one GPU or a few.
# The student may have any size, and starts from random weights.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 100000, needs: [distill.teacher]}
batch: {size: 256, micro: 32}
model: {registers: 4, norm_eps: 1.0e-5, qkv_bias: masked_key}
heads:  # if the teacher has heads, the student takes their numbers of prototypes
  cls: {hidden: "${dinotrain.times:2,${model.dim}}", bottleneck: 128, prototypes: 8192}
  patch: {hidden: "${dinotrain.times:2,${model.dim}}", bottleneck: 128, prototypes: 8192}
schedule:
  lr: {peak: 2.0e-3, end: 1.0e-6, warmup: {share: 0.05}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.994}
  temperature: {peak: 0.07}
