"""Makes micro-batch j of step t, as a function of (seed, t, j).

A loader worker cuts the crops and makes every random draw (`draw_batch`). The colour augmentations then run on the
device (`finish_batch`). Crops are view-major: with B images, row v · B + b is view v of image b.
"""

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
from dinotrain.data.augment.field_specific import draw_field
from dinotrain.data.augment.masks import Masks, draw_masks
from dinotrain.data.augment.transforms import Transforms
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.device_transfer import to_device
from dinotrain.data.metadata.tensors import gather_metadata, wants_metadata
from dinotrain.data.read_ahead import ReadAhead, naming_image, read_image
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Slots, Source
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.kernels.compiled import compiled_if
from dinotrain.models.randomness import ForwardRandomness, draw_randomness
from dinotrain.plugins.base import View
from dinotrain.utils.torch_internals import tree_map

_REPLACEMENT_ATTEMPTS = 50
_HUGE_BYTES = 64 << 20  # only an image above this size is blamed when memory runs out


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
    randomness: ForwardRandomness
    unreadable: list[str]  # the problem of each image that was replaced
    meta: dict[str, Tensor] | None = None  # only if a loss asks for metadata
    place: Sequence[int] = (0, 0)  # the step among all stages, and the micro-batch's number
    indices: Tensor | None = None  # of the images in the source; only for the neighbour loss


class MicroBatch(NamedTuple):
    """The input of a training step, on the device."""

    global_crops: Tensor
    local_crops: Tensor | None
    gram_crops: Tensor | None
    masks: Masks | None
    randomness: ForwardRandomness
    meta: dict[str, Tensor] | None = None
    place: Sequence[int] = (0, 0)
    indices: Tensor | None = None


class BatchCrops(NamedTuple):
    global_crops: RawCrops
    local_crops: RawCrops | None
    gram_crops: RawCrops | None
    unreadable: list[str]
    indices: list[int]  # of the images that were used, after replacements


Images = Iterable[np.ndarray | UnreadableImage]


def draw_batch(config: Config, source: Source, step: int, micro: int, fetched: Images | None = None) -> RawBatch:
    """A caller that reads ahead passes the images of `micro_batch_indices` as `fetched`."""
    config = config_at(config, step)
    crops = draw_views(config, source, step, micro * config.batch.micro, config.batch.micro, fetched)
    meta = gather_metadata(source, crops.indices) if wants_metadata(config) else None
    masks, randomness = draw_masks_and_randomness(config, step, micro)
    return RawBatch(
        global_crops=crops.global_crops,
        local_crops=crops.local_crops,
        gram_crops=crops.gram_crops,
        masks=masks,
        randomness=randomness,
        unreadable=crops.unreadable,
        meta=meta,
        place=(config.init.first_step + step, micro),
        indices=torch.tensor(crops.indices) if config.neighbours.weight else None,
    )


def draw_views(
    config: Config, source: Source, step: int, first: int, length: int, fetched: Images | None = None
) -> BatchCrops:
    """The crops of `length` images, from slot `first` of the step's global batch on."""
    step += config.init.first_step
    indices = source.draw(config.seed, Slots(step, config.batch.size, first, length))
    decoding = training_decoding(config)
    fetched = fetched or ReadAhead(source).images(indices, decoding)
    rngs = _Generators(config, step, first, length)
    buffers = _ViewBuffers(config, step, first, length)
    unreadable = []
    used_indices = list(indices)
    for number, (index, pixels) in enumerate(zip(indices, fetched, strict=True)):
        rng_number = number // rngs.images_per_rng
        if isinstance(pixels, UnreadableImage):
            unreadable.append(str(pixels))
            used_indices[number], pixels = _read_replacement(source, index, decoding, rngs.replacements[rng_number])
        with naming_image(source, index) if pixels.nbytes > _HUGE_BYTES else nullcontext():
            buffers.cut(number, pixels, rngs.crops[rng_number])

    # `colour.blur` holds the probabilities for the first global view, the second, and the local views.
    colour = possible_colours(config)
    global_crops = _add_draws(config, buffers.global_crops, rngs, colour.blur[:2], [0, colour.solarise])
    local_crops = None
    if local_count := config.crops.local_count:
        local_crops = _add_draws(config, buffers.local_crops, rngs, colour.blur[2:] * local_count, [0] * local_count)
    gram_crops = None
    if buffers.gram_crops:  # the Gram teacher gets the global crops' geometry, and none of their colour changes
        geometry = ColourDraws(field=global_crops.colours.field.geometry())
        gram_crops = RawCrops(buffers.gram_crops.pixels, global_crops.flips, geometry)
    return BatchCrops(global_crops, local_crops, gram_crops, unreadable, used_indices)


