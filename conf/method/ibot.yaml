# @package _global_
# iBOT adds masked patches to DINO.
defaults:
  - dino
  - _self_
model: {mask_token: true}
heads:
  cls: {prototypes: 8192, last_layer: gain}
  patch_mode: shared
crops: {global_area: [0.25, 1.0], local_area: [0.05, 0.25], local_count: 10}
masks: {kind: independent}
loss: {centre_patches: all}
