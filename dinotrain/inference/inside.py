"""Reads a ViT's inner values through hooks: the CLS tokens of earlier blocks, and attention maps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.errors import UserError
from dinotrain.models.backbone import Backbone
from dinotrain.models.block import Attention
from dinotrain.models.vit import ViT


def cls_tokens(backbone: Backbone, images: Tensor) -> Tensor:
    """Return [images, dim]. Asking for no patches spares most of the last block's work."""
    no_patches = images.new_empty(0, dtype=torch.long)
    cls: Tensor = backbone(images, patch_indices=no_patches).cls
    return cls


def last_tokens(backbone: Backbone, images: Tensor, blocks: int) -> Tensor:
    """Return [images, blocks + 1, dim]: the last blocks' CLS tokens after the final norm, then the mean patch."""
    earlier_cls: list[Tensor] = []

    def keep_cls(block: nn.Module, inputs: Any, output: Tensor) -> None:
        earlier_cls.append(output.unflatten(0, (images.shape[0], -1))[:, 0])

    with ExitStack() as hooks:
        for block in backbone.list_blocks()[-blocks:-1]:
            hooks.enter_context(block.register_forward_hook(keep_cls))
        cls, patches = backbone(images)
    norm: Any = backbone.norm
    return torch.stack([*map(norm, earlier_cls), cls, patches.mean(1)], 1)


@contextmanager
def cls_attention(backbone: Backbone, wanted: bool = True) -> Iterator[list[Tensor]]:
    """Collect how much the CLS token attends to each patch in the last block.

    Each forward pass within the context appends one [images, heads, patches] tensor to the yielded list.
    """
    if not wanted:
        yield []
        return
    if not isinstance(backbone, ViT):
        raise UserError(f"a {backbone.spec.kind} has no attention; try task=pca")
    maps: list[Tensor] = []

    def keep_map(attention: Attention, arguments: tuple[Any, ...]) -> None:
        x, packing, rope = arguments[:3]
        queries, keys, _ = attention.queries_keys_values(x, packing, rope)
        cls_queries = packing.split(queries)[0][:, 0].float()
        keys = packing.split(keys)[0].float()
        scores = torch.einsum("nhw,nthw->nht", cls_queries, keys) / keys.shape[-1] ** 0.5
        maps.append(scores.softmax(-1)[..., backbone.spec.prefix_tokens :])

    last_attention = backbone.get_submodule(f"blocks.{backbone.spec.depth - 1}.attn")
    with last_attention.register_forward_pre_hook(keep_map):
        yield maps
