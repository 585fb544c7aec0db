"""Pictures of what a backbone made of some images: attention, principal components and similarities."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from dinotrain.report.pictures.drawing import heat, sheet, tile

_LEAST_HEIGHT = 112


class Seen(NamedTuple):
    """One image, on the CPU."""

    rgb: Tensor  # [3, H, W]
    patches: Tensor  # [rows, columns, D]
    attention: Tensor | None = None  # [heads, rows, columns]

    def tile(self, rgb: Tensor, smooth: bool = False) -> Image.Image:
        zoom = -(-_LEAST_HEIGHT // self.rgb.shape[1])
        return tile(rgb, (zoom * self.rgb.shape[2], zoom * self.rgb.shape[1]), smooth)


def attention_picture(images: Sequence[Seen], mass: float = 0.6) -> Image.Image:
    """For each image, a row with every head's attention and a row with its mask."""
    rows = []
    for seen in images:
        assert seen.attention is not None
        maps = {f"head {head}": one for head, one in enumerate(seen.attention, 1)}
        maps = {"all heads": (seen.attention / seen.attention.sum((1, 2), keepdim=True)).mean(0)} | maps
        # A few patches can take most of the attention, and would leave all others black.
        heats = [(name, seen.tile(heat(one / one.quantile(0.99)))) for name, one in maps.items()]
        masks = [F.interpolate(top_mass(one, mass)[None, None].float(), seen.rgb.shape[1:])[0] for one in maps.values()]
        photo = seen.tile(seen.rgb)
        rows.append([("image", photo), *heats])
        rows.append(
            [
                ("", Image.new("RGB", photo.size, "white")),
                *(("", seen.tile(seen.rgb * (0.15 + 0.85 * mask))) for mask in masks),
            ]
        )
    return sheet(rows)


def top_mass(attention: Tensor, mass: float) -> Tensor:
    """The fewest patches that together hold `mass` of the attention."""
    ordered, order = attention.flatten().sort(descending=True)
    kept = ordered.cumsum(0) - ordered < mass * ordered.sum()
    return kept[order.argsort()].view(attention.shape)


def pca_picture(images: Sequence[Seen], separates: bool = True) -> Image.Image:
    return sheet([[("", seen.tile(seen.rgb)) for seen in images], [("", one) for one in _pca_tiles(images, separates)]])


def pca_comparison(columns: Mapping[str, Sequence[Seen]], separates: bool = True) -> Image.Image:
    """A column for each model, which has seen the same images and has components of its own."""
    photos = [seen.tile(seen.rgb) for seen in next(iter(columns.values()))]
    tiles = [_pca_tiles(images, separates) for images in columns.values()]
    return sheet([list(zip(("image", *columns), row, strict=True)) for row in zip(photos, *tiles, strict=True)])


def _pca_tiles(images: Sequence[Seen], separates: bool) -> list[Image.Image]:
    """Three components over all images' foregrounds, so that like parts get like colours."""
    masks = [
        foreground(seen.patches) if separates else torch.ones(seen.patches.shape[:2], dtype=torch.bool)
        for seen in images
    ]
    scores = components(torch.cat([seen.patches[mask] for seen, mask in zip(images, masks, strict=True)]), 3)
    colours = (
        (2 * scores / scores.std(0, correction=0).clamp_min(1e-12)).sigmoid().split([int(mask.sum()) for mask in masks])
    )
    painted = [torch.zeros(*mask.shape, 3).index_put((mask,), own) for mask, own in zip(masks, colours, strict=True)]
    return [seen.tile(own.permute(2, 0, 1)) for seen, own in zip(images, painted, strict=True)]


def foreground(patches: Tensor) -> Tensor:
    """The side of the first component that holds less of the border."""
    positive = components(patches.flatten(0, 1), 1).view(patches.shape[:2]) > 0
    border = torch.ones_like(positive)
    border[1:-1, 1:-1] = False
    mask = positive if positive[border].float().mean() < positive.float().mean() else ~positive
    return mask if mask.any() else ~mask


def components(rows: Tensor, count: int) -> Tensor:
    centred = rows - rows.mean(0)
    axes = torch.linalg.svd(centred if len(rows) < rows.shape[1] else centred.T @ centred, full_matrices=False).Vh[
        :count
    ]
    axes = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()  # so that colours do not flip by chance
    return F.pad(centred @ axes.T, (0, count - len(axes)))


def similarity_picture(columns: Mapping[str, Sequence[Seen]], point: Sequence[float] = (0.5, 0.5)) -> Image.Image:
    """A column for each model, which has seen the same images."""
    rows = []
    for row in zip(*columns.values(), strict=True):
        photo = row[0].tile(row[0].rgb)
        x, y = point[0] * photo.width, point[1] * photo.height
        ImageDraw.Draw(photo).ellipse((x - 4, y - 4, x + 4, y + 4), "red", "white")
        maps = (row[0].tile(heat(similarity_map(seen.patches, point))) for seen in row)
        rows.append([("image", photo), *zip(columns, maps, strict=True)])
    return sheet(rows)


def similarity_map(patches: Tensor, point: Sequence[float]) -> Tensor:
    row, column = (min(int(share * cells), cells - 1) for share, cells in zip(point[::-1], patches.shape, strict=False))
    return F.cosine_similarity(patches, patches[row, column], dim=-1)
