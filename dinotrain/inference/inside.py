"""What a ViT computes on the way, and does not return."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from dinotrain.errors import UserError
from dinotrain.models.backbone import Backbone
from dinotrain.models.block import Attention
from dinotrain.models.vit import ViT


def last_tokens(backbone: Backbone, images: Tensor, blocks: int) -> Tensor:
    """[images, blocks + 1, D]: the last blocks' CLS tokens after the final norm, and then the mean patch feature."""
    earlier: list[Tensor] = []
    with ExitStack() as hooks:
        for block in list(backbone.units())[-blocks:-1]:
            keep = block.register_forward_hook(lambda _, __, x: earlier.append(x.unflatten(0, (len(images), -1))[:, 0]))
            hooks.enter_context(keep)
        cls, patches = backbone(images)
    norm: Any = backbone.norm
    return torch.stack([*map(norm, earlier), cls, patches.mean(1)], 1)


@contextmanager
def cls_attention(backbone: Backbone, wanted: bool = True) -> Iterator[list[Tensor]]:
    """Each pass within adds [images, heads, P] to the list: how much the last block's CLS token attends to a patch."""
    if not wanted:
        yield []
        return
    if not isinstance(backbone, ViT):
        raise UserError(f"a {backbone.spec.kind} has no attention; try task=pca")
    maps: list[Tensor] = []

    def note(attention: Attention, arguments: tuple[Any, ...]) -> None:
        x, layout, rope = arguments[:3]
        q, k = (layout.split(part)[0].float() for part in attention.project(x, layout, rope)[:2])
        scores = torch.einsum("nhw,nthw->nht", q[:, 0], k) / q.shape[-1] ** 0.5
        maps.append(scores.softmax(-1)[..., backbone.spec.prefix_tokens :])

    with backbone.get_submodule(f"blocks.{backbone.spec.depth - 1}.attn").register_forward_pre_hook(note):
        yield maps
