# @package _global_
# Our recipe for adapting released weights to other images, in an hour or more on a GPU.
# New heads teach nothing for hundreds of steps. The neighbour loss teaches from the first, so nothing is frozen.
# Averaged over the blocks, the learning rate is about that of nanopath, which continues DINOv2 on pathology tiles.
defaults:
  - /method: dinov3
  - _self_
run:
  auto: {epochs: 20, least_steps: 500, most_steps: 50000}
  needs: [init.weights]
batch: {size: 64, micro: 32}
heads:
  cls: {prototypes: 0}  # They follow the number of images.
  patch: {prototypes: 0}
neighbours: {weight: 1.0, memory_size: 16384}
optim: {layer_decay: 0.9}
schedule:
  lr_scaling: none
  lr: {peak: 5.0e-5, end: 1.0e-6, warmup: {share: 0.1}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.99}
  temperature: {start: 0.04, peak: 0.04}
checkpoint: {every: 500}
eval: {every: 500, holdout: 0.1, source_size_images: 2000}
