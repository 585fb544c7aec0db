"""Counts a network's parameters by building it on the meta device."""

from typing import NamedTuple

import torch
from torch import nn

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.models.modified import build_student
from dinotrain.models.network import Network
from dinotrain.plugins.base import Loss, Model
from dinotrain.plugins.selection import active

# The search for advice plans the same network many times. The settings are not hashable, so their repr is the key.
_CACHE: dict[str, "Parameters"] = {}


class Parameters(NamedTuple):
    block: int  # in the largest block
    backbone: int
    heads: int
    frozen: int = 0

    @classmethod
    def of(cls, spec: NetworkSpec) -> "Parameters":
        key = repr(spec)
        if key not in _CACHE:
            with torch.device("meta"):
                network = Network(spec.backbone, spec.heads)
            _CACHE[key] = cls._of_network(network)
        return _CACHE[key]

    @classmethod
    def of_student(cls, config: Config) -> "Parameters":
        """Count the student, including what plug-ins and LoRA add or freeze."""
        plugins = active(config, Loss, Model)
        if not plugins and not config.adapt.freezes:
            return cls.of(NetworkSpec(config.model, config.heads))
        key = repr((config.model, config.heads, config.ext, config.adapt, plugins))
        if key not in _CACHE:
            _CACHE[key] = cls._of_network(build_student(config))
        return _CACHE[key]

    @classmethod
    def _of_network(cls, network: Network) -> "Parameters":
        backbone = _count(network.backbone)
        return cls(
            block=max(_count(block) for block in network.backbone.list_blocks()),
            backbone=backbone,
            heads=_count(network) - backbone,
            frozen=sum(weight.numel() for weight in network.parameters() if not weight.requires_grad),
        )

    @property
    def total(self) -> int:
        return self.backbone + self.heads

    @property
    def trained(self) -> int:
        return self.total - self.frozen


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
