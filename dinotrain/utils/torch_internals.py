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
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.data._utils import signal_handling

foreach_add_, foreach_copy_, foreach_div_ = torch._foreach_add_, torch._foreach_copy_, torch._foreach_div_
foreach_lerp_, foreach_norm = torch._foreach_lerp_, torch._foreach_norm
# What `F.interpolate` calls for an antialiased bicubic resize, but does not pass `out` to.
resize_into: Callable[..., Tensor] = torch._C._nn._upsample_bicubic2d_aa
_GRAPH_LIMITS, _graphs_allowed = ("recompile_limit", "accumulated_recompile_limit"), 0
_switched: list[tuple[object, str, object]] = []  # owner, name and earlier value, oldest first


def storage_info_class() -> type:
    """It says where a chunk lies, in the index of torch.distributed.checkpoint."""
    from torch.distributed.checkpoint import filesystem

    return filesystem._StorageInfo


def scaled_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_mm(*arguments, **options)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """What the compiler calls for a linear layer on a CPU. It has no gradient."""
    activation, approximation = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], approximation)


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    """Along the last axis, in one pass."""
    return torch._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)


def has_hooks(layer: nn.Module) -> bool:
    """Its own, or those for all modules."""
    own = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks
    forward = modules._global_forward_pre_hooks or modules._global_forward_hooks
    backward = modules._global_backward_pre_hooks or modules._global_backward_hooks
    return bool(own) or bool(forward) or bool(backward)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Writing to it swaps a parameter, without the cost of `setattr`."""
    return module._parameters


def to_empty(module: nn.Module, device: str) -> None:
    """As `module.to_empty`, which imports SymPy for a third of a second when it meets a tensor on the meta device."""
    module._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device))


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def after_backward(action: Callable[[], None]) -> None:
    """Call it during a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def shared_storage(size: int) -> torch.UntypedStorage:
    """In shared memory from the start, whereas `share_memory_` copies."""
    return torch.UntypedStorage._new_shared(size)


def stored_shard(parameter: Any) -> Any:
    """The very object that FSDP reads a DTensor's shard from; `to_local` gives a view of it."""
    return parameter._local_tensor


def set_float8_scale(weight: Any, scale: Tensor) -> None:
    weight._scale = scale


def allow_graphs(count: int) -> None:
    """So many more for one compiled function, which keeps those of this process's earlier runs."""
    global _graphs_allowed
    _graphs_allowed += count
    for name in _GRAPH_LIMITS:
        _switch(torch._dynamo.config, name, max(getattr(torch._dynamo.config, name), _graphs_allowed))


def guard_hooks() -> None:
    """Or a block with a user's hook would share the graph of a plain one."""
    _switch(torch._dynamo.config, "skip_nnmodule_hook_guards", False)


def keep_varlen_from_cudnn() -> None:
    """Unlike SDPA, varlen picks cuDNN whatever `use_deterministic_algorithms` says, and has no switch of its own."""
    from torch.nn.attention import varlen

    _switch(varlen, "_should_use_cudnn", lambda device_index: False)


def _switch(owner: object, name: str, value: object) -> None:
    _switched.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


@contextmanager
def switches_restored() -> Iterator[None]:
    """Undoes each `_switch` within. It does not import the compiler, which takes over a second."""
    earlier = len(_switched)
    try:
        yield
    finally:
        while len(_switched) > earlier:
            setattr(*_switched.pop())


@contextmanager
def child_handler_restored() -> Iterator[None]:
    """A process's first DataLoader with workers installs a handler for SIGCHLD, and notes that it has."""
    handler, was_set = signal.getsignal(signal.SIGCHLD), signal_handling._SIGCHLD_handler_set
    try:
        yield
    finally:
        if (
            signal_handling._SIGCHLD_handler_set
            and not was_set
            and threading.current_thread() is threading.main_thread()
        ):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
            signal_handling._SIGCHLD_handler_set = False


def take_over_workers(loading: Any) -> list[BaseProcess]:
    """The workers of a DataLoader's iterator. PyTorch no longer raises the death of one wherever the program is."""
    torch._C._remove_worker_pids(id(loading))
    loading._worker_pids_set = False
    return list(loading._workers)


def shut_down_workers(loading: Any) -> None:
    loading._shutdown_workers()


@contextmanager
def default_timeout(timeout: timedelta) -> Iterator[None]:
    """New process groups, a mesh's among them, take this default and not the first group's timeout."""
    c10d = dist.distributed_c10d
    before = c10d.default_pg_timeout, c10d.default_pg_nccl_timeout
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    try:
        yield
    finally:
        c10d.default_pg_timeout, c10d.default_pg_nccl_timeout = before


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_names)


def set_default_group(group: Any) -> None:
    dist.distributed_c10d._update_default_pg(group)


def forget_meshes() -> None:
    """DTensor caches its results by a mesh's shape, and so would hand out meshes whose groups are gone."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


def collectives_begun_in(group: dist.ProcessGroup) -> int:
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def flight_record() -> bytes:
    """The latest collectives of this rank, for PyTorch's `torchfrtrace`."""
    name = "_dump_nccl_trace" if torch.cuda.is_initialized() else "_dump_fr_trace"
    return getattr(torch._C._distributed_c10d, name)(includeStackTraces=False)
