"""How the optimizer treats each parameter."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.models.backbone import Backbone
from dinotrain.models.convolutional import ConvNeXt
from dinotrain.models.head import Head
from dinotrain.models.network import Network


class ParamGroup(NamedTuple):
    module: str  # the backbone or one of the heads
    lr_scale: float
    decays: bool
    is_last_layer: bool
    learns_early: bool = False  # while the rest of the backbone waits for the heads


def param_groups(network: Network, config: OptimConfig, early_stem: bool = False) -> dict[ParamGroup, list[str]]:
    """The names of the parameters in each group."""
    lr_scales = layer_lr_scales(network.backbone, config.layer_decay, config.patch_embed_lr)
    groups, early = defaultdict(list), set(network.backbone.stem().parameters() if early_stem else ())
    for module_name, module in network.named_children():
        last_layer = set(module.parameters(recurse=False)) if isinstance(module, Head) else set()
        for name, parameter in module.named_parameters(module_name):
            # Only vectors escape decay. Tokens and gains are matrices, and the published recipes do decay them.
            group = ParamGroup(module_name, lr_scales.get(parameter, 1.0), parameter.ndim > 1, parameter in last_layer)
            groups[group._replace(learns_early=parameter in early)].append(name)
    return dict(groups)


def layer_lr_scales(backbone: Backbone, layer_decay: float, stem_factor: float = 1) -> dict[Tensor, float]:
    """The factor on each parameter's learning rate; 1 for those that are left out."""
    blocks = list(backbone.units())
    bottom = layer_decay ** (len(blocks) + 1)
    tokens = backbone.parameters(recurse=False)  # with the position table
    lr_scales: dict[Tensor, float] = dict.fromkeys(tokens, bottom)
    if isinstance(backbone, ConvNeXt):  # the entry of a stage goes with the block before it
        for entry, below in zip(backbone.entries, accumulate([0, *backbone.spec.stages[:-1]]), strict=True):
            lr_scales |= dict.fromkeys(entry.parameters(), layer_decay ** (len(blocks) + 1 - below))
    lr_scales |= dict.fromkeys(backbone.stem().parameters(), bottom * stem_factor)
    for index, block in enumerate(blocks):
        lr_scales |= dict.fromkeys(block.parameters(), layer_decay ** (len(blocks) - index))
    return lr_scales
