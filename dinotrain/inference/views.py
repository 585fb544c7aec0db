"""Batches of test views."""

from collections.abc import Sequence
from dataclasses import dataclass
from dataclasses import replace
from dinotrain.config.schema.data import MAX_PIXELS
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.colour import finish_crops
from dinotrain.data.augment.colour_draws import ColourDraws
from dinotrain.data.augment.crops import as_tensor
from dinotrain.data.augment.crops import centre_view
from dinotrain.data.augment.crops import resize
from dinotrain.data.augment.crops import stack_crops
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.decode.pixels import fitted
from dinotrain.data.device_transfer import to_device
from dinotrain.data.identity.files import file_digest
from dinotrain.data.read_ahead import ReadAhead
from dinotrain.data.read_ahead import naming_image
from dinotrain.data.sources.base import Source
from dinotrain.errors import UnreadableImage
from dinotrain.models.backbone import Backbone
from torch import Tensor
from typing import NamedTuple
import math
import numpy as np
import torch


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
    rounds_down: bool = False  # the crop's side
    needs_large_values: bool = False  # as in `Decoding`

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
            rounds_down=True,  # as the run records it
        )

    @classmethod
    def of_backbone(cls, backbone: Backbone, size: int, share: float) -> "Viewing":
        """For one from `read_backbone`. It refuses values of another range than the training's."""
        viewing = cls(size, share, list(backbone.mean), list(backbone.std), unit_range=backbone.unit_range)
        has_large_values = not backbone.unit_range and max(map(abs, backbone.mean)) > 1
        return replace(
            viewing,
            standardises=backbone.standardises,
            rounds_down=backbone.crop_rounds_down,
            needs_large_values=has_large_values and not backbone.standardises,
        )

    def decoding(self, zoom: float = 1) -> Decoding:
        """For views that show at least 1 / `zoom` of the shorter side."""
        side = math.ceil(2 * zoom * self.size / self.share)
        return Decoding(len(self.mean), self.max_pixels, 1, side, self.unit_range, self.needs_large_values)

    def view(self, image: Tensor) -> Tensor:
        """[C, H, W] to [C, size, size]."""
        if self.stretches:
            return resize(image, self.size)
        return centre_view(image, self.size, self.share, self.rounds_down)

    def read(self, source: Source, indices: Sequence[int], pad_to: int = 0) -> Views:
        rows = max(len(indices), pad_to)
        views = [torch.zeros(len(self.mean), self.size, self.size, dtype=torch.uint8)] * rows
        readable, files, problems = torch.zeros(rows, dtype=torch.bool), torch.zeros(rows, 3, dtype=torch.long), []
        for row, (index, fetch) in enumerate(ReadAhead(source).fetches(np.asarray(indices).tolist())):
            try:
                with naming_image(source, index):
                    stored = read_stored(data := fetch.result(), self.decoding())
                    image = as_tensor(fitted(stored, self.decoding()))
                    view = self.view(image)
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
