"""Keeps a step's batches in hand, so that a run whose loader fails or hangs can still stop together and save."""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import RawBatch
from dinotrain.data.loader import Workers, step_batches
from dinotrain.data.sources.base import Source
from dinotrain.distributed.collectives import world_size
from dinotrain.errors import UserError
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.signals import STOP_SIGNALS, StopRequests

_SHARE_OF_TIMEOUT = 0.9  # the other ranks' watchdogs must not end the job first
_WAIT_AFTER_SIGNAL_S = 3


def impatient(workers: Workers, config: Config, requests: StopRequests) -> Workers:
    """The same workers, but a wait for them ends with the timeout, or soon after a stop signal."""

    def while_waiting(seconds: float) -> None:
        if seconds >= _SHARE_OF_TIMEOUT * config.health.timeout_s:
            raise OSError(f"no batch came for {seconds:.0f} s (health.timeout_s): the storage or a loader worker hangs")
        if seconds >= _WAIT_AFTER_SIGNAL_S and any(map(requests.has, STOP_SIGNALS)):
            raise InterruptedError("told to stop while waiting for a batch")

    return replace(workers, while_waiting=while_waiting)


def interruptible(workers: Workers, requests: StopRequests) -> Workers:
    """The same workers, but no batch follows a stop signal."""

    def before_each() -> None:
        if any(map(requests.has, STOP_SIGNALS)):
            raise InterruptedError("told to stop")

    return replace(workers, before_each=before_each)


class Feed:
    """After a failure it still yields the steps that the ranks need to hear of it."""

    def __init__(self, config: Config, source: Source, steps: range, runtime: Runtime, requests: StopRequests) -> None:
        self.error: UserError | OSError | None = None
        self._loader: Generator[list[RawBatch], None, None] = step_batches(
            config, source, steps, runtime.world, impatient(runtime.workers, config, requests)
        )
        self._ready: deque[list[RawBatch]] = deque()
        self._ahead = 1 if world_size() == 1 else 2  # the news of several ranks comes a step late

    def start(self) -> None:
        self._fill(self._ahead)

    def __iter__(self) -> Iterator[list[RawBatch]]:
        while self._ready:
            self._fill(self._ahead + 1)
            yield self._ready.popleft()

    def close(self) -> None:
        self._loader.close()

    def _fill(self, steps: int) -> None:
        try:
            while len(self._ready) < steps and (batches := next(self._loader, None)):
                self._ready.append(batches)
        except (UserError, OSError) as error:
            self.error = error
