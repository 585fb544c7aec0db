"""A model's test view as a transform for users' own loaders."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dinotrain.data.augment.crops import as_tensor, centre_view
from dinotrain.data.decode import decode
from dinotrain.data.reach import read_file
from dinotrain.data.sources.dataset import as_file
from dinotrain.eval.views import Viewing


@dataclass(frozen=True)
class Preprocessing:
    viewing: Viewing

    def __call__(self, image: Any) -> Tensor:
        data = read_file(os.fspath(image)) if isinstance(image, str | os.PathLike) else as_file(image, "preprocessing")
        view = centre_view(as_tensor(decode(data, self.viewing.decoding())), self.viewing.size, self.viewing.share)
        return self.viewing.normalise(view[None])[0]
