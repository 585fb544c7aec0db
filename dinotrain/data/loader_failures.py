"""Tells all ranks when one rank's loader has failed, so that they can still save a checkpoint together."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TypeVar

import torch

from dinotrain.distributed.calls import mark_shared, on_all_ranks
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import group_world_size
from dinotrain.errors import DataOutage, UserError
from dinotrain.utils.host import host_name

Batch = TypeVar("Batch")


class LoaderFailure(OSError):
    """Raised on all ranks. `hosts` are to blame. The list is empty if the storage seems to be at fault."""

    def __init__(self, cause: str, hosts: list[str]) -> None:
        super().__init__(cause)
        self.hosts = hosts


def shared_failure(local_error: UserError | OSError | None, suffix: str = "", all_tried: bool = True) -> Exception:
    """The error for every rank to raise. All ranks must call this once any has failed.

    `suffix` is appended to the message.
    `all_tried` says that every rank tried to read. If not, an outage blames no host.
    """
    outcomes = on_all_ranks(lambda: (host_name(), local_error))
    failures = [(host, error) for host, error in outcomes if error]
    if not failures:
        return LoaderFailure(f"another student's loader has failed{suffix}", [])
    for _, error in failures:
        if isinstance(error, UserError):
            return UserError(f"{error}{suffix}")

    hosts = {host for host, _ in outcomes}
    first_host, first_error = failures[0]
    place = f"on {first_host}, " if len(hosts) > 1 else ""
    failed_hosts = {host for host, _ in failures}
    is_outage = any(isinstance(error, DataOutage) for _, error in failures)
    is_storage_at_fault = 2 * len(failed_hosts) > len(hosts) or (is_outage and not all_tried)
    return LoaderFailure(f"{place}{first_error}{suffix}", [] if is_storage_at_fault else sorted(failed_hosts))


def read_together(batches: Generator[Batch, None, None]) -> Iterator[Batch]:
    """Yields `batches`, of which every rank must have as many. If one rank fails to read, all ranks raise."""
    if group_world_size() == 1:
        yield from batches
        return
    with closing(batches):
        while True:
            batch = None
            failure = None
            try:
                batch = next(batches, None)
            except (UserError, OSError) as error:
                failure = error
            # This collective also shows the watchdog progress. With unsharded weights there would be no other.
            if all_reduce_sum(torch.tensor([float(failure is not None)])):
                raise mark_shared(shared_failure(failure, all_tried=False))  # some batches are only padding
            if batch is None:
                return
            yield batch
