"""Flips, colour work and normalisation for a whole batch of crops, on its device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.data.augment.colour_draws import ColourDraws
from dinotrain.data.augment.crops import as_float
from dinotrain.data.augment.field import restained, standardised, turned, vary_channels


def finish_crops(
    pixels: Tensor,
    flips: Tensor | None,
    draws: ColourDraws,
    mean: Sequence[float],
    std: Sequence[float],
    dtype: torch.dtype,
    blur_border: str = "reflect",
    unit_range: bool = True,
    standardise: bool = False,
) -> Tensor:
    """uint8 or float32 [crops, C, H, W] to the network's input."""
    if flips is not None:
        pixels = torch.where(_per_crop(flips), pixels.flip(-1), pixels)
    x = as_float(turned(pixels, draws.field).contiguous())
    if unit_range and pixels.is_floating_point():
        x = x.clamp(0, 1)  # the cubic resize overshoots
    x = vary_channels(
        recolour(restained(x, draws.field), draws, blur_border, unit_range), draws.field, unit_range, standardise
    )
    if standardise:
        return standardised(x).to(dtype)
    # Channel by channel, so that the statistics need no copy to the device.
    channels = [(channel - shift) / scale for channel, shift, scale in zip(x.unbind(1), mean, std, strict=True)]
    return torch.stack(channels, dim=1).to(dtype)


def recolour(x: Tensor, draws: ColourDraws, blur_border: str = "reflect", unit_range: bool = True) -> Tensor:
    """`x` is [crops, C, H, W]."""
    if draws.blends_before is not None:
        x = _blend(x, draws.blends_before, unit_range)
    if draws.hue is not None:
        x = _turn_hue(x, draws.hue)
    if draws.blends_after is not None:
        x = _blend(x, draws.blends_after, unit_range)
    if draws.grey is not None:
        x = torch.where(_per_crop(draws.grey), _grey(x), x)
    if draws.blur_taps is not None:
        x = _blur(x, draws.blur_taps, blur_border)
    if draws.solarise is not None:
        x = torch.where(_per_crop(draws.solarise) & (x >= 0.5), 1 - x, x)
    return x


def _per_crop(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _grey(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x
    red, green, blue = x.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _blend(x: Tensor, blends: Tensor, unit_range: bool) -> Tensor:
    for blend in blends.unbind(1):
        own, of_mean, of_grey = (_per_crop(weight) for weight in blend.unbind(1))
        grey = _grey(x)
        x = torch.addcmul(of_grey * grey + of_mean * grey.mean((2, 3), keepdim=True), own, x)
        x = x.clamp_(0, 1) if unit_range else x
    return x


def _turn_hue(x: Tensor, turn: Tensor) -> Tensor:
    """Keeps each pixel's largest and smallest channel, which is to keep its saturation and value."""
    red, green, blue = x.split(1, dim=1)
    top = x.amax(1, keepdim=True)
    chroma = top - x.amin(1, keepdim=True)
    spread = chroma.clamp_min(1e-12)
    sixths = torch.where(
        top == red,
        (green - blue) / spread,
        torch.where(top == green, (blue - red) / spread + 2, (red - green) / spread + 4),
    )
    places = (sixths + 6 * _per_crop(turn) + torch.arange(5, 0, -2, device=x.device)[:, None, None]) % 6
    return top - chroma * torch.minimum(places, 4 - places).clamp_(0, 1)


def _blur(x: Tensor, taps: Tensor, border: str) -> Tensor:
    radius, planes = taps.shape[1] // 2, x.shape[0] * x.shape[1]
    kernels = taps[:, None].expand(-1, x.shape[1], -1).reshape(planes, 1, 1, -1)
    padded = F.pad(x, [radius] * 4, mode=border).flatten(0, 1)[None]
    return F.conv2d(F.conv2d(padded, kernels, groups=planes), kernels.mT, groups=planes).reshape(x.shape)
