# @package _global_
# Derived, not published: dino_vits16 with 8-pixel patches, and a smaller micro-batch for four times the tokens.
defaults:
  - dino_vits16
  - _self_
model: {patch_size: 8}
batch: {micro: 16}
