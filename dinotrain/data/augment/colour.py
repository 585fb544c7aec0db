"""Applies flips, colour distortions and normalisation to a whole batch of crops, on the batch's device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.data.augment.colour_draws import ColourDraws
from dinotrain.data.augment.crops import as_float
from dinotrain.data.augment.field_specific import flip_and_rotate, jitter_stains, standardise_crops, vary_channels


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
    """Turn uint8 or float32 crops [crops, C, H, W] into the network's input.

    With `unit_range`, values are kept within 0 to 1. With `standardise`, each crop is normalised by its own
    statistics in place of `mean` and `std`.
    """
    if flips is not None:
        pixels = torch.where(_per_crop(flips), pixels.flip(-1), pixels)
    x = as_float(flip_and_rotate(pixels, draws.field).contiguous())
    if unit_range and pixels.is_floating_point():
        x = x.clamp(0, 1)  # the cubic resize overshoots
    x = jitter_stains(x, draws.field)
    x = recolour(x, draws, blur_border, unit_range)
    x = vary_channels(x, draws.field, unit_range, is_noise_relative=standardise)
    if standardise:
        return standardise_crops(x).to(dtype)
    # Each channel is normalised by itself, so that `mean` and `std` need not be copied to the device.
    channels = [(channel - shift) / scale for channel, shift, scale in zip(x.unbind(1), mean, std, strict=True)]
    return torch.stack(channels, dim=1).to(dtype)


def recolour(x: Tensor, draws: ColourDraws, blur_border: str = "reflect", unit_range: bool = True) -> Tensor:
    """Apply colour jitter, greyscale, blur and solarisation to `x` [crops, C, H, W]."""
    if draws.blends_before is not None:
        x = _blend(x, draws.blends_before, unit_range)
    if draws.hue is not None:
        x = _shift_hue(x, draws.hue)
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
    """Apply each crop's changes of brightness, contrast and saturation in turn. See `ColourDraws`."""
    for blend in blends.unbind(1):
        pixel_weight, mean_weight, grey_weight = (_per_crop(weight) for weight in blend.unbind(1))
        grey = _grey(x)
        x = torch.addcmul(grey_weight * grey + mean_weight * grey.mean((2, 3), keepdim=True), pixel_weight, x)
        if unit_range:
            x = x.clamp_(0, 1)
    return x


def _shift_hue(x: Tensor, shift: Tensor) -> Tensor:
    """Rotate the hue by `shift` full turns. Each pixel keeps its HSV saturation and value."""
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    divisor = chroma.clamp_min(1e-12)
    # The hue is counted in sixths of a turn. Its formula depends on which channel is the largest.
    hue = torch.where(value == green, (blue - red) / divisor + 2, (red - green) / divisor + 4)
    hue = torch.where(value == red, (green - blue) / divisor, hue)
    # This is the usual conversion back to RGB, with the offsets 5, 3 and 1 for red, green and blue.
    offsets = torch.arange(5, 0, -2, device=x.device)[:, None, None]
    sectors = (hue + 6 * _per_crop(shift) + offsets) % 6
    return value - chroma * torch.minimum(sectors, 4 - sectors).clamp_(0, 1)


def _blur(x: Tensor, taps: Tensor, border: str) -> Tensor:
    """Blur each crop with its own separable kernel, as two grouped convolutions over all channels of all crops."""
    crops, channels = x.shape[:2]
    planes = crops * channels
    radius = taps.shape[1] // 2
    kernels = taps[:, None].expand(-1, channels, -1).reshape(planes, 1, 1, -1)
    padded = F.pad(x, [radius] * 4, mode=border).flatten(0, 1)[None]
    blurred_across = F.conv2d(padded, kernels, groups=planes)
    return F.conv2d(blurred_across, kernels.mT, groups=planes).reshape(x.shape)
