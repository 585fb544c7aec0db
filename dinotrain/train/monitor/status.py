"""What the ranks tell each other after a step: stop signals, a failed save or loader, and unreadable images."""

from collections import deque
from collections.abc import Sequence
from signal import Signals
from typing import NamedTuple

from dinotrain.distributed.collectives import PendingSums
from dinotrain.runs.saver import Saver
from dinotrain.train.monitor.bad_images import BadImages
from dinotrain.utils.signals import STOP_SIGNALS, StopRequests


class _SentStatus(NamedTuple):
    step: int
    unreadable: list[str]  # this rank's
    sums: PendingSums


class StatusExchange:
    """The ranks all-reduce their status asynchronously, so that none waits for the slowest before its next step.

    Every rank of the job must call `send`, `before_first_step` and `requested_stop`. All ranks of a student group must
    call `receive` with the same steps.
    """

    def __init__(self, requests: StopRequests, saver: Saver, bad_images: BadImages) -> None:
        self.requests = requests
        self.saver = saver
        self.bad_images = bad_images
        self.loader_has_failed = False  # on any rank of the job
        self._stop: Signals | None = None
        self._pending: deque[_SentStatus] = deque()

    def requested_stop(self) -> Signals | None:
        """The signal to stop for, if any rank has one. This waits for the other ranks, so it is not for every step."""
        sums = PendingSums(over_group=[], over_job=self._signal_flags()).wait()
        return _strongest_signal(sums.over_job)

    def before_first_step(self, loader_has_failed: bool) -> Signals | None:
        """Find out whether any rank's loader has already failed, and return the signal to stop for."""
        sums = PendingSums(over_group=[], over_job=[loader_has_failed]).wait()
        self.loader_has_failed = sums.over_job[0] > 0
        return self.requested_stop()

    def send(self, step: int, unreadable: list[str], loader_has_failed: bool) -> None:
        sums = PendingSums(
            over_group=[len(unreadable), self.saver.has_failed],
            over_job=[loader_has_failed, *self._signal_flags()],
        )
        self._pending.append(_SentStatus(step, unreadable, sums))

    def receive(self, step: int) -> Signals | None:
        """Wait for the status of all steps up to `step`. Returns the signal to stop for, if a rank had one by then."""
        while self._pending and self._pending[0].step <= step:
            sent = self._pending.popleft()
            sums = sent.sums.wait()
            unreadable_count, failed_saves = sums.over_group
            failed_loaders, *signal_counts = sums.over_job
            if failed_saves:
                self.saver.wait()  # raises the save's error, on all ranks at once
            self.bad_images.add(sent.step, sent.unreadable, unreadable_count)
            self._stop = _strongest_signal(signal_counts)
            self.loader_has_failed = failed_loaders > 0
        return self._stop

    def _signal_flags(self) -> list[bool]:
        return [self.requests.has(number) for number in STOP_SIGNALS]


def _strongest_signal(counts: Sequence[int]) -> Signals | None:
    """`counts` are the numbers of ranks that got each of STOP_SIGNALS, in which the later signals take precedence."""
    received = [number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count]
    return received[-1] if received else None
