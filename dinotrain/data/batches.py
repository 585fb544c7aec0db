"""Micro-batch j of step t, as a function of (seed, t, j). Crops are view-major: row v · B + b is view v of image b."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.augment.colour import finish_crops
from dinotrain.data.augment.colour_draws import ColourDraws, draw_colours, possible_colours
from dinotrain.data.augment.crop_buffer import CropBuffer
from dinotrain.data.augment.crops import MAX_ASPECT, random_window
from dinotrain.data.augment.field import draw_field
from dinotrain.data.augment.masks import Masks, draw_masks
from dinotrain.data.augment.transforms import Transforms
from dinotrain.data.decode import Decoding
from dinotrain.data.metadata import gather_metadata, wants_metadata
from dinotrain.data.reading import ReadAhead, read_image
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Slots, Source, naming_image
from dinotrain.data.transfer import to_device
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.kernels.compiled import compiled_if
from dinotrain.models.randomness import Noise, draw_noise
from dinotrain.plugins.base import View
from dinotrain.utils.torch_internals import tree_map

_REPLACEMENT_ATTEMPTS = 50
_HUGE_BYTES = 64 << 20  # below this, the batch is more likely what does not fit


class RawCrops(NamedTuple):
    pixels: Tensor  # [crops, C, H, W]: uint8, or float32 if any of the images has more than 8 bits
    flips: Tensor | None  # bool [crops]
    colours: ColourDraws


class RawBatch(NamedTuple):
    """What a loader worker makes: small uint8 crops and every random draw."""

    global_crops: RawCrops
    local_crops: RawCrops | None
    gram_crops: RawCrops | None
    masks: Masks | None
    noise: Noise
    unreadable: list[str]
    meta: dict[str, Tensor] | None = None  # where a loss asks for it
    place: Sequence[int] = (0, 0)  # the step among all stages, and the micro-batch's number


class MicroBatch(NamedTuple):
    """What the step takes, on its device."""

    global_crops: Tensor
    local_crops: Tensor | None
    gram_crops: Tensor | None
    masks: Masks | None
    noise: Noise
    meta: dict[str, Tensor] | None = None
    place: Sequence[int] = (0, 0)


class Views(NamedTuple):
    global_crops: RawCrops
    local_crops: RawCrops | None
    gram_crops: RawCrops | None
    unreadable: list[str]
    indices: list[int]  # of the images that were used


Images = Iterable[np.ndarray | UnreadableImage]


def draw_batch(config: Config, source: Source, step: int, micro: int, fetched: Images | None = None) -> RawBatch:
    """`fetched` are the images of `micro_batch_indices`, where the caller reads ahead."""
    config, images = config_at(config, step), config.batch.micro
    views, place = (
        draw_views(config, source, step, micro * images, images, fetched),
        (config.init.first_step + step, micro),
    )
    meta = gather_metadata(source, views.indices) if wants_metadata(config) else None
    return RawBatch(*views[:3], *draw_masks_and_noise(config, step, micro), views.unreadable, meta, place)


def draw_views(
    config: Config, source: Source, step: int, first: int, length: int, fetched: Images | None = None
) -> Views:
    """In distillation each image has draws of its own, so that students with any `batch.micro` can share a teacher."""
    step += config.init.first_step
    indices, decoding = (
        source.draw(config.seed, Slots(step, config.batch.size, first, length)),
        training_decoding(config),
    )
    fetched = fetched or ReadAhead(source).images(indices, decoding)
    places = range(first, first + length) if config.distill.teacher else [first // length]
    crop_rngs, replacement_rngs, colour_rngs, field_rngs = (
        [generator(config.seed, purpose, step, place) for place in places]
        for purpose in (Purpose.CROPS, Purpose.REPLACEMENTS, Purpose.COLOUR, Purpose.FIELD)
    )
    crops, colour, sharing = config.crops, possible_colours(config), length // len(places)  # images to a generator
    views, unreadable, used = _ViewBuffers(config, step, first, length), [], list(indices)
    for number, (index, pixels) in enumerate(zip(indices, fetched, strict=True)):
        if isinstance(pixels, UnreadableImage):
            unreadable.append(str(pixels))
            used[number], pixels = _stand_in(source, index, decoding, replacement_rngs[number // sharing])
        with naming_image(source, index) if pixels.nbytes > _HUGE_BYTES else nullcontext():
            views.cut(number, pixels, crop_rngs[number // sharing])

    def with_draws(buffer: CropBuffer, blur: list[float], solarise: list[float]) -> RawCrops:
        """`blur` and `solarise` hold each view's probability."""
        chances, draws = (np.repeat(blur, sharing), np.repeat(solarise, sharing)), []
        for rng, field_rng in zip(colour_rngs, field_rngs, strict=True):
            flips = torch.from_numpy(rng.random(len(blur) * sharing) < crops.flip) if crops.flip else None
            field = draw_field(config, len(blur) * sharing, field_rng)
            draws.append((flips, draw_colours(colour, *chances, rng)._replace(field=field)))
        return RawCrops(buffer.pixels, *(draws[0] if len(draws) == 1 else tree_map(_view_major, *draws)))

    global_crops = with_draws(views.global_crops, colour.blur[:2], [0, colour.solarise])
    local_crops = gram_crops = None
    if crops.local_count:
        local_crops = with_draws(views.local_crops, colour.blur[2:] * crops.local_count, [0] * crops.local_count)
    if views.gram_crops:
        gram_crops = RawCrops(
            views.gram_crops.pixels, global_crops.flips, ColourDraws(field=global_crops.colours.field.geometry())
        )
    return Views(global_crops, local_crops, gram_crops, unreadable, used)


