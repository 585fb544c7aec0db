"""Starts and ends the job's process group, and builds the device meshes that live as long as it does."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.distributed.calls import is_raised_on_all_ranks
from dinotrain.distributed.ranks import World
from dinotrain.utils.host import raise_open_file_limit
from dinotrain.utils.network_interfaces import address_for_peers, interface_with
from dinotrain.utils.stalls import heartbeat
from dinotrain.utils.torch_internals import default_timeout, forget_meshes, process_groups, set_default_group

_TIMEOUT_MARGIN_S = 60  # lets the watchdog report a stall first, since it can name the rank

_store: dist.Store | None = None  # opened once for each process
_rendezvous_numbers = itertools.count()
_has_meshes = False


@contextmanager
def process_group(world: World, device: torch.device, timeout_s: float = 900) -> Iterator[None]:
    """Connect all ranks while the block runs. A process group that the caller has started is left as it was."""
    raise_open_file_limit()
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the number of collectives that the flight recorder keeps
    timeout = timedelta(seconds=timeout_s + _TIMEOUT_MARGIN_S)
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"

    open_group = _group_beside_callers if dist.is_initialized() else _first_group
    with default_timeout(timeout), open_group(world, backend, timeout) as destroy:
        try:
            yield
        except BaseException as error:
            # With other ranks still inside a collective, `destroy` could block, and the error would never show.
            if world.size == 1 or is_raised_on_all_ranks(error):
                destroy()
            raise
        destroy()


def build_mesh(device: torch.device, ranks: range, shard_size: int) -> DeviceMesh:
    """A mesh for FSDP, in which each `shard_size` neighbouring ranks together hold one copy of the weights."""
    global _has_meshes
    _has_meshes = True
    if shard_size == len(ranks):
        return DeviceMesh(device.type, torch.tensor(ranks), mesh_dim_names=("shard",))
    return DeviceMesh(device.type, torch.tensor(ranks).view(-1, shard_size), mesh_dim_names=("replicate", "shard"))


@contextmanager
def _first_group(world: World, backend: str, timeout: timedelta) -> Iterator[Callable[[], None]]:
    """Start the default process group, and yield the function that destroys it."""
    with heartbeat(f"waiting for all {world.size} ranks to join", partial(_show_once_per_machine, world)):
        store = _rendezvous(world, timeout)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    try:
        yield dist.destroy_process_group
    finally:
        _forget_meshes()


@contextmanager
def _group_beside_callers(world: World, backend: str, timeout: timedelta) -> Iterator[Callable[[], None]]:
    """Make a new group over the caller's ranks the default, because the caller's may lack a back end for the CPU.

    Yields the function that destroys every group made since.
    """
    callers_default = dist.group.WORLD
    callers_groups = process_groups()
    set_default_group(dist.new_group(backend=backend, timeout=timeout))

    def destroy() -> None:
        set_default_group(callers_default)
        for group in process_groups():
            if group not in callers_groups:
                dist.destroy_process_group(group)

    try:
        yield destroy
    finally:
        set_default_group(callers_default)
        _forget_meshes()


def _rendezvous(world: World, timeout: timedelta) -> dist.Store:
    """Return the store through which the ranks find each other, and tell gloo which network interface to use.

    Left to itself, gloo would bind to the host name's address, which on Debian is often 127.0.1.1.
    """
    global _store
    if world.size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return dist.HashStore()
    # Rank 0 may host the store. If it opened a second one, another rank could still reach the first.
    if _store is None:
        _store, _, _ = next(dist.rendezvous("env://", world.rank, world.size, timeout=timeout))
    _store.set_timeout(timeout)
    store = dist.PrefixStore(f"dinotrain/{next(_rendezvous_numbers)}", _store)  # torchrun may use the same store
    # All ranks exchange addresses even if the user has named the interface, which may be so on some nodes only.
    address = address_for_peers(store, world.rank, world.size, os.environ["MASTER_ADDR"])
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = interface_with(address)
    return store


def _show_once_per_machine(world: World, line: str) -> None:
    if world.local_rank == 0:
        print(f"dinotrain: {line}", file=sys.stderr, flush=True)


def _forget_meshes() -> None:
    global _has_meshes
    if _has_meshes:  # otherwise `forget_meshes` would import the whole compiler for nothing
        forget_meshes()
    _has_meshes = False
