"""Process groups, student groups, the device mesh, and collectives with their counts."""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.errors import UserError
from dinotrain.utils.host import host_name as host_name
from dinotrain.utils.host import raise_open_file_limit
from dinotrain.utils.network_interfaces import address_for_peers, interface_with
from dinotrain.utils.stalls import heartbeat
from dinotrain.utils.torch_internals import (
    collectives_begun_in,
    default_timeout,
    forget_meshes,
    process_groups,
    set_default_group,
)

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

T = TypeVar("T")
_BACKGROUND = "background"
_BEAT_S = 1
_TIMEOUT_MARGIN_S = 60  # lets the watchdog speak first, since it can name the rank
_stores: list[dist.Store] = []
_meetings = itertools.count()
_has_meshes = False


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        """Reads the variables that torchrun sets, unless the caller has started a process group."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
        return cls(
            rank=rank,
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", rank if dist.is_initialized() else 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
        )


@contextmanager
def process_group(world: World, device: torch.device, timeout_s: float = 900) -> Iterator[None]:
    raise_open_file_limit()
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the flight recorder keeps so many collectives
    timeout, backend = timedelta(seconds=timeout_s + _TIMEOUT_MARGIN_S), "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    group = _beside_callers_group if dist.is_initialized() else _own_group
    with default_timeout(timeout), group(world, backend, timeout) as destroy:
        try:
            yield
        except BaseException as error:
            # With peers still inside a collective this could block, and the error would never show.
            if world.size == 1 or is_shared(error):
                destroy()
            raise
        destroy()


@contextmanager
def _own_group(world: World, backend: str, timeout: timedelta) -> Iterator[Callable[[], None]]:
    with heartbeat(f"waiting for all {world.size} ranks to join", partial(_show_once_per_machine, world)):
        store = _meet(world, timeout)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    try:
        yield dist.destroy_process_group
    finally:
        _forget_own_meshes()


def _show_once_per_machine(world: World, line: str) -> None:
    if world.local_rank == 0:
        print(f"dinotrain: {line}", file=sys.stderr, flush=True)


@contextmanager
def _beside_callers_group(world: World, backend: str, timeout: timedelta) -> Iterator[Callable[[], None]]:
    """The caller's group may lack a back end for the CPU, so a new one over its ranks stands in as the default."""
    theirs, before = dist.group.WORLD, process_groups()
    set_default_group(dist.new_group(backend=backend, timeout=timeout))

    def destroy() -> None:
        set_default_group(theirs)
        for group in (group for group in process_groups() if group not in before):
            dist.destroy_process_group(group)

    try:
        yield destroy
    finally:
        set_default_group(theirs)
        _forget_own_meshes()


def _forget_own_meshes() -> None:
    global _has_meshes
    if _has_meshes:  # otherwise it would import the whole compiler for nothing
        forget_meshes()
    _has_meshes = False


def _meet(world: World, timeout: timedelta) -> dist.Store:
    """Also tells gloo its interface. It would bind to the host name's address, which on Debian is often 127.0.1.1."""
    if world.size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return dist.HashStore()
    if not _stores:  # rank 0 may host it, and a peer could reach the old one while a new one is being opened
        _stores.append(next(dist.rendezvous("env://", world.rank, world.size, timeout=timeout))[0])
    _stores[0].set_timeout(timeout)
    store = dist.PrefixStore(f"dinotrain/{next(_meetings)}", _stores[0])  # it may be torchrun's own
    # Even if the user has named the interface, because they may have done so on some nodes only.
    address = address_for_peers(store, world.rank, world.size, os.environ["MASTER_ADDR"])
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = interface_with(address)
    return store


@dataclass
class _StudentRanks:
    """The ranks that train this rank's student. None stands for all ranks of the job."""

    group: dist.ProcessGroup | None = None
    background: dist.ProcessGroup | None = None
    number: int = 0
    count: int = 1  # of student groups in the job


_student = _StudentRanks()


