"""From the meta device to the ranks: float8, kernels, activation checkpointing, compilation, then FSDP."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dinotrain.kernels.compiled import compile_static
from dinotrain.models.block import Block
from dinotrain.models.network import Network
from dinotrain.optim.mixed_precision import WorkingCopy
from dinotrain.train.infra.float8 import Float8Gather, convert_to_float8
from dinotrain.train.infra.runtime import Runtime

# Parts of the names of the operators whose results `selective` keeps. Attention's differ by back end.
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "mkldnn::_linear")
_COSTLY_OPERATORS = (*_PRODUCTS, "attention", "varlen_attn", "flash_fwd")


def parallelize(network: Network, runtime: Runtime, mesh: DeviceMesh | None, trains: bool) -> Network:
    """Allocates only this rank's shards, and leaves their values unset."""
    network.train(trains)
    if not trains:  # a student keeps what a plug-in has frozen
        network.requires_grad_(False)
    for block in network.backbone.units():
        prepare_block(block, runtime, trains, compiles=not network.backbone.spec.has_batch_norm)
    if mesh is None:
        return network.to_empty(device=runtime.device)
    if mesh.size() == 1 and keeps_weights(network, runtime):
        _before_each_pass(network, WorkingCopy(network.to_empty(device=runtime.device), runtime.dtype).use)
        return network
    _shard(network, runtime, mesh)
    network.to_empty(device=runtime.device)
    if runtime.float8_all_gather:
        _before_each_pass(network, Float8Gather(network, mesh).find_scales)
    return network


def prepare_block(block: nn.Module, runtime: Runtime, trains: bool, compiles: bool = True) -> None:
    if runtime.float8:
        convert_to_float8(block, runtime.float8, runtime.device.type == "cpu", runtime.kernels if trains else ())
    if isinstance(block, Block):
        block.use_kernels(runtime.kernels)
        block.use_cpu_paths(runtime.cpu_paths)
    # Replacing `forward` keeps parameter names as they are, and FSDP's hooks outside the compiled graph.
    if trains and runtime.activation_checkpointing != "none":
        block.forward = _checkpointed(block.forward, selective=runtime.activation_checkpointing == "selective")
    if runtime.compile and compiles:
        block.forward = compile_static(block.forward, tunes_products="templates" in runtime.kernels)


def reshard(network: nn.Module) -> None:
    """Drop gathered weights after passes without a backward; FSDP would go on using them and miss every update."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if copy := WorkingCopy.of(network):
        copy.put_away()
    # Where PyTorch offers it: FSDP lists each forward pass for a backward pass, and here that list would only grow.
    if reset := getattr(network, "reset_iter_state", None):
        reset()


def keeps_weights(network: Network, runtime: Runtime) -> bool:
    """Whether its blocks stay gathered from a step's first pass to its last."""
    size = sum(weight.numel() for weight in network.backbone.parameters()) * runtime.dtype.itemsize
    return size <= runtime.keep_weights_bytes


def prepare_micro_batch(network: nn.Module, keeps_weights: bool, is_last: bool) -> None:
    """Replicas exchange gradients only after a step's last micro-batch; shards do after each, which saves memory."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(is_last)
        network.set_reshard_after_backward(is_last or not keeps_weights)
    elif copy := WorkingCopy.of(network):
        copy.stays_after_backward = not is_last


def _shard(network: Network, runtime: Runtime, mesh: DeviceMesh) -> None:
    # Inputs keep their types: RoPE tables and branch scales must stay in float32.
    policy = MixedPrecisionPolicy(runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard, keeps = partial(fully_shard, mesh=mesh, mp_policy=policy), keeps_weights(network, runtime)
    blocks = [shard(block, reshard_after_forward=not keeps) for block in network.backbone.units()]
    for head in (network.cls_head, network.patch_head):
        if head is not None:
            shard(head, reshard_after_forward=False)  # the backward pass starts with them
    # Left to itself, FSDP gathers ahead only in the backward pass, and in the forward pass while the host leads.
    for unit, following in itertools.pairwise([shard(network, reshard_after_forward=False), *blocks]):
        unit.set_modules_to_forward_prefetch([following])
    register_fsdp_forward_method(network, "features")


def _before_each_pass(network: Network, action: Callable[[], None]) -> None:
    features = network.features

    def prepared_features(images: Tensor) -> Any:
        action()
        return features(images)

    network.register_forward_pre_hook(lambda *_: action(), prepend=True)
    vars(network)["features"] = prepared_features


def _checkpointed(forward: Callable[..., Tensor], selective: bool) -> Callable[..., Tensor]:
    options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}

    def checkpointed_forward(*arguments: Any) -> Tensor:
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

    return checkpointed_forward


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_keep_costly)


def _keep_costly(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    is_costly = any(part in operator.name() for part in _COSTLY_OPERATORS)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
