# @package _global_
# `continue` for radiographs and slices. Larger crops, less blur and no solarisation follow RAD-DINO (Pérez-García et
# al., 2024), since findings are small and faint. The noise, and no flips since left is not right, are ours.
defaults:
  - continue
  - _self_
crops: {flip: 0.0, global_area: [0.5, 1.0], local_area: [0.2, 0.5]}
colour: {saturation: 0.0, hue: 0.0, grey: 0.0, solarise: 0.0, blur_sigma: [0.1, 1.0], noise: 0.02}
