"""Runs a dense head on whole images, each of which keeps its aspect."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.errors import UnreadableImage
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import DenseHead, patch_maps


def resize_shorter_side(image: Tensor, shorter_side: float, multiple: int = 1) -> Tensor:
    """Keeps the aspect, except that each side is rounded to a `multiple`."""
    exact_sides = [side * shorter_side / min(image.shape[1:]) for side in image.shape[1:]]
    sides = [max(round(side / multiple), 1) * multiple for side in exact_sides]
    return F.interpolate(image[None], sides, mode="bilinear", antialias=True)[0]


def whole_view(run: Inference, image: Tensor) -> Tensor:
    """Resizes an image [C, H, W] to the model's size along its shorter side, in whole patches."""
    height, width = image.shape[1:]
    size = run.viewing.size
    if size**2 * max(height, width) / min(height, width) > run.viewing.max_pixels:
        raise UnreadableImage(f"with a shorter side of {size}, its {width} × {height} pixels exceed data.max_pixels")
    return resize_shorter_side(image, size, run.backbone.spec.patch_size)


@torch.no_grad()
def patch_outputs(run: Inference, head: DenseHead, images: Sequence[Tensor]) -> list[Tensor]:
    """Returns for each `whole_view` what `head.merge` takes. Views of one shape share the forward passes."""
    views_by_shape: dict[torch.Size, list[tuple[int, Tensor]]] = defaultdict(list)
    for number, image in enumerate(images):
        normalised = run.viewing.on_device(image[None], run.device)[0]
        for view in head.views(normalised):
            views_by_shape[view.shape].append((number, view))

    def extract(views: Tensor) -> Tensor:
        outputs: Tensor = head(patch_maps(run.backbone, views))
        return outputs

    outputs_by_image: list[list[Tensor]] = [[] for _ in images]
    for numbered_views in views_by_shape.values():
        for start in range(0, len(numbered_views), run.settings.batch):
            numbers, views = zip(*numbered_views[start : start + run.settings.batch], strict=True)
            outputs = run.encoder.apply(extract, torch.stack(views))
            for number, output in zip(numbers, outputs, strict=True):
                outputs_by_image[number].append(output)
    return [torch.stack(outputs) for outputs in outputs_by_image]
