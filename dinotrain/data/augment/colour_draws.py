"""Draws each crop's colour distortions on the CPU, as numbers that `colour.py` applies to a whole batch."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.config.schema.views import ColourConfig
from dinotrain.data.augment.field_specific import FieldDraws


class Jitter(NamedTuple):
    """Each crop's changes of brightness, contrast, saturation and hue.

    Brightness, contrast and saturation are each a blend: a weighted sum of the pixel, the crop's mean grey and the
    pixel's grey. Colour jitter in a random order is therefore some blends, the shift of hue, and the other blends.
    Unused slots hold the identity weights (1, 0, 0).
    """

    blends_before: Tensor | None = None  # [crops, slots, 3]
    hue: Tensor | None = None  # [crops]
    blends_after: Tensor | None = None  # [crops, slots, 3]


class ColourDraws(NamedTuple):
    """The random numbers for a batch, with one row per crop. None marks an operation that the recipe turns off."""

    jitter: Jitter = Jitter()
    jitter_before_contrast: Jitter | None = None  # the part of `jitter` that each crop gets before its contrast
    grey: Tensor | None = None  # bool [crops]
    blur_taps: Tensor | None = None  # [crops, taps]
    solarise: Tensor | None = None  # bool [crops]
    field: FieldDraws = FieldDraws()


def possible_colours(config: Config) -> ColourConfig:
    """Return the recipe's colour settings, without the distortions that have no meaning for these images."""
    colour = replace(config.colour)
    if config.model.channels != 3 or not config.unit_range:
        colour = replace(colour, saturation=0.0, hue=0.0, grey=0.0)
    if not config.unit_range:
        colour = replace(colour, solarise=0.0)
    return colour


def colour_notices(config: Config) -> list[str]:
    """Tell the user which distortions `possible_colours` has turned off."""
    possible = vars(possible_colours(config))
    turned_off = [f"colour.{name}" for name, value in vars(config.colour).items() if value != possible[name]]
    if not turned_off:
        return []
    return [f"these are off, because the images are not RGB from 0 to 1: {', '.join(turned_off)}"]


def draw_colours(config: ColourConfig, blur: np.ndarray, solarise: np.ndarray, rng: np.random.Generator) -> ColourDraws:
    """Draw the distortions of a batch. `blur` and `solarise` hold each crop's probability of that operation."""
    crops = len(blur)
    is_jittered = rng.random(crops) < config.jitter
    changes = {}
    for name in ("brightness", "contrast", "saturation", "hue"):
        strength = getattr(config, name)
        if strength and config.jitter:
            changes[name] = rng.uniform(-strength, strength, crops) * is_jittered
    permutations = rng.random((len(changes), crops)).argsort(0)
    order = dict(zip(changes, permutations, strict=True))
    is_grey = rng.random(crops) < config.grey
    is_blurred = rng.random(crops) < blur
    is_solarised = rng.random(crops) < solarise
    sigmas = rng.uniform(config.blur_sigma[0], config.blur_sigma[1], crops)
    return jitter_draws(changes, order)._replace(
        grey=torch.from_numpy(is_grey) if config.grey else None,
        blur_taps=blur_taps(sigmas, is_blurred, config.blur_kernel, config.blur_radius) if blur.any() else None,
        solarise=torch.from_numpy(is_solarised) if solarise.any() else None,
    )


def jitter_draws(changes: dict[str, np.ndarray], order: dict[str, np.ndarray]) -> ColourDraws:
    """For each operation and crop, `changes` holds its amount (0 for none), and `order` its place in the sequence."""
    jitter = _as_blends(changes, order)
    if "contrast" not in changes:
        return ColourDraws(jitter)
    earlier_changes = {}
    earlier_order = {}
    for name in changes:
        if name != "contrast":
            is_later = order[name] > order["contrast"]
            earlier_changes[name] = np.where(is_later, 0, changes[name])
            earlier_order[name] = order[name] - is_later
    return ColourDraws(jitter, _as_blends(earlier_changes, earlier_order))


def _as_blends(changes: dict[str, np.ndarray], order: dict[str, np.ndarray]) -> Jitter:
    names = [name for name in changes if name != "hue"]
    hue = torch.from_numpy(changes["hue"]).float() if "hue" in changes else None
    if not names:
        return Jitter(hue=hue)
    crops = np.arange(len(changes[names[0]]))
    blends = np.zeros((2, len(crops), len(names), 3), dtype=np.float32)  # before and after the shift of hue
    blends[..., 0] = 1
    for name in names:
        is_after_hue = (order[name] > order.get("hue", math.inf)).astype(int)
        slot = order[name] - is_after_hue
        blends[is_after_hue, crops, slot, 0] = 1 + changes[name]
        if name == "contrast":
            blends[is_after_hue, crops, slot, 1] = -changes[name]
        elif name == "saturation":
            blends[is_after_hue, crops, slot, 2] = -changes[name]
    before = torch.from_numpy(blends[0].copy())
    if hue is None:
        return Jitter(blends_before=before)
    return Jitter(blends_before=before, hue=hue, blends_after=torch.from_numpy(blends[1].copy()))


def blur_taps(sigmas: np.ndarray, is_blurred: np.ndarray, kernel: str, radius: int | None = None) -> Tensor:
    """Return a 1-D blur kernel for each crop. A crop that is not blurred gets the identity kernel."""
    radius = radius or ColourConfig(blur_kernel=kernel).blur_radius
    offsets = np.arange(-radius, radius + 1)
    if kernel == "gaussian":
        taps = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2)
    else:
        taps = np.stack([_three_boxes(sigma, offsets) for sigma in sigmas])
    taps = taps / taps.sum(1, keepdims=True)
    identity = offsets == 0
    return torch.from_numpy(np.where(is_blurred[:, None], taps, identity)).float()


def _three_boxes(sigma: float, offsets: np.ndarray) -> np.ndarray:
    """Approximate a Gaussian by three extended box filters.

    Their fractional end taps give each a third of the variance.
    """
    variance = sigma**2 / 3
    reach = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    end = (2 * reach + 1) * (variance - reach * (reach + 1) / 3) / (2 * ((reach + 1) ** 2 - variance))
    box = np.clip(reach + 1 + end - np.abs(offsets), 0, 1)
    return np.convolve(np.convolve(box, box, "same"), box, "same")
