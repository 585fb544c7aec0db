"""The baseline's loader: workers take each crop through torchvision's transforms and hand over float32 pixels."""

from dataclasses import dataclass

import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from dinotrain.config.schema.training import Config
from dinotrain.config.schema.views import BLUR_SIGMA
from dinotrain.data.batches import MicroBatch, draw_masks_and_randomness, micro_batch_indices
from dinotrain.data.sources.files import FileSource


@dataclass
class PlainBatches:
    """`self(n)` is a rank's n-th micro-batch. Its colours follow the worker's own generator."""

    config: Config
    source: FileSource

    def __post_init__(self) -> None:
        crops, colour = self.config.crops, self.config.colour
        self.global_views = [
            self._view(crops.global_size, crops.global_area, blur, solarise)
            for blur, solarise in zip(colour.blur, (0, colour.solarise), strict=False)
        ]
        self.local_views = [self._view(crops.local_size, crops.local_area, colour.blur[2], 0)] * crops.local_count

    def __call__(self, number: int) -> MicroBatch:
        step, micro = divmod(number, self.config.micro_batches)
        indices = micro_batch_indices(self.config, self.source, step, micro)
        mode = "RGB" if self.config.model.channels == 3 else "L"
        images = [Image.open(self.source.locate(index)).convert(mode) for index in indices]

        def crops(views: list[v2.Compose]) -> Tensor:
            return torch.stack([view(image) for view in views for image in images])

        local_crops = crops(self.local_views) if self.local_views else None
        global_crops = crops(self.global_views)
        masks, randomness = draw_masks_and_randomness(self.config, step, micro)
        return MicroBatch(global_crops, local_crops, None, masks, randomness, indices=torch.tensor(indices))

    def _view(self, size: int, area: list[float], blur: float, solarise: float) -> v2.Compose:
        colour = self.config.colour
        jitter = v2.ColorJitter(colour.brightness, colour.contrast, colour.saturation, colour.hue)
        blurring = v2.GaussianBlur(9, BLUR_SIGMA) if colour.blur_kernel == "gaussian" else _pillow_blur
        steps = [
            v2.RandomResizedCrop(size, area, interpolation=InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(self.config.crops.flip),
            v2.RandomApply([jitter], colour.jitter),
            v2.RandomGrayscale(colour.grey),
            v2.RandomApply([blurring], blur),
            v2.RandomSolarize(128, solarise),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(self.config.data.mean, self.config.data.std),
        ]
        return v2.Compose(steps)


def _pillow_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(float(torch.empty(()).uniform_(*BLUR_SIGMA))))
