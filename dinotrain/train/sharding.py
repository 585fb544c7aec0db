"""Takes a network from the meta device to its ranks: recomputation, then compilation, then FSDP."""

from collections.abc import Callable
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
_COSTLY_OPERATORS = ("aten::mm", "aten::addmm", "attention", "varlen_attn", "flash_fwd")


def place(network: Network, compute: Compute, mesh: DeviceMesh | None, trains: bool) -> Network:
    """Allocates only this rank's shards, and leaves their values unset."""
    network.requires_grad_(trains).train(trains)
    for block in network.backbone.blocks:
        # Replacing `forward` keeps parameter names as they are, and FSDP's hooks outside the compiled graph.
        if trains and compute.recompute != "none":
            block.forward = _recomputed(block.forward, selective=compute.recompute == "selective")
        if compute.compile:
            block.forward = compile_static(block.forward)
    if mesh is not None:
        # Inputs keep their types: RoPE tables and branch scales must stay in float32.
        policy = MixedPrecisionPolicy(compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=mesh, mp_policy=policy)
        for block in network.backbone.blocks:
            shard(block, reshard_after_forward=compute.shard_size > 1)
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


def reduce_across_replicas(network: nn.Module, now: bool) -> None:
    """Replicas exchange gradients only after a step's last micro-batch; shards do after each, which saves memory."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(now)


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
