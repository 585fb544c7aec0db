"""Every private name of PyTorch that dinotrain relies on. When a new version breaks one, this is the file to mend."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils import _pytree
from torch.utils.data._utils import signal_handling

tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # keeps results from becoming a tensor's subclass
# The antialiased bicubic resize behind `F.interpolate`. Unlike that function, it accepts `out`.
resize_into: Callable[..., Tensor] = torch._C._nn._upsample_bicubic2d_aa

_GRAPH_LIMITS = ("recompile_limit", "accumulated_recompile_limit")
_graphs_allowed = 0
_patches: list[tuple[object, str, object]] = []  # the owner, name and earlier value of each attribute, oldest first


def storage_info_class() -> type:
    """The class that records a chunk's file and offset in the index of torch.distributed.checkpoint."""
    from torch.distributed.checkpoint import filesystem

    return filesystem._StorageInfo


def scaled_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_mm(*arguments, **options)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """The oneDNN operator that the compiler uses for a linear layer on a CPU. It has no gradient."""
    activation = "gelu" if gelu else "none"
    approximation = "none" if gelu else ""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], approximation)


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    """The gradient of a softmax along the last axis, computed in one pass."""
    return torch._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)


def has_hooks(layer: nn.Module) -> bool:
    """Whether any hook runs with this layer, including the hooks that are registered for all modules."""
    local = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks
    forward = modules._global_forward_pre_hooks or modules._global_forward_hooks
    backward = modules._global_backward_pre_hooks or modules._global_backward_hooks
    return bool(local) or bool(forward) or bool(backward)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's dict of parameters. Writing to it swaps a parameter without the cost of `setattr`."""
    return module._parameters


def to_empty(module: nn.Module, device: str) -> None:
    """Like `module.to_empty`, but without its import of SymPy for meta tensors, which takes a third of a second."""
    module._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device))


def version_of(tensor: Tensor) -> int:
    """A counter that rises with each in-place change of the tensor."""
    return tensor._version


def after_backward(action: Callable[[], None]) -> None:
    """Runs `action` when the current backward pass ends. Call this during that pass."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def shared_storage(size: int) -> torch.UntypedStorage:
    """Allocates directly in shared memory, whereas `share_memory_` would copy."""
    return torch.UntypedStorage._new_shared(size)


def stored_shard(parameter: Any) -> Any:
    """The tensor object from which FSDP reads a DTensor's shard. `to_local` returns only a view of it."""
    return parameter._local_tensor


def set_float8_scale(weight: Any, scale: Tensor) -> None:
    weight._scale = scale


def wrapper_tensor(subclass: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=device)


def allow_graphs(count: int) -> None:
    """Raises the recompile limit by `count`. A compiled function keeps the graphs of this process's earlier runs."""
    global _graphs_allowed
    _graphs_allowed += count
    for name in _GRAPH_LIMITS:
        _patch(torch._dynamo.config, name, max(getattr(torch._dynamo.config, name), _graphs_allowed))


def guard_hooks() -> None:
    """Makes the compiler check for hooks. Otherwise a block with a user's hook would reuse a plain block's graph."""
    _patch(torch._dynamo.config, "skip_nnmodule_hook_guards", False)


def keep_varlen_from_cudnn() -> None:
    """Unlike SDPA, varlen attention picks cuDNN despite `use_deterministic_algorithms`, and has no public switch."""
    from torch.nn.attention import varlen

    _patch(varlen, "_should_use_cudnn", lambda device_index: False)


def _patch(owner: object, name: str, value: object) -> None:
    _patches.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


@contextmanager
def restoring_patches() -> Iterator[None]:
    """Undoes each `_patch` of the block. This avoids importing the compiler, which takes over a second."""
    earlier = len(_patches)
    try:
        yield
    finally:
        while len(_patches) > earlier:
            setattr(*_patches.pop())


@contextmanager
def restoring_sigchld_handler() -> Iterator[None]:
    """Removes the SIGCHLD handler that a process's first DataLoader with workers installs."""
    handler = signal.getsignal(signal.SIGCHLD)
    was_set = signal_handling._SIGCHLD_handler_set
    try:
        yield
    finally:
        is_newly_set = signal_handling._SIGCHLD_handler_set and not was_set
        if is_newly_set and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
            signal_handling._SIGCHLD_handler_set = False


def take_over_workers(iterator: Any) -> list[BaseProcess]:
    """Returns the workers of a DataLoader's iterator, which the caller must watch from then on.

    PyTorch would otherwise raise a worker's death from its signal handler, at an arbitrary point in the program.
    """
    torch._C._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = False
    return list(iterator._workers)


def shut_down_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


@contextmanager
def default_timeout(timeout: timedelta) -> Iterator[None]:
    """Sets the timeout of new process groups, such as a mesh's. They do not inherit the first group's timeout."""
    c10d = dist.distributed_c10d
    earlier_timeout = c10d.default_pg_timeout
    earlier_nccl_timeout = c10d.default_pg_nccl_timeout
    c10d.default_pg_timeout = timeout
    c10d.default_pg_nccl_timeout = timeout
    try:
        yield
    finally:
        c10d.default_pg_timeout = earlier_timeout
        c10d.default_pg_nccl_timeout = earlier_nccl_timeout


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_names)


def set_default_group(group: Any) -> None:
    dist.distributed_c10d._update_default_pg(group)


def forget_meshes() -> None:
    """Clears DTensor's cache. It is keyed by a mesh's shape, and would return meshes whose groups are destroyed."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


def collectives_begun_in(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has started in the group."""
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def flight_record() -> bytes:
    """The latest collectives of this rank, for PyTorch's `torchfrtrace`."""
    name = "_dump_nccl_trace" if torch.cuda.is_initialized() else "_dump_fr_trace"
    return getattr(torch._C._distributed_c10d, name)(includeStackTraces=False)
