# @package _global_
# `continue` for aerial and satellite scenes. The weight of SIGReg is from DINOv3's recipe for new domains (FINO).
# The rest is our choice. Crops are flipped and turned, because a scene has no upright direction. Colours change only
# mildly, because the ratios between bands carry meaning.
defaults:
  - continue
  - _self_
data: {tiles: {size: 256, min_foreground: 0.9}}
crops: {vertical_flip: 0.5, turn: 0.75}
colour: {brightness: 0.2, contrast: 0.2, saturation: 0.0, hue: 0.0, grey: 0.0, solarise: 0.0, channel_brightness: 0.05}
loss: {koleo_weight: 0.0, sigreg_weight: 0.05}
adapt: {patch_embed: true}  # different bands need a different patch embedding
