"""Makes one rank's failure to read known to all, so that they can still save together."""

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
    """Raised on all ranks. `hosts` are those to blame, and none if the storage has failed for most."""

    def __init__(self, cause: str, hosts: list[str]) -> None:
        super().__init__(cause)
        self.hosts = hosts


def shared_failure(own: UserError | OSError | None, comfort: str = "", all_tried: bool = True) -> Exception:
    """Every rank calls it, once any has failed. Unless all tried the storage, an outage is no host's fault."""
    outcomes = on_all_ranks(lambda: (host_name(), own))
    errors = [(host, error) for host, error in outcomes if error]
    for _, error in errors:
        if isinstance(error, UserError):
            return UserError(f"{error}{comfort}")
    failed, hosts = {host for host, _ in errors}, {host for host, _ in outcomes}
    cause = str(errors[0][1]) if errors else "another student's loader has failed"
    place = f"on {errors[0][0]}, " if errors and len(hosts) > 1 else ""
    is_outage = any(isinstance(error, DataOutage) for _, error in errors)
    blames = 2 * len(failed) <= len(hosts) and (all_tried or not is_outage)
    return LoaderFailure(f"{place}{cause}{comfort}", sorted(failed) if blames else [])


def read_together(batches: Generator[Batch, None, None]) -> Iterator[Batch]:
    """Every rank must have as many. If one cannot read its next, all raise before any enters the model."""
    if group_world_size() == 1:
        yield from batches
        return
    with closing(batches):
        while True:
            batch, failure = None, None
            try:
                batch = next(batches, None)
            except (UserError, OSError) as error:
                failure = error
            # Also a sign of life for the watchdog, which unsharded weights would not give.
            if all_reduce_sum(torch.tensor([float(failure is not None)])):
                raise mark_shared(shared_failure(failure, all_tried=False))  # some batches are only padding
            if batch is None:
                return
            yield batch
