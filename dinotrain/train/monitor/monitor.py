"""The trainer's one point of contact with everything that watches a run."""

import gc
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from signal import Signals
from typing import TypeVar

from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import RawBatch
from dinotrain.distributed.ranks import is_main, world_size
from dinotrain.errors import UserError, warning
from dinotrain.report.command import write_report
from dinotrain.runs.events import Kind
from dinotrain.runs.records import append_record
from dinotrain.runs.saver import Saver
from dinotrain.train.data import Feed
from dinotrain.train.loggers.console import Console
from dinotrain.train.loggers.run_summary import size_notices
from dinotrain.train.monitor.bad_images import BadImages
from dinotrain.train.monitor.health import Health
from dinotrain.train.monitor.status import StatusExchange
from dinotrain.train.monitor.stragglers import Stragglers
from dinotrain.train.monitor.throughput import Throughput
from dinotrain.train.start.base import Start
from dinotrain.train.state import TrainState
from dinotrain.utils.signals import StopRequests
from dinotrain.utils.stalls import heartbeat
from dinotrain.weights.folder import shrinks_table, usual_layout

Item = TypeVar("Item")
_STEPS_BETWEEN_FULL_COLLECTIONS = 100


class Monitor:
    """Every rank must call the same methods at the same steps."""

    def __init__(
        self,
        state: TrainState,
        start: Start,
        console: Console,
        requests: StopRequests,
        saver: Saver,
        hosts: Sequence[str],
        teacher_share: float = 1,  # of the teacher's work, where several students share it
    ) -> None:
        self.config = state.config
        self.runtime = state.runtime
        self.folder = console.folder
        self.console = console
        self.health = Health(state.config, self.folder, console, start)
        self.throughput = Throughput(state, teacher_share)
        self.stragglers = Stragglers(state.runtime, hosts, self.folder.rank_times, console.say)
        self.bad_images = BadImages(state.config, self.folder.unreadable, console.say)
        self.status = StatusExchange(requests, saver, self.bad_images)
        self._is_first_step = True

    def timed(self, feed: Feed) -> Generator[list[RawBatch], None, None]:
        """Iterate over `feed`, and time the steps and the waits for data."""
        self.throughput.restart()
        steps = self.throughput.timed(self.stragglers.timed(feed))
        if self.runtime.world.size > 1:
            steps = with_synchronised_gc(steps)
        yield from steps

    def begin_step(self, step: int) -> None:
        frozen_steps = self.config.schedule.backbone_freeze.steps
        if frozen_steps and step == frozen_steps + 1:
            self.console.say(f"the backbone starts to learn at step {step}")

    def compiling(self, step: int) -> AbstractContextManager:
        """A context for each step, which tells the user why a job's first step takes so long."""
        compiles = self._is_first_step and self.runtime.compile
        self._is_first_step = False
        if not compiles or not is_main():
            return nullcontext()
        self.console.say(f"compiling step {step}, which takes minutes unless the compiler's cache has it")
        return heartbeat(f"compiling step {step}", self.console.say)

    def profiling(self, step: int) -> AbstractContextManager:
        """A context for each step, which profiles those in `log.profile_steps`."""
        if step not in self.config.log.profile_steps or not is_main():
            return nullcontext()
        return _write_trace(self.folder.trace_path(step), on_gpu=self.runtime.device.type == "cuda")

    def end_step(
        self, step: int, results: dict[str, Tensor], raw_batches: list[RawBatch], feed: Feed, will_log: bool
    ) -> Signals | None:
        """Take note of a step without waiting for the device. Returns the signal to stop for."""
        self.health.add(step, results)
        self.console.bar.update()
        unreadable = []
        for batch in raw_batches:
            unreadable += batch.unreadable
        self.status.send(step, unreadable, loader_has_failed=feed.error is not None)
        # The other ranks' status usually counts one step late, so that no rank waits for it. All student groups must
        # stop on the same step, so only logging, which they all do on the same steps, may bring it forward.
        is_up_to_date = will_log or world_size() == 1
        stop = self.status.receive(step if is_up_to_date else step - 1)
        self.stragglers.end_step()
        return stop

    def read_results(self, step: int, is_last: bool) -> dict[str, float]:
        """Wait for the device, check the steps since the last call, and return the results of the newest."""
        self.status.receive(step)  # a signal that first arrives here stops the run after the next step
        results = self.health.read()
        self.stragglers.measure(step, is_last)
        return results

    def log(self, step: int, results: dict[str, float], data_positions: dict[str, float]) -> None:
        metrics = results | self.throughput.read() | {"unreadable": self.bad_images.take_count()} | data_positions
        self.console.metrics(step, metrics)
        if is_main():
            valid_json = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            append_record(self.folder.metrics, {"step": step, **valid_json})

    def report_outcome(self, step: int, verdict_lines: list[str]) -> None:
        """Write the log's last lines and the report, for a run that reached its last step or `run.stop_at`."""
        say = self.console.say
        for line in (*verdict_lines, *size_notices(self.config), *_table_notices(self.config)):
            say(line)
        steps = self.config.run.steps
        outcome = "finished" if step == steps else "stopped"
        say(f"{outcome} at step {step} of {steps}; the backbone is in {self.folder.backbone}", Kind.END, step)
        if self.config.log.report and is_main():
            try:
                say(f"the report is {write_report([str(self.folder.path)])}")
            except UserError as error:  # the run itself has succeeded
                say(warning(f"no report was written: {error}"))


def with_synchronised_gc(steps: Iterable[Item]) -> Iterator[Item]:
    """Make the garbage collector scan the whole heap on the same steps on all ranks.

    If each rank chose its moment, each of those pauses would stall all ranks. In between, the collector stays on for
    newer objects, because only the collector frees a decoded TIFF.
    """
    try:
        for index, item in enumerate(steps):
            if index % _STEPS_BETWEEN_FULL_COLLECTIONS == 1:
                gc.unfreeze()
                gc.collect()
                gc.freeze()
            yield item
    finally:
        gc.unfreeze()


@contextmanager
def _write_trace(path: Path, on_gpu: bool) -> Iterator[None]:
    """Profile the block, and write a trace that Perfetto or chrome://tracing opens."""
    activities = [ProfilerActivity.CPU]
    if on_gpu:
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities) as profiler:
        yield
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))


def _table_notices(config: Config) -> list[str]:
    size = config.crops.global_size
    layout_name, _ = usual_layout(config.model)
    if not shrinks_table(config.model, size, layout_name):
        return []
    return [
        f"in this run's folders, transformers finds a position table that is shrunk to fit {size} px; to use it on "
        "larger images, first run `dinotrain export` with their image_size=. dinotrain itself reads the whole table"
    ]
