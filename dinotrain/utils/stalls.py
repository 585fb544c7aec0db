"""Ends a process that waits for ever in one call, as on storage that hangs."""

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

POLLS_PER_TIMEOUT = 20
SECONDS_TO_REPORT = 30
_waits_on_purpose = threading.Event()


class Stall(NamedTuple):
    cause: str
    hosts: list[str]  # that are to blame


OnStall = Callable[[Stall], None]


@contextmanager
def watching_alone(timeout_s: float, on_stall: OnStall = lambda stall: None) -> Iterator[None]:
    """For work without collectives. It may take any time, as long as the calling thread gets to run now and then."""
    done, thread = threading.Event(), threading.get_ident()
    clock = time.pthread_getcpuclockid(thread)

    def watch() -> None:
        used, quiet_polls = -1, 0
        while quiet_polls < POLLS_PER_TIMEOUT:
            if done.wait(timeout_s / POLLS_PER_TIMEOUT):
                return
            before, used = used, time.clock_gettime_ns(clock)
            quiet_polls = quiet_polls + 1 if used == before and not _waits_on_purpose.is_set() else 0
        faulthandler.dump_traceback_later(SECONDS_TO_REPORT, exit=True, file=sys.__stderr__ or 2)
        cause = f"no progress for {timeout_s:g} s (health.timeout_s), so suspect the storage: {_waiting_place(thread)}"
        print(f"dinotrain: {cause}", file=sys.stderr, flush=True)
        with suppress(OSError):
            on_stall(Stall(cause, []))
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _waiting_place(thread: int) -> str:
    """The innermost of our own functions. Their source is not read, since its storage may be what hangs."""
    package, frames = str(Path(__file__).parents[1]), traceback.walk_stack(sys._current_frames()[thread])
    codes = [frame.f_code for frame, _ in frames if frame.f_code.co_filename.startswith(package)]
    return f"{host_name()} waits in {' < '.join(code.co_name for code in codes[:3])}"


@contextmanager
def unwatched() -> Iterator[None]:
    """For a download, which has timeouts of its own, and in which other threads do the work."""
    _waits_on_purpose.set()
    try:
        yield
    finally:
        _waits_on_purpose.clear()
