# @package _global_
# DINOv3 changes DINOv2's positions, prototypes and masks.
# Its official learning-rate rule has an extra factor of 4, which the recipes fold into schedule.lr.peak.
defaults:
  - dinov2
  - _self_
model: {position: rope, token_std: 0.02}
heads:
  cls: {last_layer: plain}
  patch: {last_layer: plain}
  patch_mode: separate
masks: {kind: exact}
