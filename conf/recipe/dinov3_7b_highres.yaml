# @package _global_
# DINOv3's high-resolution stage, as published.
defaults:
  - dinov3_7b
  - _self_
run: {steps: 30000, needs: [init.weights]}
batch: {size: 2048, micro: 8}
init: {carry: teacher}
crops:
  global_size: 512  # the size for k-NN scores and for the saved backbone
  sizes:  # each row: the global, local and Gram crop sizes, and their share of the steps
    - [512, 112, 768, 0.3]
    - [768, 112, 1152, 0.3]
    - [768, 168, 1152, 0.3]
    - [768, 224, 1152, 0.05]
    - [768, 336, 1152, 0.05]
loss: {koleo_group: 16}
gram: {max_refreshes: 0}
schedule:
  lr: {peak: 0.0, end: 5.0e-5, warmup: {share: 0}, decay: {share: 0.33333333}}  # a rise to 4 × 1.25e-5 in 10,000 steps
  momentum: {peak: 0.999}
  temperature: {warmup: {share: 0}}
  freeze: {share: 0}
  local_weight: {peak: 0.5}
  gram_weight: {peak: 1.5}
