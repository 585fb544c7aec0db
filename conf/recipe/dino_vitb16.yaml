# @package _global_
# Derived, not published: dino_vits16 with ViT-B.
defaults:
  - dino_vits16
  - _self_
  - override /model: vit_b
batch: {micro: 32}
