"""What the hosts tell each other after a step: stop signals, a failed save or loader, and unreadable images."""

import signal
from collections import deque
from collections.abc import Callable

from dinotrain.distributed.collectives import PendingSums
from dinotrain.runs.saver import Saver
from dinotrain.utils.signals import STOP_SIGNALS, StopRequests


class Agreement:
    """The all-reduce runs behind the next step, so that no host waits for the slowest one before launching that."""

    def __init__(
        self, requests: StopRequests, saver: Saver, note_unreadable: Callable[[int, list[str], int], None]
    ) -> None:
        self.requests, self.saver, self.note_unreadable = requests, saver, note_unreadable
        self._pending: deque[tuple[int, list[str], PendingSums]] = deque()
        self._stop: signal.Signals | None = None
        self.loader_has_failed = False  # on any rank of the job

    def before_first_step(self, loader_has_failed: bool) -> signal.Signals | None:
        """Every rank of the job calls it, and waits for the others."""
        self.loader_has_failed = bool(PendingSums([], [loader_has_failed]).wait()[1][0])
        return requested_stop(self.requests)

    def begin(self, step: int, unreadable: list[str], loader_has_failed: bool = False) -> None:
        """Every rank of the job calls it after each step."""
        news = [loader_has_failed, *map(self.requests.has, STOP_SIGNALS)]
        sums = PendingSums([len(unreadable), self.saver.has_failed], news)
        self._pending.append((step, unreadable, sums))

    def wait(self, step: int) -> signal.Signals | None:
        """The signal to stop for, if any rank had one by the end of `step`. A student group's ranks call it alike."""
        while self._pending and self._pending[0][0] <= step:
            number, own, sums = self._pending.popleft()
            (unreadable, failed), (loaders_failed, *received) = sums.wait()
            if failed:
                self.saver.wait()  # it raises, on all ranks at once
            self.note_unreadable(number, own, unreadable)
            self._stop, self.loader_has_failed = _strongest(received), bool(loaders_failed)
        return self._stop


def requested_stop(requests: StopRequests) -> signal.Signals | None:
    """Before the first step. Every rank of the job calls it, and waits for the others."""
    return _strongest(PendingSums([], [requests.has(one) for one in STOP_SIGNALS]).wait()[1])


def _strongest(counts: list[int]) -> signal.Signals | None:
    """`counts` are the numbers of ranks that got each of STOP_SIGNALS."""
    stops = [number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count]
    return stops[-1] if stops else None
