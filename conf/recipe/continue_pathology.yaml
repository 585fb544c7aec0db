# @package _global_
# `continue` for H&E slides, in tiles of 256 px at 20×.
# From Virchow2 (Zimmermann et al., 2024): vertical flips, the aspect range, no solarisation, and a kernel density
# regulariser in place of KoLeo. The stain jitter is the light setting of Tellez et al. (2019).
# The crop areas are our choice. They stay near one scale, because the size of a cell carries meaning.
defaults:
  - continue
  - _self_
data: {tiles: {size: 256, microns: 0.5}}
crops: {vertical_flip: 0.5, turn: 0.75, aspect: [0.95, 1.05], global_area: [0.6, 1.0], local_area: [0.1, 0.3]}
colour: {stain: 0.05, solarise: 0.0}
loss: {koleo_weight: 0.0, kde_weight: 0.05}
