"""Initial weights. Each tensor is drawn whole from (seed, name), so it is the same on any number of ranks."""

import hashlib

import torch
from torch import Tensor, nn

from dinotrain.kernels.batch_norm import SyncedBatchNorm
from dinotrain.models.block import Block
from dinotrain.models.convolutional import ConvNeXtBlock
from dinotrain.models.head import Head
from dinotrain.models.network import Network
from dinotrain.models.vit import ViT

WEIGHT_STD = 0.02
CONVNEXT_LAYER_SCALE = 1e-6


def initial_weight(network: Network, name: str, seed: int) -> Tensor:
    spec = network.backbone.spec
    owner_name, _, leaf = name.rpartition(".")
    owner = network.get_submodule(owner_name)
    key = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(key[:8], "little"))
    weight = torch.empty(getattr(owner, leaf).shape, device="cpu")

    def uniform(fan_in: int) -> Tensor:
        return weight.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

    match owner, leaf:
        case nn.Conv2d(), _ if spec.kind == "vit":
            return uniform(spec.channels * spec.patch_size**2)
        case nn.Conv2d(), _ if spec.kind == "resnet":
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
