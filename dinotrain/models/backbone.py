"""What every backbone offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.models.noise import Noise


class Features(NamedTuple):
    cls: Tensor  # [crops, D]
    patches: Tensor  # [crops, P, D], in row-major order


class Backbone(nn.Module, ABC):
    """Its weights are unset until initial or stored ones are copied in."""

    spec: BackboneSpec
    plain_names: dict[str, str] | None = None  # where a plug-in has changed it: what its own weights were called before
    # Set by `load_backbone`:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    standardises = False  # each channel of an image gets its own mean and deviation, in place of those above

    @abstractmethod
    def forward(
        self,
        images: Tensor,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        noise: Noise | None = None,
        patch_indices: Tensor | None = None,
        *,
        picks: Tensor | None = None,  # the released name of `patch_indices`
    ) -> Features:
        """`.cls` has the rows of `images`, then those of `local_crops`; `.patches` has those of `images` alone.

        `masks` [len(images), P] marks the patches to hide. With `patch_indices`, which are positions among all patches
        of `images`, only those patches are finished, and `.patches` is [len(patch_indices), D].
        """

    @abstractmethod
    def units(self) -> Iterable[nn.Module]:
        """The blocks, from the bottom up. Each is sharded, checkpointed and compiled on its own."""

    @abstractmethod
    def stem(self) -> nn.Module:
        """The convolution that meets the pixels."""


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, and any running statistics."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
