"""What every backbone offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.config.reading import Reading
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
    unit_range = False  # whether it was trained on values from 0 to 1
    reading = Reading()  # the windows and scales at which it saw scans and slides
    crop_rounds_down = False  # of its test view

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

    def intermediate(
        self, images: Tensor, layers: Sequence[int], as_maps: bool = False, norm: bool = True
    ) -> list[Features]:
        """The features after these blocks, from 0; -1 is the last. With `as_maps`, `.patches` is [N, D, rows, columns].

        `norm` applies a ViT's final norm. A ConvNeXt or ResNet gives each block's own map, and its mean as `.cls`.
        """
        blocks, seen = list(self.units()), dict[nn.Module, Tensor]()
        if odd := [layer for layer in layers if not -len(blocks) <= layer < len(blocks)]:
            raise ValueError(f"there is no layer {odd[0]}; this model's blocks are 0 to {len(blocks) - 1}")
        with ExitStack() as hooks:
            for block in {blocks[layer] for layer in layers}:
                hooks.enter_context(block.register_forward_hook(lambda own, _, output: seen.update({own: output})))
            self(images)
        found = [self._as_maps(seen[blocks[layer]], images, blocks[layer] is blocks[-1], norm) for layer in layers]
        return found if as_maps else [Features(cls, maps.flatten(2).mT) for cls, maps in found]

    def _as_maps(self, output: Tensor, images: Tensor, is_last: bool, norm: bool) -> Features:
        """From a block's output."""
        return Features(output.mean((2, 3)), output)

    @abstractmethod
    def units(self) -> Iterable[nn.Module]:
        """The blocks, from the bottom up. Each is sharded, checkpointed and compiled on its own."""

    @abstractmethod
    def stem(self) -> nn.Module:
        """The convolution that meets the pixels."""


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, and any running statistics."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
