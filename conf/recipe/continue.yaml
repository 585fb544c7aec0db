# @package _global_
# Our recipe for adapting released weights to other images, in an hour or more on a GPU.
# New heads teach nothing for hundreds of steps. The neighbour loss teaches from the first, so nothing is frozen.
# The learning rate is that of nanopath, which continues DINOv2 on pathology tiles without a frozen phase too.
defaults:
  - /method: dinov3
  - _self_
run:
  auto: {epochs: 50, least_steps: 1000, most_steps: 50000, images_per_prototype: 16}
  needs: [init.weights]
batch: {size: 64, micro: 32}
neighbours: {weight: 1.0, memory_size: 16384}
optim: {layer_decay: 0.9}
schedule:
  lr_scaling: none
  lr: {peak: 1.0e-4, end: 1.0e-6, warmup: {share: 0.1}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.99}
  temperature: {start: 0.04, peak: 0.04}
checkpoint: {every: 500}
eval: {every: 500, holdout: 0.1, source_size_images: 2000}
