"""The networks as plain PyTorch modules. Their faster replacements are in `dinotrain.kernels`."""