class _Generators:
    """The random generators of a micro-batch: one for each purpose.

    In distillation there is one for each purpose and image, so that students with any `batch.micro` see the same
    views and can share a teacher.
    """

    def __init__(self, config: Config, step: int, first: int, length: int) -> None:
        places = range(first, first + length) if config.distill.teacher else [first // length]
        self.images_per_rng = length // len(places)
        self.crops = [generator(config.seed, Purpose.CROPS, step, place) for place in places]
        self.replacements = [generator(config.seed, Purpose.REPLACEMENTS, step, place) for place in places]
        self.colour = [generator(config.seed, Purpose.COLOUR, step, place) for place in places]
        self.field = [generator(config.seed, Purpose.FIELD, step, place) for place in places]


def _read_replacement(
    source: Source, index: int, decoding: Decoding, rng: np.random.Generator
) -> tuple[int, np.ndarray]:
    """Draws replacement samples for the unreadable image `index` until one can be read."""
    for _ in range(_REPLACEMENT_ATTEMPTS):
        replacement = source.draw_replacement(index, rng)
        pixels = read_image(source, replacement, decoding)
        if not isinstance(pixels, UnreadableImage):
            return replacement, pixels
    raise UserError(f"{_REPLACEMENT_ATTEMPTS} images in a row could not be read, such as {pixels}")


def _add_draws(
    config: Config, buffer: CropBuffer, rngs: _Generators, blur: list[float], solarise: list[float]
) -> RawCrops:
    """Draws the flips and colour changes of a buffer's crops. `blur` and `solarise` hold each view's probability."""
    colour = possible_colours(config)
    blur_chances = np.repeat(blur, rngs.images_per_rng)
    solarise_chances = np.repeat(solarise, rngs.images_per_rng)
    rows = len(blur_chances)
    draws = []
    for rng, field_rng in zip(rngs.colour, rngs.field, strict=True):
        flips = torch.from_numpy(rng.random(rows) < config.crops.flip) if config.crops.flip else None
        colours = draw_colours(colour, blur_chances, solarise_chances, rng)
        draws.append((flips, colours._replace(field=draw_field(config, rows, field_rng))))
    flips, colours = draws[0] if len(draws) == 1 else tree_map(_stack_view_major, *draws)
    return RawCrops(buffer.pixels, flips, colours)


def _stack_view_major(*per_image: Tensor) -> Tensor | None:
    """Joins the images' draws, which have a row for each view, in the order of the batch's crops."""
    if per_image[0] is None:
        return None
    return torch.stack(per_image, 1).flatten(0, 1)


class _ViewBuffers:
    """The pixels of a micro-batch's crops, which are filled image by image."""

    def __init__(self, config: Config, step: int, first: int, images: int) -> None:
        crops, channels = config.crops, config.model.channels
        self._transforms = Transforms(config, step)
        self._first = first
        self._images = images
        self._aspects = crops.aspect
        self._areas = [crops.global_area] * 2 + [crops.local_area] * crops.local_count
        self.global_crops = CropBuffer(2 * images, crops.global_size, channels)
        self.local_crops = CropBuffer(crops.local_count * images, crops.local_size, channels)
        self.gram_crops = CropBuffer(2 * images, config.gram_size, channels) if config.gram_size else None

    def cut(self, number: int, image: np.ndarray, rng: np.random.Generator) -> None:
        """Cuts all views from `image`, which is [H, W, C] and is the micro-batch's image `number`."""
        image = np.require(image, requirements=["C", "W"])
        height, width = image.shape[:2]
        regions = [image[random_window(height, width, area, rng, self._aspects)] for area in self._areas]
        for view, region in enumerate(regions[:2]):
            # The student's crop is the Gram teacher's scaled down, so the two stay aligned whatever a transform does.
            crop = self._fill(self.gram_crops or self.global_crops, number, View("global", view), region)
            if self.gram_crops:
                self.global_crops.fill(view * self._images + number, crop[0].permute(1, 2, 0).numpy())
        for view, region in enumerate(regions[2:]):
            self._fill(self.local_crops, number, View("local", view), region)

    def _fill(self, buffer: CropBuffer, number: int, view: View, region: np.ndarray) -> Tensor:
        """Resizes `region` into its row, and applies the users' transforms."""
        row = view.number * self._images + number
        crop = buffer.fill(row, region)
        if not self._transforms:
            return crop
        transformed = self._transforms.apply(crop[0], self._first + number, view)
        return buffer.fill(row, transformed.permute(1, 2, 0).contiguous().numpy())


def micro_batch_indices(config: Config, source: Source, step: int, micro: int) -> list[int]:
    batch = config.batch
    return source.draw(config.seed, Slots(config.init.first_step + step, batch.size, micro * batch.micro, batch.micro))


def training_decoding(config: Config) -> Decoding:
    """Decodes images just large enough that even the smallest and narrowest region need not be scaled up."""
    crops = config.crops
    sizes_and_areas = [(config.gram_size or crops.global_size, crops.global_area[0])]
    if crops.local_count:
        sizes_and_areas.append((crops.local_size, crops.local_area[0]))
    aspect = max(crops.aspect[1], 1 / crops.aspect[0]) if crops.aspect else MAX_ASPECT
    least_pixels = max(size**2 * aspect / area for size, area in sizes_and_areas)
    least_side = max(size for size, _ in sizes_and_areas)
    return Decoding(config.model.channels, config.data.max_pixels, least_pixels, least_side, config.unit_range)


def draw_masks_and_randomness(config: Config, step: int, micro: int) -> tuple[Masks | None, ForwardRandomness]:
    """The iBOT masks, and the model's random draws, such as those for stochastic depth."""
    step += config.init.first_step
    global_crops = 2 * config.batch.micro
    masks = None
    if config.heads.for_patches:
        patches_per_side = config.crops.global_size // config.model.patch_size
        mask_rng = generator(config.seed, Purpose.MASKS, step, micro)
        masks = draw_masks(config.masks, global_crops, patches_per_side, mask_rng)
    crop_counts = [global_crops]
    if config.crops.local_count:
        crop_counts.append(config.crops.local_count * config.batch.micro)
    return masks, draw_randomness(config.model, crop_counts, generator(config.seed, Purpose.NOISE, step, micro))


def finish_batch(raw: RawBatch, config: Config, device: torch.device, dtype: torch.dtype, compiled: bool) -> MicroBatch:
    """Moves a worker's batch to the device, and applies the flips, colour changes and normalisation there."""
    raw = to_device(raw, device)
    data = config.data
    border = "reflect" if config.colour.blur_kernel == "gaussian" else "replicate"

    def finish(crops: RawCrops) -> Tensor:
        return compiled_if(compiled, finish_crops)(
            *crops, data.mean, data.std, dtype, border, config.unit_range, data.standardise
        )

    local_crops = None if raw.local_crops is None else finish(raw.local_crops)
    gram_crops = None if raw.gram_crops is None else finish(raw.gram_crops)
    global_crops = finish(raw.global_crops)
    return MicroBatch(
        global_crops, local_crops, gram_crops, raw.masks, raw.randomness, raw.meta, raw.place, raw.indices
    )
