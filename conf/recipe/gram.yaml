# @package _global_
# Our version of dinov3_7b_gram for a model of any size.
# The networks, crops, batch size and optimizer state are taken from the earlier stage.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 10000, needs: [init.weights]}
init: {carry: everything}
optim: {layer_decay: 0.9}
gram: {refresh_every: 2500, max_refreshes: 3}
schedule:
  lr: {peak: 1.2e-4, end: 1.0e-6, warmup: {share: 0.02}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.996}
  temperature: {peak: 0.07}
  local_weight: {peak: 1.0, end: 0.5, decay: {share: 0.05}}
  gram_weight: {peak: 0.0, end: 2.0, decay: {share: 0.05}}
