"""Augmentations for fields such as pathology, microscopy and remote sensing.

They are quarter turns, stain jitter, and distortions of single channels. All are off unless a recipe turns them on.
"""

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
    """The random numbers for a batch, with one row per crop. None marks an operation that the recipe turns off."""

    vertical: Tensor | None = None  # bool [crops]: whether the crop is flipped upside down
    turns: Tensor | None = None  # [crops]: quarter turns, anticlockwise
    stain: Tensor | None = None  # [crops, 4, 3]: the affine map of the optical densities
    brightness: Tensor | None = None  # [crops, C]
    gamma: Tensor | None = None  # [crops, C]
    noise: Tensor | None = None  # [crops]: the noise's standard deviation
    noise_seeds: Tensor | None = None  # [crops]
    kept: Tensor | None = None  # bool [crops, C]: the channels that channel dropout keeps

    def geometry(self) -> "FieldDraws":
        """Return only the flips and rotations."""
        return FieldDraws(self.vertical, self.turns)


def draw_field(config: Config, crops: int, rng: np.random.Generator) -> FieldDraws:
    colour = config.colour
    per_channel = (crops, config.model.channels)
    draws: dict[str, np.ndarray] = {}
    if config.crops.vertical_flip:
        draws["vertical"] = rng.random(crops) < config.crops.vertical_flip
    if config.crops.turn:
        draws["turns"] = rng.integers(1, 4, crops) * (rng.random(crops) < config.crops.turn)
    if colour.stain:
        scales, shifts = rng.uniform(-colour.stain, colour.stain, (2, crops, 1, 3))
        draws["stain"] = stain_map(1 + scales, shifts)
    if colour.channel_brightness:
        draws["brightness"] = 1 + rng.uniform(-colour.channel_brightness, colour.channel_brightness, per_channel)
    if colour.channel_gamma != 1:
        draws["gamma"] = colour.channel_gamma ** rng.uniform(-1, 1, per_channel)
    if colour.noise:
        draws["noise"] = rng.uniform(0, colour.noise, crops)
        draws["noise_seeds"] = rng.integers(2**62, size=crops)
    if colour.channel_dropout:
        scores = rng.random(per_channel)
        is_highest = scores == scores.max(1, keepdims=True)  # keeping this channel leaves no crop empty
        draws["kept"] = (scores >= colour.channel_dropout) | is_highest
    return FieldDraws(**{name: _to_tensor(values) for name, values in draws.items()})


def _to_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32) if values.dtype.kind == "f" else values)


def stain_map(scales: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return the affine map [crops, 4, 3] of the optical densities for stain jitter (Tellez et al., 2018).

    Each stain's concentration c becomes scale · c + shift. `scales` and `shifts` are [crops, 1, 3].
    """
    return np.concatenate([np.linalg.inv(STAINS) * scales, shifts], axis=1) @ STAINS


def flip_and_rotate(pixels: Tensor, draws: FieldDraws) -> Tensor:
    if draws.vertical is not None:
        pixels = torch.where(draws.vertical[:, None, None, None], pixels.flip(2), pixels)
    if draws.turns is not None:
        turns = draws.turns[:, None, None, None]
        pixels = torch.where(turns % 2 == 1, pixels.rot90(1, (2, 3)), pixels)
        pixels = torch.where(turns >= 2, pixels.flip(2, 3), pixels)
    return pixels


def jitter_stains(x: Tensor, draws: FieldDraws) -> Tensor:
    """Apply each crop's `stain_map` to its optical densities, which are the negative logarithms of its RGB values."""
    if draws.stain is None:
        return x
    *rows, density = draws.stain[..., None, None].unbind(1)
    for row, channel in zip(rows, x.clamp_min(DARKEST).log().split(1, dim=1), strict=True):
        density = density - row * channel
    return (-density).exp().clamp(0, 1)


def vary_channels(x: Tensor, draws: FieldDraws, unit_range: bool, is_noise_relative: bool) -> Tensor:
    """Apply each channel's brightness, gamma, noise and dropout. Relative noise scales with the channel's deviation."""
    if draws.brightness is not None:
        x = x * draws.brightness[..., None, None]
    if draws.gamma is not None:
        x = x.sign() * x.abs() ** draws.gamma[..., None, None]
    if draws.noise is not None and draws.noise_seeds is not None:
        deviations = draws.noise[:, None, None, None]
        if is_noise_relative:
            deviations = deviations * x.std((2, 3), keepdim=True)
        x = x + deviations * normal_noise(draws.noise_seeds, x[0].numel()).view(x.shape)
    if draws.kept is not None:
        x = x * draws.kept[..., None, None]
    may_leave_range = draws.brightness is not None or draws.gamma is not None or draws.noise is not None
    return x.clamp(0, 1) if unit_range and may_leave_range else x


def standardise_crops(x: Tensor) -> Tensor:
    """Give each channel of each crop a mean of 0 and a variance of 1."""
    variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
    return (x - mean) * (variance + 1e-7).rsqrt()


def normal_noise(seeds: Tensor, count: int) -> Tensor:
    """Return standard normal noise [crops, count], from SplitMix64 and the Box-Muller transform.

    A device's generator could not give each crop a stream of its own.
    """
    # Subtracting 2**64 makes SplitMix64's unsigned constants fit into int64.
    bits = seeds[:, None] + torch.arange(count, device=seeds.device) * (0x9E3779B97F4A7C15 - 2**64)
    bits = _xor_shift(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = _xor_shift(bits, 27) * (0x94D049BB133111EB - 2**64)
    bits = _xor_shift(bits, 31)
    radius = (-2 * _uniform(bits).log()).sqrt()
    angle = 2 * math.pi * _uniform(bits >> 32)
    return radius * angle.cos()


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    """The mask clears the sign bits that a right shift of int64 brings in."""
    return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))


def _uniform(bits: Tensor) -> Tensor:
    """Turn the lowest 23 bits into a float strictly between 0 and 1."""
    return (bits & (2**23 - 1)).float().add(0.5) / 2**23
