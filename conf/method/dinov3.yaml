# @package _global_
# DINOv3 changes DINOv2's position encoding, prototypes and masks.
# The official code multiplies the learning rate by an extra 4. The recipes include that factor in schedule.lr.peak.
defaults:
  - dinov2
  - _self_
model: {position: rope, token_std: 0.02}
heads:
  cls: {last_layer: plain}
  patch: {last_layer: plain}
  patch_mode: separate
masks: {kind: exact}
