# @package _global_
# DINOv2's distillation. The paper gives length, batch and learning rate; the rest is from dinov2_vitg14.
defaults:
  - dinov2_vitg14
  - _self_
  - override /model: vit_s
run: {needs: [distill.teacher]}
batch: {size: 2048, micro: 64}
model: {drop_path: 0.0}
schedule:
  lr: {peak: 7.0711e-4}  # 1e-3 at this batch
