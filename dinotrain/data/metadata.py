"""What a source says about a micro-batch's images, as tensors for users' losses."""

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


def gather_metadata(source: Source, indices: Sequence[int]) -> dict[str, Tensor]:
    """A row for each image. Whole numbers become int64, and other numbers float32."""
    items = [source.metadata(index) for index in indices]
    for index, item in zip(indices, items, strict=True):
        for name in item.keys() ^ items[0].keys():
            pair = source.locate(indices[0]), source.locate(index)
            raise UserError(f"only one of {' and '.join(pair)} has the metadata {name!r}; every image needs it")
    columns = {}
    for name in sorted(items[0]):
        values = [np.asarray(item[name]) for item in items]
        for index, value in zip(indices, values, strict=True):
            if value.dtype.kind not in "biuf" or value.shape != values[0].shape:
                raise UserError(
                    f"the metadata {name!r} of {source.locate(index)} is {value.tolist()!r:.60}; it must be a number, "
                    "or an array of one shape for all images. Give a category as its number"
                )
        column = np.stack(values)
        columns[name] = torch.from_numpy(column.astype({"b": bool, "f": np.float32}.get(column.dtype.kind, np.int64)))
    return columns


def wants_metadata(config: Config) -> bool:
    """Whether any of the run's losses is given it."""
    return any("meta" in inputs_of(plugin.cls) for plugin in active(config, Loss))
