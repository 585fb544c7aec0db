# @package _global_
# `continue` for fluorescence images, in which each channel is a dye with a separate exposure.
# From DINO4Cells (Doron et al., 2023): flips, changes of intensity, dropped channels, and normalising
# each image by itself. The amounts, the blur and the noise are our choice.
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
adapt: {patch_embed: true}  # different channels need a different patch embedding
