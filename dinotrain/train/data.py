"""The trainer's images: where in them the run is, and each step's batches on the device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch, RawBatch, finish_batch
from dinotrain.data.sampling.progress import DataProgress
from dinotrain.models.network import Outputs
from dinotrain.train.distill.shared_teacher import SharedTeacher
from dinotrain.train.feed import Feed
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.signals import StopRequests


@dataclass
class TrainData:
    config: Config
    runtime: Runtime
    progress: DataProgress
    requests: StopRequests  # they end a wait for the loader
    shared_teacher: SharedTeacher | None = None

    def __len__(self) -> int:
        return len(self.progress.feed)

    @contextmanager
    def reading(self, steps: range) -> Iterator[Feed]:
        with ExitStack() as held:
            feed = Feed(self.config, self.progress.feed, steps, self.runtime, self.requests)
            held.enter_context(closing(feed)).start()
            if self.shared_teacher:
                held.enter_context(self.shared_teacher.reading(self.progress.feed, steps))
            yield feed

    def finish(self, raws: Sequence[RawBatch]) -> list[MicroBatch]:
        runtime = self.runtime
        return [finish_batch(raw, self.config, runtime.device, runtime.dtype, runtime.compile) for raw in raws]

    def shared_outputs(self, batches: Sequence[MicroBatch]) -> list[Outputs]:
        """The teacher's, where it makes one pass for several students."""
        return self.shared_teacher.teach(batches) if self.shared_teacher else []
