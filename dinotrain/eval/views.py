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
from dinotrain.data.colour import finish_crops
from dinotrain.data.colour_draws import ColourDraws
from dinotrain.data.crops import as_tensor, centre_view, stack_crops
from dinotrain.data.decode import Decoding
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.reading import ReadAhead
from dinotrain.data.sources.base import Source


class Views(NamedTuple):
    pixels: Tensor  # [images, C, H, W]; black where the image is unreadable
    readable: Tensor  # bool [images]
    problems: list[str]


@dataclass(frozen=True)
class Viewing:
    """How a backbone wants its images."""

    size: int
    share: float
    mean: Sequence[float]
    std: Sequence[float]
    max_pixels: int = MAX_PIXELS
    unit_range: bool = False

    @classmethod
    def of_run(cls, config: Config) -> "Viewing":
        data = config.data
        return cls(
            config.crops.global_size, config.eval.crop_share, data.mean, data.std, data.max_pixels, config.unit_range
        )

    def decoding(self, zoom: float = 1) -> Decoding:
        """For views that show at least 1 / `zoom` of the shorter side."""
        return Decoding(
            len(self.mean), self.max_pixels, 1, math.ceil(2 * zoom * self.size / self.share), self.unit_range
        )

    def read(self, source: Source, indices: Sequence[int], pad_to: int = 0) -> Views:
        rows = max(len(indices), pad_to)
        views = [torch.zeros(len(self.mean), self.size, self.size, dtype=torch.uint8)] * rows
        readable, problems = torch.zeros(rows, dtype=torch.bool), []
        for row, pixels in enumerate(ReadAhead(source).images(np.asarray(indices).tolist(), self.decoding())):
            if isinstance(pixels, UnreadableImage):
                problems.append(str(pixels))
            else:
                views[row], readable[row] = centre_view(as_tensor(pixels), self.size, self.share), True
        return Views(stack_crops(views), readable, problems)

    def normalise(self, pixels: Tensor, colours: ColourDraws | None = None) -> Tensor:
        clips = self.unit_range or not pixels.is_floating_point()
        return finish_crops(
            pixels, None, colours or ColourDraws(), self.mean, self.std, torch.float32, unit_range=clips
        )
