"""Converts a block's linear layers to float8, and lets FSDP all-gather their weights in float8."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.kernels.float8 import ALIGNMENT, FLOAT8, LARGEST, TINY, RowwiseLinear
from dinotrain.kernels.plain_layers import is_plain
from dinotrain.utils.torch_internals import foreach_norm, set_float8_scale, stored_shard

FLOAT8_KERNELS = ("float8", "float8_cublas")  # Both use our casts. The second also changes the backward products.


def convert_to_float8(block: nn.Module, scaling: str, emulate: bool, kernels: Collection[str] = ()) -> None:
    """Use our own layer if `kernels` names a float8 kernel, and torchao's otherwise."""

    def is_convertible(layer: Any, name: str = "") -> bool:
        if not is_plain(layer, nn.Linear):
            return False
        return layer.in_features % ALIGNMENT == 0 and layer.out_features % ALIGNMENT == 0

    if any(name in kernels for name in FLOAT8_KERNELS):
        for layer in filter(is_convertible, block.modules()):
            layer.__class__ = RowwiseLinear
            vars(layer)["scales_afterwards"] = "float8_cublas" in kernels
        return
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The number of tokens is the inner size of a weight's gradient, and is rarely the multiple of 16 it must be.
    config = replace(Float8LinearConfig.from_recipe_name(scaling), pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(block, module_filter_fn=is_convertible, config=config)


class Float8Gather:
    """Casts each rank's shard before the all-gather, which halves the traffic. It needs one scale for each weight.

    FSDP looks for its two hooks on the shard. torchao would wrap the shard in a subclass for that, which the
    optimizer, the EMA and the checkpoints would all have to unwrap.
    """

    def __init__(self, network: nn.Module, mesh: DeviceMesh) -> None:
        from torchao.float8.float8_linear import Float8Linear

        self._group = mesh.get_group("shard")
        layers = [layer for layer in network.modules() if isinstance(layer, Float8Linear)]
        # A weight that FSDP must pad to shard it is gathered in bf16.
        layers = [layer for layer in layers if layer.out_features % self._group.size() == 0]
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
