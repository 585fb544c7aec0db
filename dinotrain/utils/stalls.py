"""Watches long waits. A heartbeat tells the user about a slow call, and a watchdog ends a process whose call hangs."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dinotrain.utils.host import host_name

BEAT_S = 60.0
POLLS_PER_TIMEOUT = 20
SECONDS_TO_REPORT = 30  # after a stall, the process exits even if reporting the stall hangs too
_watchdog_paused = threading.Event()


class Stall(NamedTuple):
    cause: str
    hosts: list[str]  # the hosts that are to blame, if any


OnStall = Callable[[Stall], None]


@contextmanager
def heartbeat(activity: str, show: Callable[[str], None]) -> Iterator[None]:
    """Shows a line such as "still compiling, after 60 s" at intervals, until the block ends."""
    done = threading.Event()
    started = time.monotonic()

    def beat() -> None:
        while not done.wait(BEAT_S):
            show(f"still {activity}, after {time.monotonic() - started:.0f} s")

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def stall_watchdog(timeout_s: float, on_stall: OnStall = lambda stall: None) -> Iterator[None]:
    """Ends the process if the calling thread uses no CPU time for `timeout_s`, as happens when storage hangs.

    The block as a whole may take any time. It must not contain collectives, in which a thread waits for other ranks.
    """
    done = threading.Event()
    thread_id = threading.get_ident()
    cpu_clock = time.pthread_getcpuclockid(thread_id)

    def watch() -> None:
        last_cpu_ns = -1
        idle_polls = 0
        while idle_polls < POLLS_PER_TIMEOUT:
            if done.wait(timeout_s / POLLS_PER_TIMEOUT):
                return
            cpu_ns = time.clock_gettime_ns(cpu_clock)
            if cpu_ns == last_cpu_ns and not _watchdog_paused.is_set():
                idle_polls += 1
            else:
                idle_polls = 0
            last_cpu_ns = cpu_ns
        _report_and_exit(thread_id, timeout_s, on_stall)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def unwatched() -> Iterator[None]:
    """Pauses the watchdog. This is for a download, which runs in other threads and has timeouts already."""
    _watchdog_paused.set()
    try:
        yield
    finally:
        _watchdog_paused.clear()


def _report_and_exit(thread_id: int, timeout_s: float, on_stall: OnStall) -> None:
    faulthandler.dump_traceback_later(SECONDS_TO_REPORT, exit=True, file=sys.__stderr__ or 2)
    cause = f"no progress for {timeout_s:g} s (health.timeout_s), so suspect the storage: {_waiting_place(thread_id)}"
    print(f"dinotrain: {cause}", file=sys.stderr, flush=True)
    with suppress(OSError):
        on_stall(Stall(cause, []))
    os._exit(1)


def _waiting_place(thread_id: int) -> str:
    """Names the innermost three of our functions on the thread's stack.

    No source file is read, because the storage that holds the source may be what hangs.
    """
    package = str(Path(__file__).parents[1])
    stack = traceback.walk_stack(sys._current_frames()[thread_id])
    functions = [frame.f_code.co_name for frame, _ in stack if frame.f_code.co_filename.startswith(package)]
    return f"{host_name()} waits in {' < '.join(functions[:3])}"
