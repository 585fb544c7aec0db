"""Feeds the trainer with each step's batches, and keeps a failing or hanging loader from costing the run its state."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch, RawBatch, finish_batch
from dinotrain.data.loader import Workers, step_batches
from dinotrain.data.sampling.progress import DataProgress
from dinotrain.distributed.ranks import world_size
from dinotrain.errors import UserError
from dinotrain.train.distill.shared_teacher import SharedTeacher
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.signals import STOP_SIGNALS, StopRequests

_SHARE_OF_TIMEOUT = 0.9  # the loader must give up before the other ranks' watchdogs end the job
_WAIT_AFTER_SIGNAL_S = 3


class Feed:
    """Iterates over the steps' micro-batches, and always holds the next step or two in reserve.

    If the loader fails, the feed stores the error and yields its reserve. During those steps all ranks learn of the
    failure, so they can stop on the same step and save a checkpoint.
    """

    def __init__(self, loader: Generator[list[RawBatch], None, None]) -> None:
        self.error: UserError | OSError | None = None
        self._loader = loader
        self._ready: deque[list[RawBatch]] = deque()
        self._reserve = 1 if world_size() == 1 else 2  # other ranks learn of a failure one step late

    def start(self) -> None:
        self._fill(self._reserve)

    def __iter__(self) -> Iterator[list[RawBatch]]:
        while self._ready:
            self._fill(self._reserve + 1)
            yield self._ready.popleft()

    def close(self) -> None:
        self._loader.close()

    def _fill(self, steps: int) -> None:
        try:
            while len(self._ready) < steps:
                batches = next(self._loader, None)
                if not batches:
                    break
                self._ready.append(batches)
        except (UserError, OSError) as error:
            self.error = error


@dataclass
class TrainData:
    config: Config
    runtime: Runtime
    progress: DataProgress  # the images, and how far the run has come in them
    requests: StopRequests  # a stop request ends a wait for the loader
    shared_teacher: SharedTeacher | None = None  # it loads crops for itself

    def __len__(self) -> int:
        """The number of images in an epoch."""
        return len(self.progress.feed)

    @contextmanager
    def reading(self, steps: range) -> Iterator[Feed]:
        """Run the loaders for `steps` while the block runs."""
        source = self.progress.feed
        loader = step_batches(self.config, source, steps, self.runtime.world, self.workers())
        with ExitStack() as stack:
            feed = stack.enter_context(closing(Feed(loader)))
            feed.start()
            if self.shared_teacher:
                stack.enter_context(self.shared_teacher.reading(source, steps))
            yield feed

    def finish(self, raw_batches: Sequence[RawBatch]) -> list[MicroBatch]:
        """Move the loader's batches to the device, and apply the augmentations that run there."""
        runtime = self.runtime
        return [finish_batch(raw, self.config, runtime.device, runtime.dtype, runtime.compile) for raw in raw_batches]

    def workers(self, stop_at_once: bool = False) -> Workers:
        """Loader workers for which a wait ends with the timeout, or soon after a stop signal.

        With `stop_at_once`, no batch follows a stop signal even if there is no wait.
        """
        workers = replace(self.runtime.workers, while_waiting=self._limit_wait)
        if stop_at_once:
            workers = replace(workers, before_each=self._raise_if_told_to_stop)
        return workers

    def _limit_wait(self, seconds: float) -> None:
        if seconds >= _SHARE_OF_TIMEOUT * self.config.health.timeout_s:
            raise OSError(f"no batch came for {seconds:.0f} s (health.timeout_s): the storage or a loader worker hangs")
        if seconds >= _WAIT_AFTER_SIGNAL_S and self._is_told_to_stop():
            raise InterruptedError("told to stop while waiting for a batch")

    def _raise_if_told_to_stop(self) -> None:
        if self._is_told_to_stop():
            raise InterruptedError("told to stop")

    def _is_told_to_stop(self) -> bool:
        return any(self.requests.has(number) for number in STOP_SIGNALS)
