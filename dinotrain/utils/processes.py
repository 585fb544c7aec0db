"""Long jobs on one machine: a pool of processes, and a progress bar that also suits a log file."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")
_PR_SET_PDEATHSIG = 1  # from prctl.h
_work: Callable[[Any], Any]


def progress(
    items: Iterable[Item], what: str, unit: str, total: int | None = None, show: bool = True
) -> Iterator[Item]:
    pause = 0.2 if sys.stderr.isatty() else 60
    yield from tqdm(items, what, total, unit=unit, delay=pause, mininterval=pause, maxinterval=60, disable=not show)


def in_processes(work: Callable[[Item], Result], items: Sequence[Item], workers: int | None) -> Iterator[Result]:
    """`map(work, items)`. The processes inherit `work`, so it may hold something large."""
    workers = min(workers or len(os.sched_getaffinity(0)), len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,)) as pool:
        try:
            yield from pool.map(_call, items)
        except BrokenProcessPool as error:
            raise OSError("a worker was killed, perhaps for lack of memory; try fewer with workers=N") from error
        finally:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()  # after an error or Ctrl-C, what they are working on is not wanted


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], threads: int = 32) -> list[Result]:
    """`map(work, items)` for many small requests to storage that may be slow to answer."""
    each = -(-len(items) // threads) or 1
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(lambda first: list(map(work, items[first : first + each])), range(0, len(items), each))
        return [result for part in parts for result in part]


def collect_own_garbage() -> None:
    """For a forked worker. It must not free what it inherits: without a CUDA context, freeing a GPU tensor aborts."""
    gc.freeze()
    gc.enable()


def return_freed_memory() -> None:
    """glibc keeps freed tensors that lie below a live one, and after many blocks those add up to gigabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    collect_own_garbage()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()  # an orphan would go on writing


def _call(item: Any) -> Any:
    return _work(item)
