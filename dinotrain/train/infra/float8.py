"""Converts a block's linear layers to float8, and lets FSDP all-gather their weights in float8.

Casting a shard before the all-gather halves the traffic. FSDP looks for two hooks on the shard for that. torchao would
wrap the shard in a subclass, which the optimizer, the EMA and the checkpoints would all have to unwrap.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.kernels.float8 import RowwiseLinear, uses_float8_kernels
from dinotrain.kernels.float8_weight import Float8Weight
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.kernels.scaled import ALIGNMENT, FLOAT8, LARGEST, TINY, Scaled
from dinotrain.utils.torch_internals import foreach_norm, set_float8_scale, stored_shard


def convert_to_float8(block: nn.Module, scaling: str, emulate: bool, kernels: Collection[str] = ()) -> None:
    """Use our own layer if `kernels` names a float8 kernel, and torchao's otherwise."""

    def is_convertible(layer: Any, name: str = "") -> bool:
        if not is_plain(layer, nn.Linear):
            return False
        return layer.in_features % ALIGNMENT == 0 and layer.out_features % ALIGNMENT == 0

    if uses_float8_kernels(kernels):
        for layer in filter(is_convertible, block.modules()):
            layer.__class__ = RowwiseLinear
            vars(layer)["scales_afterwards"] = "float8_cublas" in kernels
        return
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The number of tokens is the inner size of a weight's gradient, and is rarely the multiple of 16 it must be.
    config = replace(Float8LinearConfig.from_recipe_name(scaling), pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(block, module_filter_fn=is_convertible, config=config)


def gather_rows_in_float8(network: nn.Module, shards: int) -> None:
    """Make each rank cast its rows of a `RowwiseLinear`. A row's scale is local to it, so the result is the same."""
    for layer in _evenly_sharded(network, RowwiseLinear, shards):
        shard = stored_shard(layer.weight)
        shard.fsdp_pre_all_gather = partial(_cast_rows, shard)
        shard.fsdp_post_all_gather = _as_rowwise_weight


def imitate_gathered_rows(block: nn.Module) -> None:
    """Replace an unsharded block's weights by what FSDP would gather, so that the start-up check can test that form."""
    for layer in _evenly_sharded(block, RowwiseLinear, shards=1):
        parts, _ = _cast_rows(layer.weight.detach().float(), mesh=None)
        weight, _ = _as_rowwise_weight(parts, None, layer.weight.dtype)
        layer.weight = nn.Parameter(weight, layer.weight.requires_grad)


def _evenly_sharded(network: nn.Module, layer_type: type[nn.Linear], shards: int) -> list[Any]:
    """A weight that FSDP must pad to shard it is gathered in bf16."""
    layers = [layer for layer in network.modules() if isinstance(layer, layer_type)]
    return [layer for layer in layers if layer.out_features % shards == 0]


def _cast_rows(shard: Tensor, mesh: DeviceMesh | None) -> tuple[Scaled, None]:
    """FSDP's hook before the all-gather. It returns the tensors to gather, and a value for the other hook."""
    from dinotrain.kernels import float8_triton

    return float8_triton.cast_weight(shard), None


def _as_rowwise_weight(gathered: Scaled, _: None, dtype: torch.dtype, *, out: Any = None) -> Any:
    """FSDP's hook after the all-gather. It wraps the two gathered tensors once, and FSDP later refills them."""
    if out is None:
        return Float8Weight(*gathered, dtype), gathered
    return None


class Float8Gather:
    """All-gathers torchao's layers in float8, with one scale for each weight, on which the ranks must agree first."""

    def __init__(self, network: nn.Module, mesh: DeviceMesh) -> None:
        from torchao.float8.float8_linear import Float8Linear

        self._group = mesh.get_group("shard")
        layers = _evenly_sharded(network, Float8Linear, self._group.size())
        self._shards = [stored_shard(layer.weight) for layer in layers]
        self._scales: tuple[Tensor, ...] = ()
        for number, (layer, shard) in enumerate(zip(layers, self._shards, strict=True)):
            shard.fsdp_pre_all_gather = partial(self._cast, number)
            shard.fsdp_post_all_gather = partial(_as_weight, layer.linear_mm_config)

    @torch.no_grad()
    def find_scales(self) -> None:
        """Compute the scales of all weights, with one all-reduce."""
        if self._shards:
            largest = torch.stack(foreach_norm(self._shards, torch.inf))
            dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
            # The scales are spaced four floats apart, because compiled code wants its inputs aligned to 16 bytes.
            self._scales = (LARGEST / largest.clamp_min(TINY)).repeat_interleave(4)[::4].unbind()

    @torch.no_grad()
    def _cast(self, number: int, mesh: DeviceMesh) -> tuple[tuple[Tensor], Tensor]:
        """FSDP's hook before the all-gather. It returns the tensors to gather, and a value for the other hook."""
        scale = self._scales[number]
        return ((self._shards[number] * scale).to(FLOAT8),), scale


def _as_weight(config: Any, gathered: tuple[Tensor], scale: Tensor, dtype: torch.dtype, *, out: Any = None) -> Any:
    """FSDP's hook after the all-gather. It wraps the gathered values the first time, and later updates the scale."""
    from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole

    if out is None:
        return Float8TrainingTensor(gathered[0], scale, dtype, config, GemmInputRole.WEIGHT), gathered
    set_float8_scale(out, scale)
    return None
