"""Pools of worker processes and threads on one machine."""

import ctypes
import gc
import math
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from dinotrain.utils.forking import RetryingForkContext

Item = TypeVar("Item")
Result = TypeVar("Result")
_PR_SET_PDEATHSIG = 1  # from prctl.h
_worker_function: Callable[[Any], Any]  # set in each worker process


def in_processes(work: Callable[[Item], Result], items: Sequence[Item], workers: int | None) -> Iterator[Result]:
    """`map(work, items)` in forked processes. They inherit `work` without pickling, so it may hold large data."""
    workers = min(workers or len(os.sched_getaffinity(0)), len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    earlier_children = set(multiprocessing.active_children())
    context = RetryingForkContext()
    with ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(work,)) as pool:
        try:
            yield from pool.map(_call_worker_function, items)
        except BrokenProcessPool as error:
            raise OSError("a worker was killed, perhaps for lack of memory; try fewer with workers=N") from error
        finally:
            # After an error or Ctrl-C, the pool would otherwise wait for results that nobody wants.
            for process in set(multiprocessing.active_children()) - earlier_children:
                process.kill()


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = work
    collect_own_garbage()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()  # an orphaned worker would go on writing files


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)


def collect_own_garbage() -> None:
    """Stops a forked worker from collecting the objects that it inherited, and lets it collect new objects.

    The worker has no CUDA context, so freeing an inherited GPU tensor would abort it.
    """
    gc.freeze()
    gc.enable()


def die_with_parent() -> None:
    """Asks Linux to kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], threads: int = 32) -> list[Result]:
    """`map(work, items)` in threads, for many small requests to storage with a high latency."""
    # Each thread takes one slice, because a future for each of millions of items would be slow.
    items_per_thread = max(math.ceil(len(items) / threads), 1)

    def work_on_slice(start: int) -> list[Result]:
        return [work(item) for item in items[start : start + items_per_thread]]

    results: list[Result] = []
    with ThreadPoolExecutor(threads) as pool:
        for slice_results in pool.map(work_on_slice, range(0, len(items), items_per_thread)):
            results += slice_results
    return results


class DaemonThreads:
    """A thread pool for calls that may never return, such as reads from storage that hangs.

    A ThreadPoolExecutor would keep the process from exiting until all of its calls had returned.
    """

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._count = count
        for _ in range(count):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, function, arguments))
        return future

    def close(self) -> None:
        """Ends each thread once the submitted calls are done, without waiting for that."""
        for _ in range(self._count):
            self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            _run_call(*call)
            del call  # an idle thread must not keep a batch alive


def _run_call(future: Future[Result], function: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)
