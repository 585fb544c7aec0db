# @package _global_
# Our recipe for adapting released weights in ten minutes on one CPU core, or in seconds on a GPU.
# New heads would learn nothing in that time, so there are none. The neighbour loss needs neither heads nor a teacher.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 200, needs: [init.weights]}
batch: {size: 32, micro: 32}
crops: {global_size: 112, global_area: [0.4, 1.0], local_count: 0}
colour: {blur: [0.0, 0.0, 0.0], solarise: 0.0}
heads:
  cls: {last_layer: none}
  patch_mode: none
neighbours: {weight: 1.0}
loss: {koleo_weight: 0.0}
schedule:
  lr_scaling: none
  lr: {peak: 5.0e-5, end: 0.0, warmup: {share: 0.1}}
  momentum: {peak: 0.9}
eval: {every: 100, holdout: 0.1}
