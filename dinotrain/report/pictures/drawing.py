"""From tensors to tiles, and from tiles to a sheet."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from dinotrain.data.folders.dinotrain_outputs import PICTURE_MARK, PICTURE_NAMES, is_our_picture
from dinotrain.errors import UserError
from dinotrain.utils.files import naming

GAP, HEADER = 4, 16
_HEAT = torch.tensor([[0, 0, 10], [70, 15, 110], [185, 50, 90], [250, 140, 20], [252, 250, 170]]) / 255

Row = Sequence[tuple[str, Image.Image]]  # the captions of the first longest row head the columns


def picture_path(out: str, data: str | None) -> Path:
    if (path := Path(out).expanduser()).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"out={out} must end in .png or .jpg")
    if data and path.resolve().is_relative_to(Path(data).expanduser().resolve()):
        if path.exists() and not is_our_picture(path):
            raise UserError(f"out={out} would overwrite an image of data.path; choose another")
        if path.name not in PICTURE_NAMES:
            raise UserError(f"out={out} would become one of the images of data.path; choose a place outside it")
    if path.exists() and path.stat().st_size and not is_our_picture(path):
        raise UserError(f"out={out} exists, and is not marked as a picture of dinotrain's; delete it or choose another")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_picture(picture: Image.Image, path: Path) -> None:
    """With the mark by which `picture_path` knows it: a text in a PNG, a comment in a JPEG."""
    (text := PngInfo()).add_text("comment", PICTURE_MARK)
    with naming(path):
        picture.save(path, pnginfo=text, comment=PICTURE_MARK)


def visible(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Normalised [..., C, H, W] to RGB from 0 to 1: a picture as it is, other data over ±2.5 deviations."""
    shift, scale = (images.new_tensor(values)[:, None, None] for values in (mean, std))
    is_picture = len(mean) in (1, 3) and min(std) > 0.05 and 0 <= min(mean) <= max(mean) <= 1 and max(std) <= 1
    pixels = images * scale + shift if is_picture else images / 5 + 0.5
    return pixels[..., [min(channel, len(mean) - 1) for channel in range(3)], :, :].clamp(0, 1)


def tile(rgb: Tensor, size: tuple[int, int], smooth: bool = False) -> Image.Image:
    """`size` is (width, height)."""
    image = Image.fromarray((255 * rgb).round().byte().permute(1, 2, 0).cpu().numpy())
    return image.resize(size, Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST)


def heat(values: Tensor) -> Tensor:
    """[H, W] from 0 to 1, to RGB."""
    places = values.cpu().nan_to_num().clamp(0, 1) * (len(_HEAT) - 1)
    below = places.long().clamp_max(len(_HEAT) - 2)
    return _HEAT[below].lerp(_HEAT[below + 1], (places - below)[..., None]).permute(2, 0, 1)


def sheet(rows: Sequence[Row]) -> Image.Image:
    longest = max(rows, key=len)
    widths = [max(row[column][1].width for row in rows if column < len(row)) for column in range(len(longest))]
    heights = [max(image.height for _, image in row) for row in rows]
    page = Image.new("RGB", (sum(widths) + GAP * (len(widths) + 1), HEADER + sum(heights) + GAP * len(rows)), "white")
    for number, row in enumerate(rows):
        for column, (caption, image) in enumerate(row):
            left = GAP + sum(widths[:column]) + GAP * column
            page.paste(image, (left, HEADER + sum(heights[:number]) + GAP * number))
            if row is longest:
                ImageDraw.Draw(page).text((left, 2), caption, "black")
    return page
