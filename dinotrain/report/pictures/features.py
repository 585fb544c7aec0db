"""Pictures of a backbone's features: attention maps, principal components and patch similarities."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from dinotrain.report.pictures.drawing import Row, heat_map, sheet, tile

_MIN_TILE_HEIGHT = 112  # Smaller images are enlarged by a whole factor.
_MASKED_BRIGHTNESS = 0.15
_POINT_RADIUS = 4


class ImageFeatures(NamedTuple):
    """One image with its features, on the CPU."""

    rgb: Tensor  # [3, H, W]
    patches: Tensor  # [rows, columns, D]
    attention: Tensor | None = None  # [heads, rows, columns]

    @classmethod
    def from_tokens(
        cls, rgb: Tensor, patches: Tensor, attention: Tensor | None, grid: Sequence[int]
    ) -> "ImageFeatures":
        """Arranges `patches` [P, D] and `attention` [heads, P] in the `grid` of rows and columns."""
        if attention is not None:
            attention = attention.unflatten(1, grid).cpu()
        return cls(rgb, patches.float().unflatten(0, grid).cpu(), attention)

    def tile(self, rgb: Tensor) -> Image.Image:
        """Returns `rgb` as a tile of the same size as this image's."""
        height, width = self.rgb.shape[1:]
        zoom = math.ceil(_MIN_TILE_HEIGHT / height)
        return tile(rgb, (zoom * width, zoom * height))

    def photo(self) -> Image.Image:
        return self.tile(self.rgb)


def training_pictures(images: Sequence[ImageFeatures]) -> dict[str, Image.Image]:
    """Returns the pictures that a training run saves at each evaluation, by name."""
    pictures = {"pca": pca_picture(images), "similarity": similarity_picture({"similarity": images})}
    if images[0].attention is not None:
        pictures["attention"] = attention_picture(images[:2])
    return pictures


def attention_picture(images: Sequence[ImageFeatures], mass: float = 0.6) -> Image.Image:
    """Draws two rows for each image: each head's attention, and the patches that hold `mass` of it."""
    rows: list[Row] = []
    for image in images:
        assert image.attention is not None
        normalised = image.attention / image.attention.sum((1, 2), keepdim=True)
        maps = {"all heads": normalised.mean(0)}
        for head, attention in enumerate(image.attention, 1):
            maps[f"head {head}"] = attention

        photo = image.photo()
        heat_row = [("image", photo)]
        mask_row = [("", Image.new("RGB", photo.size, "white"))]
        for caption, attention in maps.items():
            # A few patches can take most of the attention, so scaling by the maximum would leave the others black.
            heat_row.append((caption, image.tile(heat_map(attention / attention.quantile(0.99)))))
            mask = F.interpolate(top_mass(attention, mass)[None, None].float(), image.rgb.shape[1:])[0]
            brightness = _MASKED_BRIGHTNESS + (1 - _MASKED_BRIGHTNESS) * mask
            mask_row.append(("", image.tile(image.rgb * brightness)))
        rows += [heat_row, mask_row]
    return sheet(rows)


def top_mass(attention: Tensor, mass: float) -> Tensor:
    """Marks the fewest patches that together hold the share `mass` of the attention."""
    descending, order = attention.flatten().sort(descending=True)
    mass_before = descending.cumsum(0) - descending
    is_kept = mass_before < mass * descending.sum()
    return is_kept[order.argsort()].view(attention.shape)


def pca_picture(images: Sequence[ImageFeatures], foreground_only: bool = True) -> Image.Image:
    """Draws the images above their first three principal components."""
    photos = [("", image.photo()) for image in images]
    components = [("", pca_tile) for pca_tile in _pca_tiles(images, foreground_only)]
    return sheet([photos, components])


def pca_comparison(models: Mapping[str, Sequence[ImageFeatures]], foreground_only: bool = True) -> Image.Image:
    """Draws a column for each model. All models have seen the same images, and each has separate components."""
    first_model = next(iter(models.values()))
    rows = [[("image", image.photo())] for image in first_model]
    for caption, images in models.items():
        for row, pca_tile in zip(rows, _pca_tiles(images, foreground_only), strict=True):
            row.append((caption, pca_tile))
    return sheet(rows)


def _pca_tiles(images: Sequence[ImageFeatures], foreground_only: bool) -> list[Image.Image]:
    """Fits three components to all images together, so that similar parts get similar colours."""
    if foreground_only:
        masks = [foreground(image.patches) for image in images]
    else:
        masks = [torch.ones(image.patches.shape[:2], dtype=torch.bool) for image in images]
    patches = [image.patches[mask] for image, mask in zip(images, masks, strict=True)]
    components = _principal_components(torch.cat(patches), 3)
    deviations = components.std(0, correction=0).clamp_min(1e-12)
    colours_by_image = (2 * components / deviations).sigmoid().split([len(rows) for rows in patches])

    tiles = []
    for image, mask, colours in zip(images, masks, colours_by_image, strict=True):
        painted = torch.zeros(*mask.shape, 3)
        painted[mask] = colours
        tiles.append(image.tile(painted.permute(2, 0, 1)))
    return tiles


def foreground(patches: Tensor) -> Tensor:
    """Splits the patches by the sign of their first component, and marks the side that is rarer on the border."""
    is_positive = _principal_components(patches.flatten(0, 1), 1).view(patches.shape[:2]) > 0
    on_border = torch.ones_like(is_positive)
    on_border[1:-1, 1:-1] = False
    positive_is_inside = is_positive[on_border].float().mean() < is_positive.float().mean()
    mask = is_positive if positive_is_inside else ~is_positive
    return mask if mask.any() else ~mask


def _principal_components(rows: Tensor, count: int) -> Tensor:
    """Projects `rows` [N, D] onto their first `count` principal axes. Components that do not exist are zero."""
    centred = rows - rows.mean(0)
    # Both matrices have the same right singular vectors, so the smaller one is used.
    matrix = centred if len(rows) < rows.shape[1] else centred.T @ centred
    axes = torch.linalg.svd(matrix, full_matrices=False).Vh[:count]
    # An axis has no natural sign. Its largest entry is made positive, so that colours do not flip by chance.
    largest_entries = axes.gather(1, axes.abs().argmax(1, keepdim=True))
    axes = axes * largest_entries.sign()
    return F.pad(centred @ axes.T, (0, count - len(axes)))


def similarity_picture(
    models: Mapping[str, Sequence[ImageFeatures]], point: Sequence[float] = (0.5, 0.5)
) -> Image.Image:
    """Draws each patch's similarity to the patch at `point`, with a column for each model and a row for each image."""
    rows = []
    for by_model in zip(*models.values(), strict=True):
        first = by_model[0]
        photo = first.photo()
        x = point[0] * photo.width
        y = point[1] * photo.height
        dot = (x - _POINT_RADIUS, y - _POINT_RADIUS, x + _POINT_RADIUS, y + _POINT_RADIUS)
        ImageDraw.Draw(photo).ellipse(dot, fill="red", outline="white")
        row = [("image", photo)]
        for caption, image in zip(models, by_model, strict=True):
            row.append((caption, first.tile(heat_map(similarity_map(image.patches, point)))))
        rows.append(row)
    return sheet(rows)


def similarity_map(patches: Tensor, point: Sequence[float]) -> Tensor:
    """Returns each patch's cosine with the patch at `point`, which gives the shares across and down."""
    rows, columns = patches.shape[:2]
    row = min(int(point[1] * rows), rows - 1)
    column = min(int(point[0] * columns), columns - 1)
    return F.cosine_similarity(patches, patches[row, column], dim=-1)
