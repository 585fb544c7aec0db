"""A backbone with its projection heads. The student and the teacher are each a `Network`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec, HeadsSpec
from dinotrain.models.backbone import Backbone, Features
from dinotrain.models.convolutional import ConvNeXt, ResNet
from dinotrain.models.head import Projection, build_head
from dinotrain.models.randomness import ForwardRandomness
from dinotrain.models.vit import ViT

_BACKBONES: dict[str, Callable[[BackboneSpec], Backbone]] = {"vit": ViT, "convnext": ConvNeXt, "resnet": ResNet}


class Outputs(NamedTuple):
    features: Features
    cls: Projection
    patches: Projection | None


def build_backbone(spec: BackboneSpec) -> Backbone:
    return _BACKBONES[spec.kind](spec)


class Network(nn.Module):
    def __init__(self, backbone: BackboneSpec, heads: HeadsSpec | None) -> None:
        """A network without `heads`, such as the Gram teacher, offers only `features`."""
        super().__init__()
        self.backbone = build_backbone(backbone)
        self.cls_head = build_head(backbone.dim, heads.cls) if heads else None
        self.patch_head = build_head(backbone.dim, heads.patch) if heads and heads.patch_mode == "separate" else None

    def forward(
        self,
        images: Tensor,
        patch_indices: Tensor | None,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        randomness: ForwardRandomness | None = None,
        all_patches: bool = False,
        only_heads_learn: bool = False,
    ) -> Outputs:
        """Project every crop's CLS token, and the patches at `patch_indices` among all patches of `images`.

        The returned features hold only those patches, unless `all_patches` is set.
        """
        assert self.cls_head is not None
        if all_patches:
            returned_patches = None
        elif patch_indices is None:
            returned_patches = images.new_empty(0, dtype=torch.long)
        else:
            returned_patches = patch_indices
        with torch.set_grad_enabled(torch.is_grad_enabled() and not only_heads_learn):
            features = self.backbone(images, local_crops, masks, randomness, returned_patches)

        if patch_indices is None:
            return Outputs(features, self.cls_head(features.cls), None)
        patches = features.patches
        if all_patches:
            patches = patches.flatten(0, 1).index_select(0, patch_indices)
        if self.patch_head is not None:
            return Outputs(features, self.cls_head(features.cls), self.patch_head(patches))

        # The CLS tokens and the patches share one head, which runs once on both.
        cls_count = len(features.cls)
        bottleneck, prototypes, raw = self.cls_head(torch.cat([features.cls, patches]))
        cls_bottleneck, patch_bottleneck = bottleneck.split([cls_count, len(patches)])
        cls = Projection(cls_bottleneck.clone(), prototypes, None if raw is None else raw[:cls_count])
        return Outputs(features, cls, Projection(patch_bottleneck.clone(), prototypes))

    def features(self, images: Tensor) -> Features:
        return self.backbone(images)
