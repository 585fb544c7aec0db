"""Applies users' `Transform` plug-ins, to one crop at a time."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.augment.crops import as_float
from dinotrain.errors import UserError
from dinotrain.plugins.base import Transform, View
from dinotrain.plugins.registry import Registered
from dinotrain.plugins.selection import active, call_with_leading, in_plugin, instance
from dinotrain.utils.seeds import keyed_seed

_instances: dict[tuple[type, str], Any] = {}


class Transforms:
    """The active transforms of one step, in the order of their names."""

    def __init__(self, config: Config, step: int) -> None:
        self._plugins = [
            (plugin, _cached_instance(plugin, config.ext[plugin.name])) for plugin in active(config, Transform)
        ]
        self._seed = functools.partial(keyed_seed, config.seed, step)

    def __bool__(self) -> bool:
        return bool(self._plugins)

    def apply(self, crop: Tensor, place: int, view: View) -> Tensor:
        """Transform `crop` [C, H, W]. `place` is its image's index in the global batch, and seeds the draws."""
        crop = as_float(crop).clone(memory_format=torch.contiguous_format)
        for plugin, transform in self._plugins:
            generator = torch.Generator().manual_seed(self._seed(plugin.name, place, *view))
            with in_plugin(plugin):
                changed = call_with_leading(transform, crop, view, generator)
            crop = checked_crop(plugin.name, changed, crop)
        return crop


def checked_crop(name: str, changed: Any, crop: Tensor) -> Tensor:
    """Return `changed` as float32, or refuse it if the transform `name` did not return a crop like its input."""
    if not isinstance(changed, Tensor) or changed.shape != crop.shape or not changed.is_floating_point():
        found = f"{changed.dtype} {list(changed.shape)}" if isinstance(changed, Tensor) else type(changed).__name__
        raise UserError(
            f"the transform {name!r} must return a float tensor of the shape {list(crop.shape)}, not {found}"
        )
    return changed.detach().float()


def _cached_instance(plugin: Registered, values: dict[str, Any]) -> Any:
    """Constructing a transform may be costly, and a worker needs it for every batch."""
    key = (plugin.cls, json.dumps(values))
    if key not in _instances:
        _instances[key] = instance(plugin, values)
    return _instances[key]