@contextmanager
def in_student_groups(student_groups: Sequence[range]) -> Iterator[None]:
    """Within, "ranks" in this module means those of the caller's student group. Every rank of the job must call it."""
    for number, ranks in enumerate(map(list, student_groups)):
        groups: Any = dist.new_group(ranks), dist.new_group(ranks, backend="gloo", group_desc=_BACKGROUND)
        if dist.get_rank() in ranks:
            _student.group, _student.background = groups
            _student.number, _student.count = number, len(student_groups)
    try:
        yield
    finally:
        _student.group = _student.background = None
        _student.number, _student.count = 0, 1


def max_over_students(numbers: list[int]) -> list[int]:
    """Of numbers on which each student group's ranks already agree."""
    if _student.group is None:
        return numbers
    dist.all_reduce(tensor := torch.tensor(numbers), dist.ReduceOp.MAX)
    return tensor.tolist()


class PendingSums:
    """One all-reduce among the hosts, which runs in the background. Every rank of the job must begin it."""

    def __init__(self, over_group: Sequence[int], over_job: Sequence[int]) -> None:
        self._own = slice(first := _student.number * len(over_group), first + len(over_group))
        self._common = slice(_student.count * len(over_group), None)
        numbers = [0] * self._common.start + list(over_job)
        numbers[self._own] = over_group
        self._sums = torch.tensor(numbers, dtype=torch.int32)
        self._work = dist.all_reduce(self._sums, async_op=True) if world_size() > 1 else None

    def wait(self) -> tuple[list[int], list[int]]:
        if self._work:
            self._work.wait()
        return self._sums[self._own].tolist(), self._sums[self._common].tolist()


def build_mesh(device: torch.device, ranks: range, shard_size: int) -> DeviceMesh:
    global _has_meshes
    _has_meshes = True
    if shard_size == len(ranks):
        return DeviceMesh(device.type, torch.tensor(ranks), mesh_dim_names=("shard",))
    return DeviceMesh(device.type, torch.tensor(ranks).view(-1, shard_size), mesh_dim_names=("replicate", "shard"))


def world_size() -> int:
    """Of the whole job, also within a student group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def group_world_size() -> int:
    return dist.get_world_size(_student.group) if dist.is_initialized() else 1


def group_rank() -> int:
    return dist.get_rank(_student.group) if dist.is_initialized() else 0


def is_main() -> bool:
    return group_rank() == 0


def background_group() -> dist.ProcessGroup | None:
    """For a second thread, whose collectives must not mingle with the step's. Every rank must call it."""
    if _student.group:
        return _student.background
    group: Any = dist.new_group(backend="gloo", group_desc=_BACKGROUND) if group_world_size() > 1 else None
    return group


def collectives_begun() -> int:
    """By this rank's main thread, in all its groups."""
    return sum(collectives_begun_in(group) for group in process_groups() if group.group_desc != _BACKGROUND)


