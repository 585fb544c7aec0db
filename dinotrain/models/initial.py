"""Initial weights. Each tensor is drawn whole from (seed, name), so it is the same on any number of ranks."""

import copy

import torch
from torch import Tensor, nn

from dinotrain.errors import UserError
from dinotrain.models.batch_norm import SyncedBatchNorm
from dinotrain.models.block import Block
from dinotrain.models.convolutional import ConvNeXtBlock
from dinotrain.models.head import Head
from dinotrain.models.network import Network
from dinotrain.models.vit import ViT
from dinotrain.utils.seeds import keyed_seed, seeded

WEIGHT_STD = 0.02
CONVNEXT_LAYER_SCALE = 1e-6
_KNOWN_LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, SyncedBatchNorm, ViT, Block, ConvNeXtBlock, Head)


def initial_weight(network: Network, name: str, seed: int) -> Tensor:
    """Return the initial value of the parameter or buffer `name`, on the CPU."""
    spec = network.backbone.spec
    owner_name, _, leaf = name.rpartition(".")
    owner = network.get_submodule(owner_name)
    if not isinstance(owner, _KNOWN_LAYERS):
        return _reset_and_read(owner, owner_name, leaf, seed)
    generator = torch.Generator().manual_seed(keyed_seed(seed, name))
    weight = torch.empty(getattr(owner, leaf).shape, device="cpu")

    def uniform(fan_in: int) -> Tensor:
        return weight.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

    match owner, leaf:
        case nn.Conv2d(), _ if spec.embeds_patches:
            return uniform(spec.channels * spec.patch_size**2)
        case nn.Conv2d(), _ if spec.has_batch_norm:
            return nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu", generator=generator)
        case (_, "bias" | "running_mean") | (ViT(), "mask_token"):
            return weight.zero_()
        case (nn.LayerNorm() | SyncedBatchNorm(), _) | (Head(), "gain"):
            return weight.fill_(1)
        case ConvNeXtBlock(), _:
            return weight.fill_(CONVNEXT_LAYER_SCALE)
        case Block(), _ if spec.layer_scale is not None:
            return weight.fill_(spec.layer_scale)
        case ViT(), "cls_token" | "registers":
            return weight.normal_(0, spec.token_std, generator=generator)
        case Head() as head, _ if head.spec.last_layer != "plain":
            return uniform(head.spec.bottleneck)
    return weight.normal_(0, WEIGHT_STD, generator=generator)


def _reset_and_read(layer: nn.Module, name: str, leaf: str, seed: int) -> Tensor:
    """Initialise a copy of a layer of another type with its `reset_parameters`, and return its tensor `leaf`."""
    if not hasattr(layer, "reset_parameters"):
        raise UserError(f"cannot initialise {name}.{leaf}: a {type(layer).__name__} has no reset_parameters()")
    layer = copy.deepcopy(layer).to_empty(device="cpu")
    with seeded(seed, name):
        layer.reset_parameters()  # type: ignore[operator]
    return getattr(layer, leaf).detach()
