"""Takes a network from the meta device to its ranks: float8, then recomputation, then compilation, then FSDP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dinotrain.kernels.compiled import compile_static
from dinotrain.models.network import Network
from dinotrain.train.compute import Compute

# Parts of the names of the operators whose results selective recomputation keeps. Attention's differ by back end.
_COSTLY_OPERATORS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "attention", "varlen_attn", "flash_fwd")


def place(network: Network, compute: Compute, mesh: DeviceMesh | None, trains: bool) -> Network:
    """Allocates only this rank's shards, and leaves their values unset."""
    network.requires_grad_(trains).train(trains)
    for block in network.backbone.units():
        if compute.float8:
            _convert_to_float8(block, compute.float8, emulate=compute.device.type == "cpu")
        # Replacing `forward` keeps parameter names as they are, and FSDP's hooks outside the compiled graph.
        if trains and compute.recompute != "none":
            block.forward = _recomputed(block.forward, selective=compute.recompute == "selective")
        if compute.compile and network.backbone.spec.kind != "resnet":  # its collectives would break the graph
            block.forward = compile_static(block.forward)
    if mesh is not None:
        # Inputs keep their types: RoPE tables and branch scales must stay in float32.
        policy = MixedPrecisionPolicy(compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=mesh, mp_policy=policy)
        for block in network.backbone.units():
            shard(block, reshard_after_forward=not keeps_weights(network, compute))
        for head in (network.cls_head, network.patch_head):
            if head is not None:
                shard(head, reshard_after_forward=False)  # the backward pass starts with them
        shard(network, reshard_after_forward=False)
        register_fsdp_forward_method(network, "features")
    return network.to_empty(device=compute.device)


def release(network: nn.Module) -> None:
    """Drop gathered weights after passes without a backward; FSDP would go on using them and miss every update."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    # Where PyTorch offers it: FSDP lists each forward pass for a backward pass, and here that list would only grow.
    if reset := getattr(network, "reset_iter_state", None):
        reset()


def keeps_weights(network: Network, compute: Compute) -> bool:
    """Whether its blocks stay gathered from a step's first pass to its last."""
    size = sum(weight.numel() for weight in network.backbone.parameters()) * compute.dtype.itemsize
    return size <= compute.keep_weights_bytes


def prepare_micro_batch(network: nn.Module, keeps_weights: bool, is_last: bool) -> None:
    """Replicas exchange gradients only after a step's last micro-batch; shards do after each, which saves memory."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(is_last)
        network.set_reshard_after_backward(is_last or not keeps_weights)


def _convert_to_float8(block: nn.Module, scaling: str, emulate: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_aligned(linear: nn.Linear, name: str) -> bool:
        return linear.in_features % 16 == 0 and linear.out_features % 16 == 0

    # The number of tokens is the inner size of a weight's gradient, and is rarely the multiple of 16 it must be.
    config = replace(Float8LinearConfig.from_recipe_name(scaling), pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(block, module_filter_fn=is_aligned, config=config)


def _recomputed(forward: Callable[..., Tensor], selective: bool) -> Callable[..., Tensor]:
    options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}

    def recomputed_forward(*arguments: Any) -> Tensor:
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

    return recomputed_forward


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_keep_costly)


def _keep_costly(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    is_costly = any(part in operator.name() for part in _COSTLY_OPERATORS)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
