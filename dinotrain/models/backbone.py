"""The interface that the ViT, the ConvNeXt and the ResNet share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.config.reading import Reading
from dinotrain.models.randomness import ForwardRandomness


class Features(NamedTuple):
    cls: Tensor  # [crops, dim]
    patches: Tensor  # [crops, patches, dim], in row-major order


class Backbone(nn.Module, ABC):
    """Turns images into features. A new backbone's weights are unset until initial or stored ones are copied in."""

    spec: BackboneSpec
    # If a plug-in has changed the backbone, this maps each original weight's new name to its name before the change.
    plain_names: dict[str, str] | None = None

    # `load_backbone` sets the following, which describe the input that the weights were trained on.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    standardises = False  # whether each image is normalised by its own channels' statistics, not by `mean` and `std`
    unit_range = False  # whether pixel values ran from 0 to 1
    reading = Reading()  # the windows and scales at which scans and slides were read
    crop_rounds_down = False  # how the test view's centre crop is rounded

    @abstractmethod
    def forward(
        self,
        images: Tensor,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        randomness: ForwardRandomness | None = None,
        patch_indices: Tensor | None = None,
    ) -> Features:
        """`.cls` has the rows of `images`, then those of `local_crops`. `.patches` has those of `images` alone.

        `masks` [len(images), patches] marks the patches to hide. `patch_indices` are positions among all patches of
        `images`. If they are given, only those patches are returned, and `.patches` is [len(patch_indices), dim].
        """

    def intermediate(
        self, images: Tensor, layers: Sequence[int], as_maps: bool = False, norm: bool = True
    ) -> list[Features]:
        """Return the features after the blocks `layers`, which count from 0. The last block is -1.

        With `as_maps`, `.patches` is [images, dim, rows, columns]. `norm` applies a ViT's final norm. A ConvNeXt or a
        ResNet returns each block's feature map, with its mean as `.cls`.
        """
        blocks = self.list_blocks()
        for layer in layers:
            if not -len(blocks) <= layer < len(blocks):
                raise ValueError(f"there is no layer {layer}; this model's blocks are 0 to {len(blocks) - 1}")

        outputs: dict[nn.Module, Tensor] = {}

        def keep_output(block: nn.Module, inputs: Any, output: Tensor) -> None:
            outputs[block] = output

        requested = [blocks[layer] for layer in layers]
        with ExitStack() as hooks:
            for block in set(requested):
                hooks.enter_context(block.register_forward_hook(keep_output))
            self(images)

        features = [self._block_features(outputs[block], images, block is blocks[-1], norm) for block in requested]
        if as_maps:
            return features
        return [Features(cls, maps.flatten(2).mT) for cls, maps in features]

    def _block_features(self, output: Tensor, images: Tensor, is_last: bool, norm: bool) -> Features:
        """Turn a block's output into features whose `.patches` is [images, dim, rows, columns]."""
        return Features(output.mean((2, 3)), output)

    @abstractmethod
    def list_blocks(self) -> list[nn.Module]:
        """The blocks, from the input to the output. Each is sharded, checkpointed and compiled separately."""

    @abstractmethod
    def stem(self) -> nn.Module:
        """The first convolution, which is applied to the pixels."""


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers, such as BatchNorm's running statistics."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
