"""A model's evaluation transform, as a callable that users can put into their data loaders."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from dinotrain.config.reading import Reading
from dinotrain.data.augment.crops import as_tensor
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import fitted
from dinotrain.data.local_files import read_file
from dinotrain.data.sources.dataset import as_file
from dinotrain.errors import UnreadableImage
from dinotrain.inference.views import Viewing


@dataclass(frozen=True)
class Preprocessing:
    """Turns a path or an image in memory into a normalised tensor [C, size, size]."""

    viewing: Viewing
    reading: Reading = field(default_factory=Reading)

    def __call__(self, image: Any) -> Tensor:
        is_path = isinstance(image, str | os.PathLike)
        data = read_file(os.fspath(image)) if is_path else as_file(image, "preprocessing")
        decoding = self.viewing.decoding()
        stored = read_stored(data, decoding)
        if any(self.reading.windows):
            self._require_windowed(stored.values)
        view = self.viewing.view(as_tensor(fitted(stored, decoding)))
        return self.viewing.normalise(view[None])[0]

    def _require_windowed(self, values: np.ndarray) -> None:
        """An array does not say whether a scan's rescaling has been applied to it, so it cannot be windowed here."""
        if values.dtype == np.uint8 or (values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1):
            return
        raise UnreadableImage(
            f"the model was trained with {self.reading.as_overrides()[0]}, and these {values.dtype} values run from "
            f"{values.min():g} to {values.max():g}; give ((values - centre) / width + 0.5).clip(0, 1) as floats"
        )
