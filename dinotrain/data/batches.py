"""Micro-batch j of step t, as a function of (seed, t, j). Crops are view-major: row v · B + b is view v of image b."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from dinotrain.config.schema import Config
from dinotrain.data.colour import finish_crops
from dinotrain.data.colour_draws import ColourDraws, draw_colours, possible_colours
from dinotrain.data.crops import MAX_ASPECT, as_tensor, random_region, resize, stack_crops
from dinotrain.data.decode import Decoding
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.masks import Masks, draw_masks
from dinotrain.data.randomness import Purpose, generator
from dinotrain.data.reading import ReadAhead, read_image
from dinotrain.data.sizes import config_at
from dinotrain.data.sources.base import Slots, Source
from dinotrain.errors import UserError
from dinotrain.kernels.compiled import compiled_if
from dinotrain.models.noise import Noise, draw_noise

_REPLACEMENT_ATTEMPTS = 50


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


class MicroBatch(NamedTuple):
    """What the step takes, on its device."""

    global_crops: Tensor
    local_crops: Tensor | None
    gram_crops: Tensor | None
    masks: Masks | None
    noise: Noise


Images = Iterable[np.ndarray | UnreadableImage]
Views = tuple[RawCrops, RawCrops | None, RawCrops | None, list[str]]  # global, local and Gram crops, and problems
Batch = TypeVar("Batch", RawBatch, MicroBatch)


def draw_batch(config: Config, source: Source, step: int, micro: int, fetched: Images | None = None) -> RawBatch:
    """`fetched` are the images of `micro_batch_indices`, where the caller reads ahead."""
    config, images = config_at(config, step), config.batch.micro
    global_crops, local_crops, gram_crops, unreadable = draw_views(
        config, source, step, micro * images, images, fetched
    )
    return RawBatch(global_crops, local_crops, gram_crops, *draw_masks_and_noise(config, step, micro), unreadable)


def draw_views(
    config: Config, source: Source, step: int, first: int, length: int, fetched: Images | None = None
) -> Views:
    """In distillation each image has draws of its own, so that students with any `batch.micro` can share a teacher."""
    step += config.init.first_step
    indices = source.draw(config.seed, Slots(step, config.batch.size, first, length))
    fetched = fetched or ReadAhead(source).images(indices, training_decoding(config))
    if not config.distill.teacher:
        return _draw_together(config, source, (step, first // length), list(indices), fetched)
    singles = [
        _draw_together(config, source, (step, slot), [index], [pixels])
        for slot, (index, pixels) in enumerate(zip(indices, fetched, strict=True), first)
    ]
    *kinds, problems = zip(*singles, strict=True)
    global_crops, local_crops, gram_crops = map(_joined, kinds)
    assert global_crops
    return global_crops, local_crops, gram_crops, [*chain(*problems)]


def _joined(singles: Iterable[RawCrops | None]) -> RawCrops | None:
    """From one image each to view-major rows."""

    def join(*parts: Tensor) -> Tensor | None:
        if parts[0] is None:
            return None
        rows = [row for view in zip(*parts, strict=True) for row in view]
        return stack_crops(rows) if rows[0].ndim == 3 else torch.stack(rows)

    return tree_map(join, *singles)


def _draw_together(
    config: Config, source: Source, place: tuple[int, int], indices: list[int], fetched: Images
) -> Views:
    crops, colour, images, decoding = config.crops, possible_colours(config), len(indices), training_decoding(config)
    purposes = Purpose.CROPS, Purpose.REPLACEMENTS, Purpose.COLOUR
    crop_rng, replacement_rng, colour_rng = (generator(config.seed, purpose, *place) for purpose in purposes)
    global_views, gram_views, local_views = ([list[Tensor]() for _ in range(n)] for n in (2, 2, crops.local_count))
    unreadable = []
    for index, pixels in zip(indices, fetched, strict=True):
        if isinstance(pixels, UnreadableImage):
            unreadable.append(str(pixels))
            pixels = _stand_in(source, index, decoding, replacement_rng)
        image = as_tensor(pixels)
        for view, gram_view in zip(global_views, gram_views, strict=True):
            region = random_region(image, crops.global_area, crop_rng)
            if config.gram_size:
                gram_view.append(region := resize(region, config.gram_size))
            view.append(resize(region, crops.global_size))
        for view in local_views:
            view.append(resize(random_region(image, crops.local_area, crop_rng), crops.local_size))

    def with_draws(views: list[list[Tensor]], blur: list[float], solarise: list[float]) -> RawCrops:
        """`blur` and `solarise` hold each view's probability."""
        flips = torch.from_numpy(colour_rng.random(len(views) * images) < crops.flip) if crops.flip else None
        chances = np.repeat(blur, images), np.repeat(solarise, images)
        return RawCrops(stack_crops([*chain(*views)]), flips, draw_colours(colour, *chances, colour_rng))

    global_crops = with_draws(global_views, colour.blur[:2], [0, colour.solarise])
    local_crops = gram_crops = None
    if crops.local_count:
        local_crops = with_draws(local_views, colour.blur[2:] * crops.local_count, [0] * crops.local_count)
    if config.gram_size:
        gram_crops = RawCrops(stack_crops([*chain(*gram_views)]), global_crops.flips, ColourDraws())
    return global_crops, local_crops, gram_crops, unreadable


