"""Applies float8, fused modules, activation checkpointing, compilation and FSDP to a plain network, in that order."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dinotrain.kernels.compiled import compile_static
from dinotrain.kernels.fuse import fuse_block, fuse_vit
from dinotrain.kernels.fused_vit import FusedViT
from dinotrain.kernels.norm_cpu import fix_norm_gradients
from dinotrain.models.backbone import Backbone
from dinotrain.models.head import NoHead
from dinotrain.models.network import Network
from dinotrain.models.vit import ViT
from dinotrain.optim.mixed_precision import Bf16Weights
from dinotrain.train.infra.float8 import Float8Gather, convert_to_float8, gather_rows_in_float8
from dinotrain.train.infra.runtime import Runtime

# Selective checkpointing keeps the results of operators whose names contain one of these. Each attention back end
# has its own operator.
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "mkldnn::_linear")
_COSTLY_OPERATORS = (*_PRODUCTS, "attention", "varlen_attn", "flash_fwd")


def parallelize(network: Network, runtime: Runtime, mesh: DeviceMesh | None, trains: bool) -> Network:
    """Prepare a network that is on the meta device. Only this rank's shards are allocated, with their values unset."""
    network.train(trains)
    if not trains:  # A student keeps its flags, because a plug-in may have frozen some weights.
        network.requires_grad_(False)
    prepare_backbone(network.backbone, runtime, trains)
    if mesh is None:
        return network.to_empty(device=runtime.device)
    if mesh.size() == 1 and keeps_weights(network, runtime):
        network.to_empty(device=runtime.device)
        _before_each_pass(network, Bf16Weights(network, runtime.dtype).use)
        return network
    _shard(network, runtime, mesh)
    network.to_empty(device=runtime.device)
    if runtime.shard_size > 1 and runtime.ranks_share_kernels:
        gather_rows_in_float8(network, runtime.shard_size)
    if runtime.float8_all_gather:
        _before_each_pass(network, Float8Gather(network, mesh).find_scales)
    return network


def prepare_backbone(backbone: Backbone, runtime: Runtime, trains: bool) -> None:
    """Apply everything but sharding."""
    if trains:
        fix_norm_gradients(backbone, runtime.device, runtime.dtype)
    if isinstance(backbone, ViT):
        backbone.packed = runtime.packed
        fuse_vit(backbone, runtime.attention)
    if isinstance(backbone, FusedViT):
        backbone.cache_rope_angles()
    if backbone.spec.has_batch_norm:  # Its blocks hold collectives, and are never compiled.
        runtime = replace(runtime, compile=False)
    for block in backbone.list_blocks():
        prepare_block(block, runtime, trains)


def prepare_block(block: nn.Module, runtime: Runtime, trains: bool) -> None:
    if runtime.float8:
        convert_to_float8(block, runtime.float8, emulate=runtime.device.type == "cpu", kernels=runtime.kernels)
    fuse_block(block, runtime.kernels, runtime.cpu_paths)
    # Replacing `forward` keeps the parameters' names as they are, and keeps FSDP's hooks outside the compiled graph.
    if trains and runtime.activation_checkpointing != "none":
        block.forward = _with_checkpointing(block.forward, selective=runtime.activation_checkpointing == "selective")
    if runtime.compile:
        block.forward = compile_static(block.forward, tunes_products="templates" in runtime.kernels)


def reshard(network: nn.Module) -> None:
    """Drop gathered weights after passes without a backward; FSDP would go on using them and miss every update."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if copy := Bf16Weights.of(network):
        copy.put_away()
    # FSDP records each forward pass for a backward pass that never comes here. Newer versions can clear that record.
    reset = getattr(network, "reset_iter_state", None)
    if reset is not None:
        reset()


@contextmanager
def in_eval_mode(network: Network) -> Iterator[Network]:
    """For passes between two steps. Afterwards, the network is as training left it."""
    was_training = network.training
    try:
        yield network.eval()
    finally:
        network.train(was_training)
        reshard(network)


def keeps_weights(network: Network, runtime: Runtime) -> bool:
    """Whether the network's blocks stay gathered from a step's first pass to its last."""
    size = sum(weight.numel() for weight in network.backbone.parameters()) * runtime.dtype.itemsize
    return size <= runtime.keep_weights_bytes


def prepare_micro_batch(network: nn.Module, keeps_weights: bool, is_last: bool) -> None:
    """Replicas exchange gradients only after a step's last micro-batch; shards do after each, which saves memory."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(is_last)
        network.set_reshard_after_backward(is_last or not keeps_weights)
    elif copy := Bf16Weights.of(network):
        copy.stays_after_backward = not is_last


def _shard(network: Network, runtime: Runtime, mesh: DeviceMesh) -> None:
    # Inputs keep their types: RoPE's tables and drop path's scales must stay in float32.
    policy = MixedPrecisionPolicy(runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard = partial(fully_shard, mesh=mesh, mp_policy=policy)
    reshards_blocks = not keeps_weights(network, runtime)
    blocks = [shard(block, reshard_after_forward=reshards_blocks) for block in network.backbone.list_blocks()]
    for head in (network.cls_head, network.patch_head):
        if head is not None and not isinstance(head, NoHead):
            shard(head, reshard_after_forward=False)  # The backward pass starts with the heads.
    root = shard(network, reshard_after_forward=False)
    # By default, FSDP prefetches in the forward pass only while the host runs ahead of the GPU.
    for module, following in itertools.pairwise([root, *blocks]):
        module.set_modules_to_forward_prefetch([following])
    register_fsdp_forward_method(network, "features")


def _before_each_pass(network: Network, action: Callable[[], None]) -> None:
    """Call `action` before both of the network's entry points, `forward` and `features`."""
    features = network.features

    def prepared_features(images: Tensor) -> Any:
        action()
        return features(images)

    network.register_forward_pre_hook(lambda *_: action(), prepend=True)
    vars(network)["features"] = prepared_features


def _with_checkpointing(forward: Callable[..., Tensor], selective: bool) -> Callable[..., Tensor]:
    options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}

    def checkpointed_forward(*arguments: Any) -> Tensor:
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

    return checkpointed_forward


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_keep_costly)


def _keep_costly(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    is_costly = any(part in operator.name() for part in _COSTLY_OPERATORS)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
