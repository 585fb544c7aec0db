"""Turns tensors into image tiles, arranges tiles in a grid, and saves the picture."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from dinotrain.data.folders.dinotrain_outputs import PICTURE_MARK, PICTURE_NAMES, is_our_picture
from dinotrain.errors import UserError
from dinotrain.utils.files import naming

GAP = 4  # pixels between tiles
HEADER = 16  # pixels for the captions
_HEAT_COLOURS = torch.tensor([[0, 0, 10], [70, 15, 110], [185, 50, 90], [250, 140, 20], [252, 250, 170]]) / 255

Row = Sequence[tuple[str, Image.Image]]  # tiles with their captions


def picture_path(out: str, data: str | None, key: str = "data.path") -> Path:
    """Checks that a picture at `out` would neither overwrite a user's file nor join the images in `data`.

    `key` is the setting that names those images.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"out={out} must end in .png or .jpg")
    if data and path.resolve().is_relative_to(Path(data).expanduser().resolve()):
        if path.exists() and not is_our_picture(path):
            raise UserError(f"out={out} would overwrite an image of {key}; choose another")
        if path.name not in PICTURE_NAMES:
            raise UserError(f"out={out} would become one of the images of {key}; choose a place outside it")
    if path.exists() and path.stat().st_size and not is_our_picture(path):
        raise UserError(f"out={out} exists, and is not marked as a picture of dinotrain's; delete it or choose another")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_picture(picture: Image.Image, path: Path) -> None:
    """Saves a PNG or JPEG with the comment by which `picture_path` recognises it later."""
    png_info = PngInfo()
    png_info.add_text("comment", PICTURE_MARK)
    with naming(path):
        picture.save(path, pnginfo=png_info, comment=PICTURE_MARK)


def visible(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Turns normalised images [..., C, H, W] into RGB from 0 to 1.

    Photographs get their original colours back. Other data is shown over ±2.5 standard deviations.
    """
    has_unit_range = min(mean) >= 0 and max(mean) <= 1 and min(std) > 0.05 and max(std) <= 1
    if len(mean) in (1, 3) and has_unit_range:
        pixels = images * images.new_tensor(std)[:, None, None] + images.new_tensor(mean)[:, None, None]
    else:
        pixels = images / 5 + 0.5
    channels = [min(channel, len(mean) - 1) for channel in range(3)]  # The last channel repeats if there are too few.
    return pixels[..., channels, :, :].clamp(0, 1)


def tile(rgb: Tensor, size: tuple[int, int], smooth: bool = False) -> Image.Image:
    """Turns RGB [3, H, W] from 0 to 1 into an image whose `size` is (width, height)."""
    image = Image.fromarray((255 * rgb).round().byte().permute(1, 2, 0).cpu().numpy())
    return image.resize(size, Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST)


def heat_map(values: Tensor) -> Tensor:
    """Turns values [H, W] from 0 to 1 into RGB [3, H, W]."""
    positions = values.cpu().nan_to_num().clamp(0, 1) * (len(_HEAT_COLOURS) - 1)
    below = positions.long().clamp_max(len(_HEAT_COLOURS) - 2)
    fractions = (positions - below)[..., None]
    return _HEAT_COLOURS[below].lerp(_HEAT_COLOURS[below + 1], fractions).permute(2, 0, 1)


def sheet(rows: Sequence[Row]) -> Image.Image:
    """Arranges tiles in a grid. The captions of the first of the longest rows head the columns."""
    longest = max(rows, key=len)
    widths = [0] * len(longest)
    heights = [0] * len(rows)
    for number, row in enumerate(rows):
        for column, (_, image) in enumerate(row):
            widths[column] = max(widths[column], image.width)
            heights[number] = max(heights[number], image.height)

    size = (sum(widths) + GAP * (len(widths) + 1), HEADER + sum(heights) + GAP * len(rows))
    page = Image.new("RGB", size, "white")
    top = HEADER
    for row, height in zip(rows, heights, strict=True):
        left = GAP
        for (caption, image), width in zip(row, widths, strict=False):
            page.paste(image, (left, top))
            if row is longest:
                ImageDraw.Draw(page).text((left, 2), caption, "black")
            left += width + GAP
        top += height + GAP
    return page
