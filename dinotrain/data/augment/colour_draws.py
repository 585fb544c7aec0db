"""Draws each crop's colour work on the CPU, as numbers that `colour.py` applies to a whole batch."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.config.schema.views import BLUR_SIGMA as BLUR_SIGMA
from dinotrain.config.schema.views import BOXES_RADIUS as BOXES_RADIUS
from dinotrain.config.schema.views import ColourConfig
from dinotrain.data.augment.field import FieldDraws


class ColourDraws(NamedTuple):
    """One row per crop. None stands for an operation that the recipe turns off.

    Brightness, contrast and saturation are all a blend of the pixel, the crop's mean grey and the pixel's grey.
    A crop's random order is thus some blends, the turn of hue, and the other blends; unused places hold (1, 0, 0).
    """

    blends_before: Tensor | None = None  # [crops, places, 3]
    hue: Tensor | None = None  # [crops]
    blends_after: Tensor | None = None  # [crops, places, 3]
    grey: Tensor | None = None  # bool [crops]
    blur_taps: Tensor | None = None  # [crops, taps]
    solarise: Tensor | None = None  # bool [crops]
    field: FieldDraws = FieldDraws()


def possible_colours(config: Config) -> ColourConfig:
    """The recipe's colour work, without what has no meaning for these images."""
    is_rgb = config.model.channels == 3 and config.unit_range
    impossible = ["saturation", "hue", "grey"] * (not is_rgb) + ["solarise"] * (not config.unit_range)
    zeros: dict[str, Any] = dict.fromkeys(impossible, 0.0)
    return replace(config.colour, **zeros)


def colour_notices(config: Config) -> list[str]:
    possible = vars(possible_colours(config))
    off = [f"colour.{name}" for name, value in vars(config.colour).items() if value != possible[name]]
    return [f"these are off, because the images are not RGB from 0 to 1: {', '.join(off)}"] if off else []


def draw_colours(config: ColourConfig, blur: np.ndarray, solarise: np.ndarray, rng: np.random.Generator) -> ColourDraws:
    """`blur` and `solarise` hold each crop's probability."""
    crops = len(blur)
    strengths = {name: getattr(config, name) for name in ("brightness", "contrast", "saturation", "hue")}
    strengths = {name: strength for name, strength in strengths.items() if strength and config.jitter}
    jitters = rng.random(crops) < config.jitter
    changes = {name: rng.uniform(-strength, strength, crops) * jitters for name, strength in strengths.items()}
    turns = dict(zip(changes, rng.random((len(changes), crops)).argsort(0), strict=True))
    greys, blurs, solarises = (rng.random(crops) < chance for chance in (config.grey, blur, solarise))
    sigmas = rng.uniform(config.blur_sigma[0], config.blur_sigma[1], crops)
    return jitter_draws(changes, turns)._replace(
        grey=torch.from_numpy(greys) if config.grey else None,
        blur_taps=blur_taps(sigmas, blurs, config.blur_kernel, config.blur_radius) if blur.any() else None,
        solarise=torch.from_numpy(solarises) if solarise.any() else None,
    )


def jitter_draws(changes: dict[str, np.ndarray], turns: dict[str, np.ndarray]) -> ColourDraws:
    """For each operation and crop, how much it changes (0: not at all) and when its turn comes."""
    names = [name for name in changes if name != "hue"]
    hue = torch.from_numpy(changes["hue"]).float() if "hue" in changes else None
    if not names:
        return ColourDraws(hue=hue)
    crops = np.arange(len(changes[names[0]]))
    blends = np.zeros((2, len(crops), len(names), 3), dtype=np.float32)
    blends[..., 0] = 1
    for name in names:
        side = (turns[name] > turns.get("hue", math.inf)).astype(int)
        place = turns[name] - side
        blends[side, crops, place, 0] = 1 + changes[name]
        if name != "brightness":
            blends[side, crops, place, 1 if name == "contrast" else 2] = -changes[name]
    before, after = (torch.from_numpy(part.copy()) for part in blends)
    return ColourDraws(before, hue, None if hue is None else after)


def blur_taps(sigmas: np.ndarray, blurs: np.ndarray, kernel: str, radius: int | None = None) -> Tensor:
    """A 1-D kernel for each crop; where `blurs` is false, the identity."""
    radius = radius or ColourConfig(blur_kernel=kernel).blur_radius
    offsets = np.arange(-radius, radius + 1)
    if kernel == "gaussian":
        taps = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2)
    else:
        taps = np.stack([_three_boxes(sigma, offsets) for sigma in sigmas])
    return torch.from_numpy(np.where(blurs[:, None], taps / taps.sum(1, keepdims=True), offsets == 0)).float()


def _three_boxes(sigma: float, offsets: np.ndarray) -> np.ndarray:
    """Three passes of a box whose fractional end taps give each a third of the variance (an extended box filter)."""
    variance = sigma**2 / 3
    reach = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    end = (2 * reach + 1) * (variance - reach * (reach + 1) / 3) / (2 * ((reach + 1) ** 2 - variance))
    box = np.clip(reach + 1 + end - np.abs(offsets), 0, 1)
    return np.convolve(np.convolve(box, box, "same"), box, "same")
