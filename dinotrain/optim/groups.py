"""Sorts the parameters into groups that share a learning rate and a weight decay."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.models.backbone import Backbone
from dinotrain.models.convolutional import ConvNeXt
from dinotrain.models.head import Head
from dinotrain.models.network import Network
from dinotrain.optim.schedules import StepValues


class ParamGroup(NamedTuple):
    module: str  # the backbone or one of the heads
    lr_scale: float
    decays: bool
    is_last_layer: bool  # a head's prototypes and their gains
    learns_early: bool = False  # it learns while the rest of the backbone is frozen

    def learning_rate(self, schedule: StepValues) -> float:
        if self.learns_early and schedule.backbone_frozen:
            return schedule.lr
        if self.is_last_layer and schedule.prototypes_frozen:
            return 0.0
        return schedule.lr * self.lr_scale

    def weight_decay(self, schedule: StepValues) -> float:
        return schedule.weight_decay if self.decays else 0.0


def param_groups(network: Network, config: OptimConfig, early_stem: bool = False) -> dict[ParamGroup, list[str]]:
    """The names of the parameters in each group. With `early_stem`, the patch embedding learns early."""
    lr_scales = layer_lr_scales(network.backbone, config.layer_decay, config.patch_embed_lr)
    early = set(network.backbone.stem().parameters()) if early_stem else set()
    groups = defaultdict(list)
    for module_name, module in network.named_children():
        last_layer = set(module.parameters(recurse=False)) if isinstance(module, Head) else set()
        for name, parameter in module.named_parameters(module_name):
            group = ParamGroup(
                module=module_name,
                lr_scale=lr_scales.get(parameter, 1.0),
                # Only vectors escape decay. Tokens and gains are matrices, and the published recipes do decay them.
                decays=parameter.ndim > 1,
                is_last_layer=parameter in last_layer,
                learns_early=parameter in early,
            )
            groups[group].append(name)
    return dict(groups)


def layer_lr_scales(backbone: Backbone, layer_decay: float, stem_factor: float = 1) -> dict[Tensor, float]:
    """Layer-wise decay: the factor on each parameter's learning rate. Parameters left out have the factor 1."""
    blocks = backbone.list_blocks()
    lowest_scale = layer_decay ** (len(blocks) + 1)
    tokens_and_positions = backbone.parameters(recurse=False)
    lr_scales: dict[Tensor, float] = dict.fromkeys(tokens_and_positions, lowest_scale)
    if isinstance(backbone, ConvNeXt):
        # The downsampling layer at the entry of a stage gets the factor of the block before it.
        blocks_before_stage = accumulate([0, *backbone.spec.stages[:-1]])
        for entry, blocks_before in zip(backbone.entries, blocks_before_stage, strict=True):
            lr_scales |= dict.fromkeys(entry.parameters(), layer_decay ** (len(blocks) + 1 - blocks_before))
    lr_scales |= dict.fromkeys(backbone.stem().parameters(), lowest_scale * stem_factor)
    for index, block in enumerate(blocks):
        lr_scales |= dict.fromkeys(block.parameters(), layer_decay ** (len(blocks) - index))
    return lr_scales
