"""A multi-node PyTorch trainer for DINO, iBOT, DINOv2 and DINOv3."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from dinotrain.errors import UserError

if TYPE_CHECKING:
    from os import PathLike

    from dinotrain.models.backbone import Backbone

__all__ = ["UserError", "load_backbone"]


def load_backbone(model: str | PathLike[str], network: str = "teacher", heads: int | None = None) -> Backbone:
    """Open a run folder, a checkpoint, a folder or file of weights, or a Hugging Face id.

    The module is in float32, on the CPU and in eval mode. Called on [N, C, H, W] images normalised with its `.mean`
    and `.std`, it gives `.cls` [N, D] and `.patches` [N, P, D].

    Of several networks, `network` chooses one: "student", or a prefix of the tensors' names. `heads` is the number of
    attention heads, for a file that does not say. What had to be assumed is printed to stderr.
    """
    from dinotrain.weights.backbone import open_as_asked, read_backbone  # importing torch here keeps `--help` quick

    stored, remarks = open_as_asked(model, network, heads)
    for line in remarks:
        print(f"dinotrain: {line}", file=sys.stderr)
    return read_backbone(stored)
