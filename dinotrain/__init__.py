"""A multi-node PyTorch trainer for DINO, iBOT, DINOv2 and DINOv3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dinotrain.errors import UserError

if TYPE_CHECKING:
    from os import PathLike

    from dinotrain.models.backbone import Backbone

__all__ = ["UserError", "load_backbone"]


def load_backbone(model: str | PathLike[str]) -> Backbone:
    """Open a run folder, a checkpoint, a folder or file of weights, or a Hugging Face id.

    The module is in float32, on the CPU and in eval mode. Called on [N, C, H, W] images normalised with its `.mean`
    and `.std`, it gives `.cls` [N, D] and `.patches` [N, P, D].
    """
    from dinotrain.weights.backbone import open_backbone, read_backbone  # importing torch here keeps `--help` quick

    return read_backbone(open_backbone(model))
