# @package _global_
# The settings that all DINOv2 recipes share.
model:
  position: table
  layer_scale: 1.0e-5
  token_std: 1.0e-6
  drop_path_kind: subset
heads:
  cls: {last_layer: gain}
  patch: {last_layer: gain}
crops: {global_area: [0.32, 1.0], local_area: [0.05, 0.32]}
# The official settings give p = 1.0, 0.1 and 0.5, but the official code blurs with probability 1 - p.
colour: {blur: [0.0, 0.9, 0.5], blur_kernel: gaussian}
masks: {kind: stratified}
loss: {targets: sinkhorn, koleo_weight: 0.1}
optim: {clip: 3.0, clip_scope: module, patch_embed_lr: 0.2, freeze_mode: zero_lr}
schedule:
  lr_scaling: sqrt
  temperature: {start: 0.04, peak: 0.07}
