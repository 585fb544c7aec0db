# @package _global_
# The settings that all DINO recipes share.
model:
  position: table
  mask_token: false
  drop_path: 0.1
  drop_path_kind: bernoulli
heads:
  cls: {hidden: 2048, bottleneck: 256, prototypes: 65536, last_layer: unit}
  patch_mode: none
crops: {global_area: [0.4, 1.0], local_area: [0.05, 0.4]}
colour: {blur: [1.0, 0.1, 0.5], blur_kernel: boxes}
loss: {targets: centering, koleo_weight: 0.0}
optim: {clip: 3.0, clip_scope: tensor, layer_decay: 1.0, patch_embed_lr: 1.0, freeze_mode: drop_grad}
schedule:
  lr_scaling: linear
  lr: {peak: 5.0e-4, end: 1.0e-6}
  weight_decay: {peak: 0.04, end: 0.4}
  momentum: {peak: 0.996, end: 1.0}
  temperature: {start: 0.04, peak: 0.04, per_epoch: true}