def on_all_ranks(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Each rank's result. A UserError or OSError on any rank is raised on all, so that none is left waiting."""
    if group_world_size() == 1:
        return [action()]
    outcomes: list[Any] = [None] * group_world_size()
    try:
        outcome: Any = action()
    except (UserError, OSError) as error:
        outcome = error
    dist.all_gather_object(outcomes, outcome, group or _student.group)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise mark_shared(outcome, group)
    return outcomes


def on_main_rank(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Every rank calls it, and gets the main rank's result or error."""
    results: list[Any] = on_all_ranks(lambda: action() if is_main() else None, group)
    return results[0]


def on_main_rank_patiently(
    action: Callable[[], T], whole_job: bool = False, given_up: threading.Event | None = None
) -> T:
    """For an action that may take hours and give a large result. Small collectives keep the others from timing out.

    With `whole_job`, every rank of the job calls it, and each student group also waits for the others' main ranks.
    Once the main rank sets `given_up`, the others raise an OSError.
    """
    if (world_size() if whole_job else group_world_size()) == 1:
        return action()
    outcome: list[Any] = [None]
    done = threading.Event()

    def beat() -> None:
        busy = torch.ones(1)
        while busy > 0:
            state = -1 if given_up and given_up.is_set() else is_main() and not done.wait(_BEAT_S)
            dist.all_reduce(busy.fill_(state), group=None if whole_job else _student.group)
        if busy < 0 and not is_main():
            raise OSError("rank 0 has given up; its log names the cause")

    if is_main():
        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[0] = error
        done.set()
        thread.join()
    else:
        beat()
    dist.broadcast_object_list(outcome, group=_student.group, group_src=0, device=torch.device("cpu"))
    if isinstance(outcome[0], Exception):
        raise mark_shared(outcome[0])
    return outcome[0]


def mark_shared(error: Exception, group: dist.ProcessGroup | None = None) -> Exception:
    """Marks an error that the main threads of all ranks raise, after which their process group can be closed."""
    vars(error)["is_on_all_ranks"] = not group and group_world_size() == world_size()
    return error


def is_shared(error: BaseException) -> bool:
    return getattr(error, "is_on_all_ranks", False)


def barrier() -> None:
    all_reduce_sum(torch.zeros(1))


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """In place."""
    if group_world_size() > 1:
        dist.all_reduce(tensor, group=_student.group)
    return tensor


def all_reduce_logsumexp(tensor: Tensor) -> Tensor:
    if group_world_size() == 1:
        return tensor
    largest = tensor.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX, _student.group)
    return largest + all_reduce_sum((tensor - largest).exp()).log()


def all_reduce_over_shards(tensor: Tensor, parameter: Tensor) -> Tensor:
    """In place, over the ranks that together hold one copy of `parameter`."""
    if is_dtensor(parameter) and parameter.device_mesh.size(-1) > 1:
        dist.all_reduce(tensor, group=parameter.device_mesh.get_group("shard"))
    return tensor


def all_gather(tensor: Tensor) -> Tensor:
    if group_world_size() == 1:
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(group_world_size())]
    dist.all_gather(parts, tensor.contiguous(), _student.group)
    return torch.cat(parts)


def all_gather_rows(rows: Tensor) -> Tensor:
    """Like `all_gather`, for any number of rows on each. A rank with none need not know their shape."""
    if group_world_size() == 1:
        return rows
    shapes = on_all_ranks(lambda: tuple(rows.shape))
    padded = rows.new_zeros(max(shapes))
    if len(rows):
        padded[: len(rows)] = rows
    return torch.cat([part[: shape[0]] for part, shape in zip(all_gather(padded[None]), shapes, strict=True)])


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    """Without importing the class, which is slow. Until something else has imported it, no tensor can be one."""
    dtensor_class = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor_class is not None and isinstance(tensor, dtensor_class)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory. Call it with gradients off."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def local_rows(tensor: Tensor) -> range:
    """The rows that this rank holds. A scalar counts as one row."""
    rows = range(len(tensor) if tensor.ndim else 1)
    if not is_dtensor(tensor):
        return rows
    assert tensor.placements[-1].is_shard(0)
    each, place = -(-len(rows) // tensor.device_mesh.size(-1)), tensor.device_mesh.get_local_rank("shard")
    return rows[each * place : each * (place + 1)]


def whole(tensor: Tensor) -> Tensor:
    """All rows of a tensor that is sharded by rows. Every rank must call it."""
    tensor = tensor.detach()
    if not is_dtensor(tensor):
        return tensor
    if not tensor.is_cpu or (shards := tensor.device_mesh.size(-1)) == 1:
        return tensor.full_tensor()
    # gloo's two threads store a collective's name without a lock (seen in torch 2.11 and 2.14). A name of over 15
    # characters lies on the heap, which they then corrupt now and then, and `full_tensor`'s is ALLGATHER_COALESCED.
    mine = torch.zeros(-(-len(tensor) // shards), *tensor.shape[1:], dtype=tensor.dtype)
    mine[: len(local_rows(tensor))] = local(tensor)
    rows = mine.new_empty(shards * len(mine), *mine.shape[1:])
    dist.all_gather(list(rows.chunk(shards)), mine, tensor.device_mesh.get_group("shard"))
    return rows[: len(tensor)]


@torch.no_grad()
def fill_from_whole(target: Tensor, source: Tensor) -> None:
    """Copy this rank's rows of `source` into `target`, without communication."""
    if is_dtensor(target):
        rows = local_rows(target)
        source = source[rows.start : rows.stop]
    local(target).copy_(source)
