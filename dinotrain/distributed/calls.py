"""Calls a Python function on one rank or on all, and gives every rank the result or the error.

A UserError or OSError on any rank is raised on all of them, so that none is left waiting in a collective.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dinotrain.distributed.ranks import group_world_size, is_main, student_ranks, world_size
from dinotrain.errors import UserError

T = TypeVar("T")

_KEEP_ALIVE_S = 1
# What a rank adds to the all-reduce of `_keep_alive`.
_BUSY = 1
_IDLE = 0
_GIVEN_UP = -1


def on_all_ranks(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Run `action` on every rank, and return all results in the order of the ranks."""
    if group_world_size() == 1:
        return [action()]
    outcomes: list[Any] = [None] * group_world_size()
    dist.all_gather_object(outcomes, _result_or_error(action), group or student_ranks().group)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise mark_shared(outcome, group)
    return outcomes


def on_main_rank(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Run `action` on the main rank. Every rank must call this, and gets the result."""
    results: list[Any] = on_all_ranks(lambda: action() if is_main() else None, group)
    return results[0]


def on_main_rank_patiently(
    action: Callable[[], T], whole_job: bool = False, given_up: threading.Event | None = None
) -> T:
    """Like `on_main_rank`, for an action that may take hours and give a large result.

    With `whole_job`, every rank of the job calls this, and each student group also waits for the others' main ranks.
    Once the main rank sets `given_up`, the other ranks raise an OSError.
    """
    rank_count = world_size() if whole_job else group_world_size()
    if rank_count == 1:
        return action()

    waiting_group = None if whole_job else student_ranks().group
    done = threading.Event()
    outcome: list[Any] = [None]
    if is_main():
        thread = threading.Thread(target=_keep_alive, args=(waiting_group, done, given_up), daemon=True)
        thread.start()
        outcome[0] = _result_or_error(action)
        done.set()
        thread.join()
    else:
        _keep_alive(waiting_group, done, given_up)

    dist.broadcast_object_list(outcome, group=student_ranks().group, group_src=0, device=torch.device("cpu"))
    if isinstance(outcome[0], Exception):
        raise mark_shared(outcome[0])
    return outcome[0]


def mark_shared(error: Exception, group: dist.ProcessGroup | None = None) -> Exception:
    """Mark an error that the main threads of all ranks raise, after which their process group can safely be closed.

    The mark does not hold for an error of a background `group`, or of one student group among several.
    """
    vars(error)["is_on_all_ranks"] = not group and group_world_size() == world_size()
    return error


def is_raised_on_all_ranks(error: BaseException) -> bool:
    return getattr(error, "is_on_all_ranks", False)


def _result_or_error(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except (UserError, OSError) as error:
        return error


def _keep_alive(group: dist.ProcessGroup | None, done: threading.Event, given_up: threading.Event | None) -> None:
    """Repeat a small all-reduce while a main rank is busy, so that no waiting rank runs into the timeout."""
    total = torch.ones(1)
    while total > 0:
        if given_up is not None and given_up.is_set():
            status = _GIVEN_UP
        elif is_main() and not done.wait(_KEEP_ALIVE_S):
            status = _BUSY
        else:
            status = _IDLE
        dist.all_reduce(total.fill_(status), group=group)
    if total < 0 and not is_main():
        raise OSError("rank 0 has given up; its log names the cause")
