# @package _global_
# `continue` for fluorescence images. The kinds of change follow work on cell images with DINO (Doron et al., 2023):
# each channel is a dye with an exposure of its own. The amounts are ours.
defaults:
  - continue
  - _self_
data: {standardise: true}
crops: {vertical_flip: 0.5, turn: 0.75}
colour:
  jitter: 0.0
  grey: 0.0
  solarise: 0.0
  blur_sigma: [0.1, 1.0]
  channel_gamma: 1.5
  channel_dropout: 0.1
  noise: 0.1
loss: {koleo_weight: 0.0, kde_weight: 0.05}
adapt: {patch_embed: true}  # other channels need another one