def micro_batch_indices(config: Config, source: Source, step: int, micro: int) -> list[int]:
    batch = config.batch
    return source.draw(config.seed, Slots(config.init.first_step + step, batch.size, micro * batch.micro, batch.micro))


def training_decoding(config: Config) -> Decoding:
    """Large enough that the smallest and narrowest region still has a crop's pixels along each side."""
    crops = config.crops
    views = [(config.gram_size or crops.global_size, crops.global_area[0])]
    views += [(crops.local_size, crops.local_area[0])] * bool(crops.local_count)
    pixels, side = max(size**2 * MAX_ASPECT / area for size, area in views), max(size for size, _ in views)
    return Decoding(config.model.channels, config.data.max_pixels, pixels, side, config.unit_range)


def draw_masks_and_noise(config: Config, step: int, micro: int) -> tuple[Masks | None, Noise]:
    step += config.init.first_step
    mask_rng, noise_rng = (generator(config.seed, purpose, step, micro) for purpose in (Purpose.MASKS, Purpose.NOISE))
    counts = [views * config.batch.micro for views in (2, config.crops.local_count) if views]
    side = config.crops.global_size // config.model.patch_size
    masks = draw_masks(config.masks, counts[0], side, mask_rng) if config.heads.for_patches else None
    return masks, draw_noise(config.model, counts, noise_rng)


def to_device(batch: Batch, device: torch.device) -> Batch:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def finish_batch(raw: RawBatch, config: Config, device: torch.device, dtype: torch.dtype, compiled: bool) -> MicroBatch:
    """Move a worker's batch to the device and do its colour work there."""
    raw = to_device(raw, device)
    border = "reflect" if config.colour.blur_kernel == "gaussian" else "replicate"

    def finish(crops: RawCrops) -> Tensor:
        stats = config.data.mean, config.data.std
        return compiled_if(compiled, finish_crops)(*crops, *stats, dtype, border, config.unit_range)

    local_crops, gram_crops = (None if crops is None else finish(crops) for crops in (raw.local_crops, raw.gram_crops))
    return MicroBatch(finish(raw.global_crops), local_crops, gram_crops, raw.masks, raw.noise)


def _stand_in(source: Source, index: int, decoding: Decoding, rng: np.random.Generator) -> np.ndarray:
    for _ in range(_REPLACEMENT_ATTEMPTS):
        pixels = read_image(source, source.stand_in(index, rng), decoding)
        if not isinstance(pixels, UnreadableImage):
            return pixels
    raise UserError(f"{_REPLACEMENT_ATTEMPTS} images in a row could not be read, such as {pixels}")
