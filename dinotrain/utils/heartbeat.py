"""Tells the user that a long, silent wait is still going on."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

BEAT_S = 60.0


@contextmanager
def heartbeat(activity: str, show: Callable[[str], None]) -> Iterator[None]:
    """`activity` follows the word "still"."""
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
