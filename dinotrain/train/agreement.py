"""What the hosts tell each other after a step: stop signals, a failed save, and unreadable images."""

import signal
from collections import deque
from collections.abc import Callable

from dinotrain.distributed import PendingSums
from dinotrain.runs.saver import Saver
from dinotrain.stopping import STOP_SIGNALS, StopRequests


class Agreement:
    """The all-reduce runs behind the next step, so that no host waits for the slowest one before launching that."""

    def __init__(
        self, requests: StopRequests, saver: Saver, note_unreadable: Callable[[int, list[str], int], None]
    ) -> None:
        self.requests, self.saver, self.note_unreadable = requests, saver, note_unreadable
        self._pending: deque[tuple[int, list[str], PendingSums]] = deque()
        self._stop: signal.Signals | None = None

    def begin(self, step: int, unreadable: list[str]) -> None:
        """Every rank of the job calls it after each step."""
        sums = PendingSums([len(unreadable), self.saver.has_failed], [self.requests.has(one) for one in STOP_SIGNALS])
        self._pending.append((step, unreadable, sums))

    def wait(self, step: int) -> signal.Signals | None:
        """The signal to stop for, if any rank had one by the end of `step`. A team's ranks call it alike."""
        while self._pending and self._pending[0][0] <= step:
            number, own, sums = self._pending.popleft()
            (unreadable, failed), received = sums.wait()
            if failed:
                self.saver.wait()  # it raises, on all ranks at once
            self.note_unreadable(number, own, unreadable)
            self._stop = _strongest(received)
        return self._stop


def requested_stop(requests: StopRequests) -> signal.Signals | None:
    """Before the first step. Every rank of the job calls it, and waits for the others."""
    return _strongest(PendingSums([], [requests.has(one) for one in STOP_SIGNALS]).wait()[1])


def _strongest(counts: list[int]) -> signal.Signals | None:
    """`counts` are the numbers of ranks that got each of STOP_SIGNALS."""
    stops = [number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count]
    return stops[-1] if stops else None
