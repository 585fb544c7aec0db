"""A backbone with its heads: the shape of both student and teacher."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec, HeadsSpec
from dinotrain.models.backbone import Backbone, Features
from dinotrain.models.convolutional import ConvNeXt, ResNet
from dinotrain.models.head import Projection, build_head
from dinotrain.models.noise import Noise
from dinotrain.models.vit import ViT


class Outputs(NamedTuple):
    features: Features
    cls: Projection
    patches: Projection | None


def build_backbone(spec: BackboneSpec, attention: str = "sdpa", packed: bool = True) -> Backbone:
    kinds: dict[str, Callable[[BackboneSpec], Backbone]] = {
        "vit": partial(ViT, attention=attention, packed=packed),
        "convnext": ConvNeXt,
        "resnet": ResNet,
    }
    return kinds[spec.kind](spec)


class Network(nn.Module):
    def __init__(
        self, backbone: BackboneSpec, heads: HeadsSpec | None, attention: str = "sdpa", packed: bool = True
    ) -> None:
        """Without `heads` it only has `features`, as the Gram teacher does."""
        super().__init__()
        self.backbone = build_backbone(backbone, attention, packed)
        self.cls_head = build_head(backbone.dim, heads.cls) if heads else None
        self.patch_head = build_head(backbone.dim, heads.patch) if heads and heads.patch_mode == "separate" else None

    def forward(
        self,
        images: Tensor,
        patch_indices: Tensor | None,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        noise: Noise | None = None,
        all_patches: bool = False,
        only_heads_learn: bool = False,
    ) -> Outputs:
        """`patch_indices` are the patches to project, as positions among all patches of `images`.

        The features hold only those, unless `all_patches` is set.
        """
        assert self.cls_head is not None
        chosen = images.new_empty(0, dtype=torch.long) if patch_indices is None else patch_indices
        with torch.set_grad_enabled(torch.is_grad_enabled() and not only_heads_learn):
            features = self.backbone(images, local_crops, masks, noise, None if all_patches else chosen)
        if patch_indices is None:
            return Outputs(features, self.cls_head(features.cls), None)
        picked = features.patches.flatten(0, 1).index_select(0, patch_indices) if all_patches else features.patches
        if self.patch_head is not None:
            return Outputs(features, self.cls_head(features.cls), self.patch_head(picked))
        bottleneck, prototypes, raw = self.cls_head(torch.cat([features.cls, picked]))
        cls_bottleneck, patch_bottleneck = (part.clone() for part in bottleneck.split([len(features.cls), len(picked)]))
        cls = Projection(cls_bottleneck, prototypes, None if raw is None else raw[: len(features.cls)])
        return Outputs(features, cls, Projection(patch_bottleneck, prototypes))

    def features(self, images: Tensor) -> Features:
        return self.backbone(images)
