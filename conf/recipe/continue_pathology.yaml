# @package _global_
# `continue` for H&E slides. Vertical flips, no solarisation, and kernel density in place of KoLeo follow Virchow2
# (Zimmermann et al., 2024). The stain jitter is the light one of Tellez et al. (2019). Tiles of 256 px at 20× are the
# field's usual ones. The crops' areas are ours: near one scale, since a cell's size has a meaning.
defaults:
  - continue
  - _self_
data: {tiles: {size: 256, microns: 0.5}}
crops: {vertical_flip: 0.5, turn: 0.75, aspect: [0.95, 1.05], global_area: [0.6, 1.0], local_area: [0.1, 0.3]}
colour: {stain: 0.05, solarise: 0.0}
loss: {koleo_weight: 0.0, kde_weight: 0.05}
