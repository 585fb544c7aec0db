# @package _global_
# DINOv2's distillation. The paper gives the length, batch size and learning rate. The rest is from dinov2_vitg14.
defaults:
  - dinov2_vitg14
  - _self_
  - override /model: vit_s
run: {needs: [distill.teacher]}
batch: {size: 2048, micro: 64}
model: {drop_path: 0.0}
schedule:
  lr: {peak: 7.0711e-4}  # scaled to 1e-3 at this batch size
