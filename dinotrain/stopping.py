"""The signals that ask a run to stop. They only leave a note, so that all ranks can finish the step and save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

TIME_LIMIT = signal.SIGUSR2  # what a launched job asks SLURM to send shortly before its limit
# If ranks got different ones, the later in this list counts: a wish to end beats a wish to be requeued.
STOP_SIGNALS = (TIME_LIMIT, signal.SIGTERM, signal.SIGINT)
RESUMABLE = ("train", "pack", "embed", "curate")  # the commands that go on from what they had saved


def attempts_before() -> int:
    """How often SLURM has requeued this job."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


class StopRequests:
    def __init__(self) -> None:
        self.received: set[int] = set()
        self.file: Path | None = None  # `dinotrain stop` makes it, from any host; it counts as a Ctrl-C

    def has(self, number: int) -> bool:
        return number in self.received or (number == signal.SIGINT and self.file is not None and self.file.exists())

    def note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.received.add(number)

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self.note)

    @contextmanager
    def listening(self) -> Iterator[None]:
        before, done = {}, threading.Event()
        # Within `deaf_children` a signal needs another thread to arrive in, or a second Ctrl-C would have to wait.
        threading.Thread(target=done.wait, daemon=True).start()
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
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
