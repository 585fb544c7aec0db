# @package _global_
# Our recipe for adapting released weights in ten minutes on one CPU core.
# New heads would learn nothing in that time, so there are none. The neighbour loss needs neither heads nor a teacher.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 300, needs: [init.weights]}
batch: {size: 32, micro: 32}
model: {patch_size: 14}  # The sizes below fit these patches. Weights with other patches get the nearest sizes that fit.
crops:
  global_size: 112
  global_area: [0.25, 1.0]
  local_count: 0
  local_size: 98
  sizes:  # Small crops teach nearly as much and cost far less. Only a row's first side and its share are used.
    - [56, 56, 56, 0.4]
    - [84, 84, 84, 0.35]
    - [112, 112, 112, 0.25]
colour: {blur: [0.0, 0.0, 0.0], solarise: 0.0}
heads:
  cls: {last_layer: none}
  patch_mode: none
neighbours:
  weight: 1.0
  memory_size: 4800
  max_image_size: 196  # The weights see far more at this size than at that of the crops, and pass it on.
  momentum: 0.85  # The memory keeps much of that for several epochs.
loss: {koleo_weight: 0.0}
schedule:
  lr_scaling: none
  lr: {peak: 1.0e-4, end: 0.0, warmup: {share: 0.1}}
  momentum: {peak: 0.997}  # The result keeps 40% of the starting weights, which guards what they already knew.
compute: {compile: false, first_contact: false}  # On a GPU, each of these would take longer than the run.
eval: {every: 150, holdout: 0.25, max_train: 1000, max_val: 500, source_size_images: 100}
