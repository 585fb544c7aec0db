# @package _global_
# `continue` for radiographs and slices of scans, in which findings are small and faint.
# From RAD-DINO (Pérez-García et al., 2024): larger crops and less blur.
# Our choices are the exact ranges, the noise, no solarisation, and no flips, because left and right differ in anatomy.
defaults:
  - continue
  - _self_
crops: {flip: 0.0, global_area: [0.5, 1.0], local_area: [0.2, 0.5]}
colour: {saturation: 0.0, hue: 0.0, grey: 0.0, solarise: 0.0, blur_sigma: [0.1, 1.0], noise: 0.02}
