# @package _global_
# DINOv3's distillation into four students on 296 GPUs. The students share one forward pass of the teacher.
defaults:
  - dinov3_distill
  - _self_
batch: {micro: 8}  # the teacher's micro-batch
students:
  vit_s: [model=vit_s, batch.micro=40, distill.ranks=48]
  vit_s_plus: [model=vit_s_plus, batch.micro=40, distill.ranks=48]
  vit_b: [model=vit_b, batch.micro=24, distill.ranks=80]
  vit_l: [model=vit_l, batch.micro=16, distill.ranks=120]
