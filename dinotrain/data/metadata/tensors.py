"""Turns the metadata of a micro-batch's images into tensors for users' losses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.plugins.base import Loss
from dinotrain.plugins.registry import inputs_of
from dinotrain.plugins.selection import active

_DTYPE_OF_KIND: dict[str, type] = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}


def gather_metadata(source: Source, indices: Sequence[int]) -> dict[str, Tensor]:
    """A tensor for each name, with a row for each image. Whole numbers become int64, and other numbers float32."""
    items = [source.metadata(index) for index in indices]
    for index, item in zip(indices, items, strict=True):
        if unshared := item.keys() ^ items[0].keys():
            raise UserError(
                f"only one of {source.locate(indices[0])} and {source.locate(index)} has the metadata "
                f"{min(unshared)!r}; every image needs it"
            )
    tensors = {}
    for name in sorted(items[0]):
        values = [np.asarray(item[name]) for item in items]
        for index, value in zip(indices, values, strict=True):
            if value.dtype.kind not in _DTYPE_OF_KIND or value.shape != values[0].shape:
                raise UserError(
                    f"the metadata {name!r} of {source.locate(index)} is {value.tolist()!r:.60}; it must be a number, "
                    "or an array of one shape for all images. Give a category as its number"
                )
        stacked = np.stack(values)
        tensors[name] = torch.from_numpy(stacked.astype(_DTYPE_OF_KIND[stacked.dtype.kind]))
    return tensors


def wants_metadata(config: Config) -> bool:
    """Whether any of the run's losses takes metadata."""
    return any("meta" in inputs_of(plugin.cls) for plugin in active(config, Loss))
