# @package _global_
# `continue` for scenes from above. SIGReg's weight is that of DINOv3's recipe for new domains. The rest is ours: no
# way is up, and the ratios of bands carry meaning, so colours change only mildly.
defaults:
  - continue
  - _self_
data: {tiles: {size: 256, min_foreground: 0.9}}
crops: {vertical_flip: 0.5, turn: 0.75}
colour: {brightness: 0.2, contrast: 0.2, saturation: 0.0, hue: 0.0, grey: 0.0, solarise: 0.0, channel_brightness: 0.05}
loss: {koleo_weight: 0.0, sigreg_weight: 0.05}
adapt: {patch_embed: true}  # other bands need another one
