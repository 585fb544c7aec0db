"""A multi-node PyTorch trainer for DINO, iBOT, DINOv2 and DINOv3. docs/reference/python.md says what is public."""

from dinotrain.api import (
    embed,
    evaluate,
    export,
    fit,
    load_backbone,
    load_config,
    load_features,
    predict,
    preprocessing,
    search,
)
from dinotrain.config.fields import setting
from dinotrain.config.schema.training import Config
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.plugins.base import Dataset, Logger, Loss, Model, Transform, UpdateRule, View
from dinotrain.plugins.registry import register

__version__ = "0.2.0"
__all__ = [
    "Config",
    "Dataset",
    "Logger",
    "Loss",
    "Model",
    "Transform",
    "UnreadableImage",
    "UpdateRule",
    "UserError",
    "View",
    "embed",
    "evaluate",
    "export",
    "fit",
    "load_backbone",
    "load_config",
    "load_features",
    "predict",
    "preprocessing",
    "register",
    "search",
    "setting",
]
