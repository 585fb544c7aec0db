"""Removes what training wrappers add to the names of a model's tensors."""

import re

# torch.compile, activation checkpointing and FSDP
_COMPUTE_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DDP_WRAPPER = re.compile(r"\bmodule\.")
# DINOv2 groups its blocks in chunks for FSDP, and names them `blocks.CHUNK.BLOCK`.
_BLOCK_CHUNK = re.compile(r"\bblocks\.\d+\.(?=\d)")


def strip_compute_wrappers(name: str) -> str:
    """Keeps DDP's `module.`, because that may be all that tells a file's networks apart."""
    return _COMPUTE_WRAPPERS.sub("", name)


def strip_wrappers(name: str) -> str:
    name = strip_compute_wrappers(name)
    name = _DDP_WRAPPER.sub("", name)
    return _BLOCK_CHUNK.sub("blocks.", name)
