# @package _global_
# Our recipe for a short final stage at twice the usual crop size, for a model of any size.
# The initial weights also serve as the Gram teacher.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 5000, needs: [init.weights]}
init: {carry: teacher, resize_table: true}
batch: {size: 128, micro: 8}
crops: {global_size: 448, local_size: 112}  # multiples of 14 and of 16
optim: {layer_decay: 0.9}
gram: {crop_size: 672, max_refreshes: 0}
schedule:
  lr: {peak: 2.0e-4, end: 1.0e-6, warmup: {share: 0.1}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.996}
  temperature: {peak: 0.07}
  local_weight: {peak: 0.5}
  gram_weight: {peak: 1.5}
