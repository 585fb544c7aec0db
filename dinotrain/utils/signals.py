"""The signals that ask a run to stop. Handlers only record them, so that all ranks can finish the step and save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from dinotrain.utils.terminal import pipe_is_closed

# A launched job asks SLURM to send this signal shortly before its time limit.
TIME_LIMIT = signal.SIGUSR2
# Other scripts and schedulers announce a time limit with SIGUSR1 or SIGXCPU.
TIME_LIMITS = (TIME_LIMIT, signal.SIGUSR1, signal.SIGXCPU)
# No SIGKILL follows these signals, so the save has no deadline.
FROM_TERMINAL = (signal.SIGPIPE, signal.SIGHUP, signal.SIGQUIT, signal.SIGINT)
# If ranks receive different signals, the last in this list counts: a request to end beats a request to requeue.
STOP_SIGNALS = (*TIME_LIMITS, signal.SIGTERM, *FROM_TERMINAL)
# The commands that resume from their saved work after a stop.
RESUMABLE = ("train", "pack", "embed", "curate")


def attempts_before() -> int:
    """How often SLURM has requeued this job."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def handled_signals() -> list[signal.Signals]:
    """The stop signals that get a handler."""
    unhandled = [signal.SIGPIPE]  # any closed socket may cause it, so a closed output is detected by its write error
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # the process runs under `nohup`
        unhandled.append(signal.SIGHUP)
    return [number for number in STOP_SIGNALS if number not in unhandled]


class StopRequests:
    """Records the stop signals that this process has received."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        # `dinotrain stop` creates this file, from any host. Its existence counts as a Ctrl-C.
        self.file: Path | None = None

    def has(self, number: int) -> bool:
        """Whether this signal, or a request that counts as this signal, has arrived."""
        if number == signal.SIGPIPE:
            return pipe_is_closed()
        if number in self.received:
            return True
        return number == signal.SIGINT and self.file is not None and self.file.exists()

    def listen(self) -> None:
        """Installs the signal handlers for the rest of the process's life."""
        for number in handled_signals():
            signal.signal(number, self._handle)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Installs the signal handlers within the block."""
        # While the main thread blocks the stop signals to start a child, Linux delivers them to this idle thread.
        # Without it, a second Ctrl-C would have to wait.
        done = threading.Event()
        threading.Thread(target=done.wait, daemon=True).start()
        earlier_handlers = {}
        if threading.current_thread() is threading.main_thread():  # only the main thread may install handlers
            earlier_handlers = {number: signal.getsignal(number) for number in handled_signals()}
            self.listen()
        try:
            yield
        finally:
            done.set()
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.received.add(number)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Blocks the stop signals for all processes that are started within the block.

    A terminal or SLURM sends a signal to a rank's child processes too, and the rank needs them to finish its step.
    """
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
