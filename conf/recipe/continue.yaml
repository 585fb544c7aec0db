# @package _global_
# Our recipe for adapting released weights to other images. Gradients from untrained heads would damage those weights,
# so the heads first learn on a frozen backbone. The backbone then trains at a low learning rate.
defaults:
  - /method: dinov3
  - _self_
run: {steps: 5000, needs: [init.weights]}
batch: {size: 64, micro: 32}
heads:
  cls: {prototypes: 8192}
  patch: {prototypes: 8192}
optim: {layer_decay: 0.9}
schedule:
  lr_scaling: none
  backbone_freeze: {share: 0.5, most_steps: 1000}
  head_lr: 5.0e-4
  lr: {peak: 2.0e-5, warmup: {share: 0.05}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.97}
  temperature: {start: 0.04, peak: 0.04}
checkpoint: {every: 500}
eval: {every: 500, holdout: 0.1}
