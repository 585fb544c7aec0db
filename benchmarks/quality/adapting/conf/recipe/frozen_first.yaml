# @package _global_
# The `continue` of release 89fe6a5, at the size and length at which it takes about as long as the baseline.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 150, needs: [init.weights]}
batch: {size: 32, micro: 32}
crops: {global_size: 112, local_size: 42, local_count: 4}
heads:
  cls: {prototypes: 8192}
  patch: {prototypes: 8192}
optim: {layer_decay: 0.9}
schedule:
  lr_scaling: none
  backbone_freeze: {share: 0.5}
  head_lr: 5.0e-4
  lr: {peak: 2.0e-5, warmup: {share: 0.05}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.97}
  temperature: {start: 0.04, peak: 0.04}
