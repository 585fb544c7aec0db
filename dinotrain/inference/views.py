"""The evaluation transform: decodes images, resizes and crops them to views, and normalises those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.data import MAX_PIXELS
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.colour import finish_crops
from dinotrain.data.augment.colour_draws import ColourDraws
from dinotrain.data.augment.crops import as_tensor, centre_view, resize_crop, stack_crops
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding, fitted
from dinotrain.data.device_transfer import to_device
from dinotrain.data.identity.files import file_digest
from dinotrain.data.read_ahead import ReadAhead, naming_image
from dinotrain.data.sources.base import Source
from dinotrain.errors import UnreadableImage
from dinotrain.models.backbone import Backbone

Prepared = TypeVar("Prepared")


class Views(NamedTuple):
    """A batch of views that are not yet normalised."""

    pixels: Tensor  # [images, C, H, W]; black where the image is unreadable
    readable: Tensor  # bool [images]
    problems: list[str]  # an error message for each unreadable image
    files: Tensor  # int64 [images, 3]: the digest of the file's bytes, its number of pixels, and its size in bytes


class ReadImages(NamedTuple, Generic[Prepared]):
    """Like `Views`, for images that need not have one shape."""

    prepared: list[Prepared | None]  # None where the image is unreadable
    readable: Tensor
    problems: list[str]
    files: Tensor


@dataclass(frozen=True)
class Viewing:
    """The transform that a backbone expects. Stored features carry a digest of these fields and their names."""

    size: int
    share: float  # the share of the shorter side that the centre crop shows
    mean: Sequence[float]
    std: Sequence[float]
    max_pixels: int = MAX_PIXELS
    unit_range: bool = False  # the model was trained on values from 0 to 1
    stretches: bool = False  # resize the whole image to a square, instead of cropping it
    standardises: bool = False  # as `data.standardise` does in training
    rounds_down: bool = False  # round the crop's side down
    needs_large_values: bool = False  # as in `Decoding`

    @classmethod
    def of_run(cls, config: Config) -> "Viewing":
        """Returns the transform for scores during a training run."""
        data = config.data
        return cls(
            config.crops.global_size,
            config.eval.crop_share,
            data.mean,
            data.std,
            data.max_pixels,
            config.unit_range,
            standardises=data.standardise,
            rounds_down=True,  # The run's stored backbone records the same.
        )

    @classmethod
    def of_backbone(cls, backbone: Backbone, size: int, share: float) -> "Viewing":
        """Returns the transform for a backbone from `read_backbone`. It refuses values outside the trained range."""
        viewing = cls(size, share, list(backbone.mean), list(backbone.std), unit_range=backbone.unit_range)
        has_large_values = not backbone.unit_range and max(map(abs, backbone.mean)) > 1
        return replace(
            viewing,
            standardises=backbone.standardises,
            rounds_down=backbone.crop_rounds_down,
            needs_large_values=has_large_values and not backbone.standardises,
        )

    def decoding(self, zoom: float = 1) -> Decoding:
        """Returns how to decode images for views that show at least 1 / `zoom` of the shorter side."""
        side = math.ceil(2 * zoom * self.size / self.share)
        return Decoding(len(self.mean), self.max_pixels, 1, side, self.unit_range, self.needs_large_values)

    def view(self, image: Tensor) -> Tensor:
        """Turns an image [C, H, W] into a view [C, size, size]."""
        if self.stretches:
            return resize_crop(image, self.size)
        return centre_view(image, self.size, self.share, self.rounds_down)

    def read(self, source: Source, indices: Sequence[int], pad_to: int = 0) -> Views:
        """Reads one batch. Rows that pad it to `pad_to` images count as unreadable."""
        images = self.read_images(source, indices, lambda image, own_size: self.view(image), pad_to)
        black = torch.zeros(len(self.mean), self.size, self.size, dtype=torch.uint8)
        views = [black if view is None else view for view in images.prepared]
        return Views(stack_crops(views), images.readable, images.problems, images.files)

    def read_images(
        self,
        source: Source,
        indices: Sequence[int],
        prepare: Callable[[Tensor, tuple[int, int]], Prepared],
        pad_to: int = 0,
    ) -> ReadImages[Prepared]:
        """`prepare` gets each image [C, H, W], which may be decoded at a reduced size, and its own height and width."""
        rows = max(len(indices), pad_to)
        prepared: list[Prepared | None] = [None] * rows
        readable = torch.zeros(rows, dtype=torch.bool)
        files = torch.zeros(rows, 3, dtype=torch.long)
        problems = []
        decoding = self.decoding()
        fetches = ReadAhead(source).fetches(np.asarray(indices).tolist())
        for row, (index, fetch) in enumerate(fetches):
            try:
                with naming_image(source, index):
                    data = fetch.result()
                    stored = read_stored(data, decoding)
                    image = as_tensor(fitted(stored, decoding))
                    prepared[row] = prepare(image, stored.own_size)
            except UnreadableImage as error:
                problems.append(f"{source.locate(index)}: {error}")
                continue
            readable[row] = True
            pixel_count = image[0].numel() * stored.zoom**2
            files[row] = torch.tensor([file_digest(data), pixel_count, len(data)])
        return ReadImages(prepared, readable, problems, files)

    def on_device(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Copies views to the device and normalises them. The copy overlaps with the kernels that are queued."""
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
