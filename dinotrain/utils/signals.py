"""The signals that ask a run to stop. They only leave a note, so that all ranks can finish the step and save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from dinotrain.utils.terminal import pipe_is_closed

TIME_LIMIT = signal.SIGUSR2  # what a launched job asks SLURM to send shortly before its limit
TIME_LIMITS = (TIME_LIMIT, signal.SIGUSR1, signal.SIGXCPU)  # and what other scripts and schedulers send
FROM_TERMINAL = (signal.SIGPIPE, signal.SIGHUP, signal.SIGQUIT, signal.SIGINT)  # no SIGKILL follows these
# If ranks got different ones, the later in this list counts: a wish to end beats a wish to be requeued.
STOP_SIGNALS = (*TIME_LIMITS, signal.SIGTERM, *FROM_TERMINAL)
RESUMABLE = ("train", "pack", "embed", "curate")  # the commands that go on from what they had saved


def attempts_before() -> int:
    """How often SLURM has requeued this job."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def heeded_signals() -> list[signal.Signals]:
    """Not SIGHUP under `nohup`; and not SIGPIPE, which any closed socket may cause too."""
    is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if number not in [signal.SIGPIPE, *[signal.SIGHUP] * is_detached]]


class StopRequests:
    def __init__(self) -> None:
        self.received: set[int] = set()
        self.file: Path | None = None  # `dinotrain stop` makes it, from any host; it counts as a Ctrl-C

    def has(self, number: int) -> bool:
        if number == signal.SIGPIPE:
            return pipe_is_closed()
        return number in self.received or (number == signal.SIGINT and self.file is not None and self.file.exists())

    def note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.received.add(number)

    def listen(self) -> None:
        for number in heeded_signals():
            signal.signal(number, self.note)

    @contextmanager
    def listening(self) -> Iterator[None]:
        before, done = {}, threading.Event()
        # Within `deaf_children` a signal needs another thread to arrive in, or a second Ctrl-C would have to wait.
        threading.Thread(target=done.wait, daemon=True).start()
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            before = {number: signal.getsignal(number) for number in heeded_signals()}
            self.listen()
        try:
            yield
        finally:
            done.set()
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def deaf_children() -> Iterator[None]:
    """Processes started within never get a stop signal, which a terminal or SLURM sends to a rank's helpers too."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
