"""Fused modules and kernels, which compute what the plain modules of `dinotrain.models` do, but faster.

`fuse.py` swaps the fused modules in. Only the modules named `*_triton.py` import Triton.
"""
