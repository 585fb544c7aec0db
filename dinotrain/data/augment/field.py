"""The augmentations of other fields: turns, stains, and work on each channel. All are off unless a recipe asks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.training import Config

# The optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
DARKEST = 1 / 255  # black would have no finite density


class FieldDraws(NamedTuple):
    """One row per crop. None stands for an operation that the recipe turns off."""

    vertical: Tensor | None = None  # bool [crops]
    turns: Tensor | None = None  # [crops]: quarter turns, anticlockwise
    stain: Tensor | None = None  # [crops, 4, 3]: the affine map of the optical densities
    brightness: Tensor | None = None  # [crops, C]
    gamma: Tensor | None = None  # [crops, C]
    noise: Tensor | None = None  # [crops]: its deviation
    noise_seeds: Tensor | None = None  # [crops]
    kept: Tensor | None = None  # bool [crops, C]

    def geometry(self) -> "FieldDraws":
        return FieldDraws(self.vertical, self.turns)


def draw_field(config: Config, crops: int, rng: np.random.Generator) -> FieldDraws:
    colour, each, draws = config.colour, (crops, config.model.channels), dict[str, np.ndarray]()
    if config.crops.vertical_flip:
        draws["vertical"] = rng.random(crops) < config.crops.vertical_flip
    if config.crops.turn:
        draws["turns"] = rng.integers(1, 4, crops) * (rng.random(crops) < config.crops.turn)
    if colour.stain:
        scales, shifts = rng.uniform(-colour.stain, colour.stain, (2, crops, 1, 3))
        draws["stain"] = stain_map(1 + scales, shifts)
    if colour.channel_brightness:
        draws["brightness"] = 1 + rng.uniform(-colour.channel_brightness, colour.channel_brightness, each)
    if colour.channel_gamma != 1:
        draws["gamma"] = colour.channel_gamma ** rng.uniform(-1, 1, each)
    if colour.noise:
        draws |= {"noise": rng.uniform(0, colour.noise, crops), "noise_seeds": rng.integers(2**62, size=crops)}
    if colour.channel_dropout:
        lots = rng.random(each)
        draws["kept"] = (lots >= colour.channel_dropout) | (lots == lots.max(1, keepdims=True))  # never none
    tensors = {
        name: torch.from_numpy(one.astype("f4") if one.dtype.kind == "f" else one) for name, one in draws.items()
    }
    return FieldDraws(**tensors)


def stain_map(scales: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Each stain's concentration c becomes scale · c + shift (Tellez et al., 2018). Both are [crops, 1, 3]."""
    return np.concatenate([np.linalg.inv(STAINS) * scales, shifts], axis=1) @ STAINS


def turned(pixels: Tensor, draws: FieldDraws) -> Tensor:
    if draws.vertical is not None:
        pixels = torch.where(draws.vertical[:, None, None, None], pixels.flip(2), pixels)
    if draws.turns is not None:
        turns = draws.turns[:, None, None, None]
        pixels = torch.where(turns % 2 == 1, pixels.rot90(1, (2, 3)), pixels)
        pixels = torch.where(turns >= 2, pixels.flip(2, 3), pixels)
    return pixels


def restained(x: Tensor, draws: FieldDraws) -> Tensor:
    if draws.stain is None:
        return x
    *rows, density = draws.stain[..., None, None].unbind(1)
    for row, channel in zip(rows, x.clamp_min(DARKEST).log().split(1, dim=1), strict=True):
        density = density - row * channel
    return (-density).exp().clamp(0, 1)


def vary_channels(x: Tensor, draws: FieldDraws, unit_range: bool, is_noise_relative: bool) -> Tensor:
    if draws.brightness is not None:
        x = x * draws.brightness[..., None, None]
    if draws.gamma is not None:
        x = x.sign() * x.abs() ** draws.gamma[..., None, None]
    if draws.noise is not None and draws.noise_seeds is not None:
        deviations = draws.noise[:, None, None, None] * (x.std((2, 3), keepdim=True) if is_noise_relative else 1)
        x = x + deviations * normal_noise(draws.noise_seeds, x[0].numel()).view(x.shape)
    if draws.kept is not None:
        x = x * draws.kept[..., None, None]
    is_changed = any(one is not None for one in (draws.brightness, draws.gamma, draws.noise))
    return x.clamp(0, 1) if unit_range and is_changed else x


def standardised(x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
    return (x - mean) * (variance + 1e-7).rsqrt()


def normal_noise(seeds: Tensor, count: int) -> Tensor:
    """[crops, count], from SplitMix64 and Box-Muller. A device's generator could not give each crop its own stream."""
    bits = seeds[:, None] + torch.arange(count, device=seeds.device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        bits = (bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))) * factor
    radius, angle = (((bits >> shift) & (2**23 - 1)).float().add(0.5) / 2**23 for shift in (0, 32))
    return (-2 * radius.log()).sqrt() * (2 * math.pi * angle).cos()
