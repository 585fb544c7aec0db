"""Micro-batch j of step t, as a function of (seed, t, j). Crops are view-major: row v · B + b is view v of image b."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dinotrain.config.schema import Config
from dinotrain.data.colour import finish_crops
from dinotrain.data.colour_draws import ColourDraws, draw_colours
from dinotrain.data.crops import random_region, resize
from dinotrain.data.decode import UnreadableImage
from dinotrain.data.masks import Masks, draw_masks
from dinotrain.data.order import stream_indices
from dinotrain.data.randomness import Purpose, generator
from dinotrain.data.sources import Source
from dinotrain.errors import UserError
from dinotrain.kernels.compiled import compiled_if
from dinotrain.models.noise import Noise, draw_noise

_REPLACEMENT_ATTEMPTS = 50


class RawCrops(NamedTuple):
    pixels: Tensor  # uint8 [crops, C, H, W]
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


Batch = TypeVar("Batch", RawBatch, MicroBatch)


def draw_batch(config: Config, source: Source, step: int, micro: int) -> RawBatch:
    crops, colour, images, channels = config.crops, config.colour, config.batch.micro, config.model.channels
    purposes = Purpose.CROPS, Purpose.REPLACEMENTS, Purpose.COLOUR
    crop_rng, replacement_rng, colour_rng = (generator(config.seed, purpose, step, micro) for purpose in purposes)
    global_pixels = _empty_crops(2 * images, channels, crops.global_size)
    local_pixels = _empty_crops(crops.local_count * images, channels, crops.local_size)
    gram_pixels = _empty_crops(2 * images, channels, config.gram_size) if config.gram_size else None
    unreadable: list[str] = []
    for place, index in enumerate(micro_batch_indices(config, len(source), step, micro)):
        image = _read_or_replace(source, index, channels, replacement_rng, unreadable)
        for row in range(place, len(global_pixels), images):
            region = random_region(image, crops.global_area, crop_rng)
            if gram_pixels is not None:
                region = gram_pixels[row] = resize(region, gram_pixels.shape[-1])
            global_pixels[row] = resize(region, crops.global_size)
        for row in range(place, len(local_pixels), images):
            local_pixels[row] = resize(random_region(image, crops.local_area, crop_rng), crops.local_size)

    def with_draws(pixels: Tensor, blur: list[float], solarise: list[float]) -> RawCrops:
        """`blur` and `solarise` hold each view's probability."""
        flips = torch.from_numpy(colour_rng.random(len(pixels)) < crops.flip) if crops.flip else None
        chances = np.repeat(blur, images), np.repeat(solarise, images)
        return RawCrops(pixels, flips, draw_colours(colour, channels, *chances, colour_rng))

    global_crops = with_draws(global_pixels, colour.blur[:2], [0, colour.solarise])
    local_crops = gram_crops = None
    if crops.local_count:
        local_crops = with_draws(local_pixels, colour.blur[2:] * crops.local_count, [0] * crops.local_count)
    if gram_pixels is not None:
        gram_crops = RawCrops(gram_pixels, global_crops.flips, ColourDraws())
    return RawBatch(global_crops, local_crops, gram_crops, *draw_masks_and_noise(config, step, micro), unreadable)


def micro_batch_indices(config: Config, images: int, step: int, micro: int) -> list[int]:
    batch = config.batch
    return stream_indices(config.seed, images, step * batch.size + micro * batch.micro, batch.micro).tolist()


def draw_masks_and_noise(config: Config, step: int, micro: int) -> tuple[Masks | None, Noise]:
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
        return compiled_if(compiled, finish_crops)(*crops, config.data.mean, config.data.std, dtype, border)

    local_crops, gram_crops = (None if crops is None else finish(crops) for crops in (raw.local_crops, raw.gram_crops))
    return MicroBatch(finish(raw.global_crops), local_crops, gram_crops, raw.masks, raw.noise)


def _empty_crops(count: int, channels: int, size: int) -> Tensor:
    # Channels last, as the decoder and the resize leave them, so that filling a row is a plain copy.
    return torch.empty(count, size, size, channels, dtype=torch.uint8).permute(0, 3, 1, 2)


def _read_or_replace(
    source: Source, index: int, channels: int, rng: np.random.Generator, unreadable: list[str]
) -> Tensor:
    for _ in range(_REPLACEMENT_ATTEMPTS):
        try:
            return source.read(index, channels)
        except UnreadableImage as error:
            unreadable.append(str(error))
            index = int(rng.integers(len(source)))
    raise UserError(f"{_REPLACEMENT_ATTEMPTS} images in a row could not be read, such as {unreadable[-1]}")