class _ViewBuffers:
    def __init__(self, config: Config, step: int, first: int, images: int) -> None:
        crops, channels = config.crops, config.model.channels
        self._transforms, self._first = Transforms(config, step), first
        self._aspects = crops.aspect
        self._images, self._areas = images, [crops.global_area] * 2 + [crops.local_area] * crops.local_count
        self.global_crops = CropBuffer(2 * images, crops.global_size, channels)
        self.local_crops = CropBuffer(crops.local_count * images, crops.local_size, channels)
        self.gram_crops = CropBuffer(2 * images, config.gram_size, channels) if config.gram_size else None

    def cut(self, number: int, image: np.ndarray, rng: np.random.Generator) -> None:
        """Fill the rows of the batch's image `number`, which is [H, W, C]."""
        image = np.require(image, requirements=["C", "W"])
        regions = [
            image[random_window(image.shape[0], image.shape[1], area, rng, self._aspects)] for area in self._areas
        ]
        for view, region in enumerate(regions[:2]):
            row = view * self._images + number
            # The student's crop is the Gram teacher's scaled down, so the two stay aligned whatever a transform does.
            crop = self._fill(self.gram_crops or self.global_crops, number, View("global", view), region)
            if self.gram_crops:
                self.global_crops.fill(row, crop[0].permute(1, 2, 0).numpy())
        for view, region in enumerate(regions[2:]):
            self._fill(self.local_crops, number, View("local", view), region)

    def _fill(self, buffer: CropBuffer, number: int, view: View, region: np.ndarray) -> Tensor:
        crop = buffer.fill(row := view.number * self._images + number, region)
        if not self._transforms:
            return crop
        changed = self._transforms.apply(crop[0], self._first + number, view)
        return buffer.fill(row, changed.permute(1, 2, 0).contiguous().numpy())


def _view_major(*images: Tensor) -> Tensor | None:
    """From each image's draws, with a row for each view, to the batch's."""
    return None if images[0] is None else torch.stack(images, 1).flatten(0, 1)


def micro_batch_indices(config: Config, source: Source, step: int, micro: int) -> list[int]:
    batch = config.batch
    return source.draw(config.seed, Slots(config.init.first_step + step, batch.size, micro * batch.micro, batch.micro))


def training_decoding(config: Config) -> Decoding:
    """Large enough that the smallest and narrowest region still has a crop's pixels along each side."""
    crops = config.crops
    views = [(config.gram_size or crops.global_size, crops.global_area[0])]
    views += [(crops.local_size, crops.local_area[0])] * bool(crops.local_count)
    aspect = max(crops.aspect[1], 1 / crops.aspect[0]) if crops.aspect else MAX_ASPECT
    pixels, side = max(size**2 * aspect / area for size, area in views), max(size for size, _ in views)
    return Decoding(config.model.channels, config.data.max_pixels, pixels, side, config.unit_range)


def draw_masks_and_noise(config: Config, step: int, micro: int) -> tuple[Masks | None, Noise]:
    step += config.init.first_step
    mask_rng, noise_rng = (generator(config.seed, purpose, step, micro) for purpose in (Purpose.MASKS, Purpose.NOISE))
    counts = [views * config.batch.micro for views in (2, config.crops.local_count) if views]
    side = config.crops.global_size // config.model.patch_size
    masks = draw_masks(config.masks, counts[0], side, mask_rng) if config.heads.for_patches else None
    return masks, draw_noise(config.model, counts, noise_rng)


def finish_batch(raw: RawBatch, config: Config, device: torch.device, dtype: torch.dtype, compiled: bool) -> MicroBatch:
    """Move a worker's batch to the device and do its colour work there."""
    raw = to_device(raw, device)
    border = "reflect" if config.colour.blur_kernel == "gaussian" else "replicate"

    def finish(crops: RawCrops) -> Tensor:
        stats = config.data.mean, config.data.std
        return compiled_if(compiled, finish_crops)(
            *crops, *stats, dtype, border, config.unit_range, config.data.standardise
        )

    local_crops, gram_crops = (None if crops is None else finish(crops) for crops in (raw.local_crops, raw.gram_crops))
    return MicroBatch(finish(raw.global_crops), local_crops, gram_crops, raw.masks, raw.noise, raw.meta, raw.place)


def _stand_in(source: Source, index: int, decoding: Decoding, rng: np.random.Generator) -> tuple[int, np.ndarray]:
    for _ in range(_REPLACEMENT_ATTEMPTS):
        pixels = read_image(source, other := source.stand_in(index, rng), decoding)
        if not isinstance(pixels, UnreadableImage):
            return other, pixels
    raise UserError(f"{_REPLACEMENT_ATTEMPTS} images in a row could not be read, such as {pixels}")
