# @package _global_
# DINOv3's Gram stage, as published. It continues the pretraining, and counts its steps from the end of that.
defaults:
  - dinov3_7b
  - _self_
run: {steps: 200000, needs: [init.weights]}
init: {carry: everything}
gram: {refresh_every: 10000, max_refreshes: 3}
schedule:
  lr: {peak: 1.2e-4, warmup: {share: 0}}  # 4 × 3e-5
  momentum: {peak: 0.999}
  temperature: {warmup: {share: 0}}
  freeze: {share: 0}
  local_weight: {peak: 1.0, end: 0.5, decay: {share: 0.005}}  # 1,000 steps
  gram_weight: {peak: 0.0, end: 2.0, decay: {share: 0.005}}
