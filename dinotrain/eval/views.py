"""Batches of test views."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.data import MAX_PIXELS
from dinotrain.config.schema import Config
from dinotrain.data.augment.colour import finish_crops
from dinotrain.data.augment.colour_draws import ColourDraws
from dinotrain.data.augment.crops import as_tensor, centre_view, resize, stack_crops
from dinotrain.data.decode import Decoding, fitted, read_stored
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.identity.files import file_digest
from dinotrain.data.reading import ReadAhead
from dinotrain.data.sources.base import Source, naming_image
from dinotrain.data.transfer import to_device


class Views(NamedTuple):
    pixels: Tensor  # [images, C, H, W]; black where the image is unreadable
    readable: Tensor  # bool [images]
    problems: list[str]
    files: Tensor  # int64 [images, 3]: a digest of the bytes, and the numbers of pixels and of bytes


@dataclass(frozen=True)
class Viewing:
    """How a backbone wants its images."""

    size: int
    share: float
    mean: Sequence[float]
    std: Sequence[float]
    max_pixels: int = MAX_PIXELS
    unit_range: bool = False
    stretches: bool = False  # the whole image, whatever its aspect
    standardises: bool = False

    @classmethod
    def of_run(cls, config: Config) -> "Viewing":
        data = config.data
        return cls(
            config.crops.global_size,
            config.eval.crop_share,
            data.mean,
            data.std,
            data.max_pixels,
            config.unit_range,
            standardises=data.standardise,
        )

    def decoding(self, zoom: float = 1) -> Decoding:
        """For views that show at least 1 / `zoom` of the shorter side."""
        return Decoding(
            len(self.mean), self.max_pixels, 1, math.ceil(2 * zoom * self.size / self.share), self.unit_range
        )

    def read(self, source: Source, indices: Sequence[int], pad_to: int = 0) -> Views:
        rows = max(len(indices), pad_to)
        views = [torch.zeros(len(self.mean), self.size, self.size, dtype=torch.uint8)] * rows
        readable, files, problems = torch.zeros(rows, dtype=torch.bool), torch.zeros(rows, 3, dtype=torch.long), []
        for row, (index, fetch) in enumerate(ReadAhead(source).fetches(np.asarray(indices).tolist())):
            try:
                with naming_image(source, index):
                    stored = read_stored(data := fetch.result(), self.decoding())
                    image = as_tensor(fitted(stored, self.decoding()))
                    view = resize(image, self.size) if self.stretches else centre_view(image, self.size, self.share)
            except UnreadableImage as error:
                problems.append(f"{source.locate(index)}: {error}")
                continue
            views[row], digest = view, file_digest(data)
            readable[row], files[row] = True, torch.tensor([digest, image[0].numel() * stored.zoom**2, len(data)])
        return Views(stack_crops(views), readable, problems, files)

    def on_device(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Normalised. The copy runs beside the kernels that are still queued."""
        return self.normalise(to_device(pixels, device))

    def normalise(self, pixels: Tensor) -> Tensor:
        clips = self.unit_range or not pixels.is_floating_point()
        return finish_crops(
            pixels,
            None,
            ColourDraws(),
            self.mean,
            self.std,
            torch.float32,
            unit_range=clips,
            standardise=self.standardises,
        )
