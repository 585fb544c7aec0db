"""Applies flips, colour distortions and normalisation to a whole batch of crops, on the batch's device.

The code is shaped so that the compiler can fuse it into four passes over the crops: the mean that contrast needs, the
colour jitter, and the two directions of the blur.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.data.augment.colour_draws import ColourDraws, Jitter
from dinotrain.data.augment.crops import as_float
from dinotrain.data.augment.field_specific import flip_and_rotate, jitter_stains, standardise_crops, vary_channels

# Red, green and blue as three tensors [crops, 1, H, W], so that one compiled kernel can hold a pixel's three values in
# registers. Other images have channels that never mix, and stay one tensor [crops, C, H, W].
Planes = Sequence[Tensor]

_MOST_FUSED_TAPS = 33  # a longer blur would be slow to compile as a sum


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
    return (x - _per_channel(mean, x)).div_(_per_channel(std, x)).to(dtype)


def recolour(x: Tensor, draws: ColourDraws, blur_border: str = "reflect", unit_range: bool = True) -> Tensor:
    """Apply colour jitter, greyscale, blur and solarisation to `x` [crops, C, H, W]."""
    planes: Planes = x.split(1, dim=1) if x.shape[1] == 3 else [x]
    mean_grey = None
    if torch.compiler.is_compiling() and draws.jitter_before_contrast is not None:
        # Fused, computing the jitter twice costs less than storing the crops for the mean of every blend.
        before_contrast = _jitter(planes, draws.jitter_before_contrast, x.new_zeros(()), unit_range)
        mean_grey = _crop_means(_grey(before_contrast))
    planes = _jitter(planes, draws.jitter, mean_grey, unit_range)
    if draws.grey is not None:
        planes = _blend(planes, _greyscale_blends(draws.grey), mean_grey, unit_range=False)
    x = torch.cat(list(planes), dim=1)
    if draws.blur_taps is not None:
        x = _blur(x, draws.blur_taps, blur_border)
    if draws.solarise is not None:
        x = torch.where(_per_crop(draws.solarise) & (x >= 0.5), 1 - x, x)
    return x


def _per_crop(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _per_channel(values: Sequence[float], x: Tensor) -> Tensor:
    """Return `values` as [C, 1, 1]. They are filled in on the device, because a copy would wait for it."""
    scalars = [torch.full((), value, dtype=x.dtype, device=x.device) for value in values]
    return torch.stack(scalars).view(x.shape[1], 1, 1)


def _grey(planes: Planes) -> Tensor:
    if len(planes) == 1:
        return planes[0]
    red, green, blue = planes
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _crop_means(x: Tensor) -> Tensor:
    """Average with a matrix product. The compiler would fuse `mean` with the jitter, and run out of registers."""
    width = x.shape[3]
    row_means = x @ torch.full((width, 1), 1 / width, dtype=x.dtype, device=x.device)
    return row_means.mean(2, keepdim=True)


def _jitter(planes: Planes, jitter: Jitter, mean_grey: Tensor | None, unit_range: bool) -> Planes:
    """`mean_grey` is each crop's mean just before its change of contrast. Without it, every blend takes the mean."""
    if jitter.blends_before is not None:
        planes = _blend(planes, jitter.blends_before, mean_grey, unit_range)
    if jitter.hue is not None:
        planes = _shift_hue(planes, jitter.hue)
    if jitter.blends_after is not None:
        planes = _blend(planes, jitter.blends_after, mean_grey, unit_range)
    return planes


def _blend(planes: Planes, blends: Tensor, mean_grey: Tensor | None, unit_range: bool) -> Planes:
    """Apply each crop's changes of brightness, contrast and saturation in turn. See `Jitter`."""
    for blend in blends.unbind(1):
        pixel_weight, mean_weight, grey_weight = (_per_crop(weight) for weight in blend.unbind(1))
        grey = _grey(planes)
        mean = grey.mean((2, 3), keepdim=True) if mean_grey is None else mean_grey
        offset = (grey_weight * grey).add_(mean_weight * mean)
        planes = [torch.addcmul(offset, pixel_weight, plane) for plane in planes]
        if unit_range:
            planes = [plane.clamp_(0, 1) for plane in planes]
    return planes


def _greyscale_blends(is_grey: Tensor) -> Tensor:
    """Express greyscale as one more blend, which the compiler fuses with the jitter. It would not fuse a `where`."""
    grey_weight = is_grey[:, None].float()
    return torch.stack([1 - grey_weight, torch.zeros_like(grey_weight), grey_weight], dim=2)


def _shift_hue(planes: Planes, shift: Tensor) -> Planes:
    """Rotate the hue by `shift` full turns. Each pixel keeps its HSV saturation and value."""
    red, green, blue = planes
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    divisor = chroma.clamp_min(1e-12)
    # The hue is counted in sixths of a turn. Its formula depends on which channel is the largest.
    hue = torch.where(value == green, (blue - red) / divisor + 2, (red - green) / divisor + 4)
    hue = torch.where(value == red, (green - blue) / divisor, hue)
    hue = hue + 6 * _per_crop(shift)
    # This is the usual conversion back to RGB, with the offsets 5, 3 and 1 for red, green and blue.
    sectors = [(hue + offset).remainder_(6) for offset in (5, 3, 1)]
    shares = [torch.minimum(sector, 4 - sector).clamp_(0, 1) for sector in sectors]
    return [torch.addcmul(value, chroma, share, value=-1) for share in shares]


def _blur(x: Tensor, taps: Tensor, border: str) -> Tensor:
    """Blur each crop with its own separable kernel."""
    if torch.compiler.is_compiling() and taps.shape[1] <= _MOST_FUSED_TAPS:
        return _blur_by_shifts(x, taps, border)
    return _blur_by_convolutions(x, taps, border)


def _blur_by_shifts(x: Tensor, taps: Tensor, border: str) -> Tensor:
    """Sum shifted copies, which the compiler fuses with the padding and with the operations that follow."""
    radius = taps.shape[1] // 2
    padded = F.pad(_stored(x), [radius] * 4, mode=border)
    blurred_across = _sum_of_shifts(padded, taps, dim=3)
    return _sum_of_shifts(_stored(blurred_across), taps, dim=2)


def _sum_of_shifts(padded: Tensor, taps: Tensor, dim: int) -> Tensor:
    size = padded.shape[dim] - taps.shape[1] + 1
    terms = [_per_crop(tap) * padded.narrow(dim, start, size) for start, tap in enumerate(taps.unbind(1))]
    return sum(terms[1:], start=terms[0])


def _stored(x: Tensor) -> Tensor:
    """Make the compiler write `x` to memory. It would otherwise compute parts of `x` again for each tap."""
    return x.as_strided(x.shape, x.stride())


def _blur_by_convolutions(x: Tensor, taps: Tensor, border: str) -> Tensor:
    """Run two grouped convolutions over all channels of all crops."""
    crops, channels = x.shape[:2]
    planes = crops * channels
    radius = taps.shape[1] // 2
    kernels = taps[:, None].expand(-1, channels, -1).reshape(planes, 1, 1, -1)
    padded = F.pad(x, [radius] * 4, mode=border).flatten(0, 1)[None]
    blurred_across = F.conv2d(padded, kernels, groups=planes)
    return F.conv2d(blurred_across, kernels.mT, groups=planes).reshape(x.shape)
