# @package _global_
# A tiny DINOv3 that learns in minutes on a CPU. It trains on the shipped sample, or on the folder in data.path.
defaults:
  - /method: dinov3
  - _self_
  - override /model: vit_demo_wide
  - override /data: fashion_sample
run: {steps: 1250}
batch: {size: 64, micro: 64}
model:
  # Large patches preserve the image's layout. With small patches, learning the layout takes thousands of steps.
  patch_size: ${dinotrain.divisor:[14,7],${crops.global_size},${crops.local_size}}
  layer_scale: 0.1
  qkv_bias: masked_key
optim: {patch_embed_lr: 1.0}
heads:
  cls: {hidden: 256, bottleneck: 64, prototypes: 512}
  patch: {hidden: 256, bottleneck: 64, prototypes: 512}
crops: {global_size: 28, local_size: 14, local_count: 2, global_area: [0.8, 1.0], local_area: [0.6, 1.0]}
colour: {brightness: 0.7, contrast: 0.0, saturation: 0.0, hue: 0.0, grey: 0.0, blur: [0.0, 0.0, 0.0], solarise: 0.0}
schedule:
  lr_scaling: none
  lr: {peak: 2.0e-3, end: 1.0e-5, warmup: {share: 0.1}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.95, end: 1.0}
  temperature: {peak: 0.04}
compute: {compile: false, first_contact: false}  # compiling and kernel selection would outlast the run
checkpoint: {every: 250}
log: {every: 50, report: true}
eval: {every: 250, holdout: 0.2, crop_share: 1.0}
