"""Watches a run: its health, its speed, its ranks and its images, and whether it is asked to stop."""

import math
import signal
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from dinotrain.data.batches import RawBatch
from dinotrain.distributed.collectives import is_main, world_size
from dinotrain.errors import UserError, warning
from dinotrain.report.command import write_report
from dinotrain.runs.events import Kind
from dinotrain.runs.records import append_record
from dinotrain.runs.saver import Saver
from dinotrain.train.feed import Feed
from dinotrain.train.loggers.console import Console
from dinotrain.train.monitor.agreement import Agreement, requested_stop
from dinotrain.train.monitor.bad_images import BadImages
from dinotrain.train.monitor.health import Health
from dinotrain.train.monitor.stragglers import Stragglers
from dinotrain.train.monitor.throughput import Throughput, collecting_in_step, traced
from dinotrain.train.start.base import Start
from dinotrain.train.state import TrainState
from dinotrain.utils.signals import StopRequests
from dinotrain.utils.stalls import heartbeat


class Monitor:
    """Every rank calls its methods at the same steps."""

    def __init__(
        self,
        state: TrainState,
        start: Start,
        console: Console,
        requests: StopRequests,
        saver: Saver,
        hosts: Sequence[str],
        teacher_share: float = 1,  # of the teacher's pass, where several students share it
    ) -> None:
        self.config, self.runtime, self.folder = state.config, state.runtime, console.folder
        self.console, self.requests = console, requests
        self.health = Health(state.config, self.folder, console, start)
        self.throughput = Throughput(state, teacher_share)
        self.stragglers = Stragglers(state.runtime, hosts, self.folder.rank_times, console.say)
        self.bad_images = BadImages(state.config, self.folder.unreadable, console.say)
        self.agreement = Agreement(requests, saver, self.bad_images.note)
        self._has_stepped = False

    def requested_stop(self) -> signal.Signals | None:
        """Outside the steps. It waits for the other ranks."""
        return requested_stop(self.requests)

    def timing(self, feed: Feed) -> Generator[list[RawBatch], None, None]:
        self.throughput.restart()
        loader = self.throughput.count(self.stragglers.timing(feed))
        yield from collecting_in_step(loader) if self.runtime.world.size > 1 else loader

    def compiling(self, step: int) -> AbstractContextManager:
        """Says why a job's first step takes so long."""
        is_first, self._has_stepped = not self._has_stepped, True
        if not (is_first and self.runtime.compile and is_main()):
            return nullcontext()
        self.console.say(f"compiling step {step}, which takes minutes unless the compiler's cache has it")
        return heartbeat(f"compiling step {step}", self.console.say)

    def profiling(self, step: int) -> AbstractContextManager:
        if step not in self.config.log.profile_steps or not is_main():
            return nullcontext()
        return traced(self.folder.trace_path(step), self.runtime.device.type == "cuda")

    def end_step(
        self, step: int, results: dict[str, Tensor], raws: list[RawBatch], feed: Feed, logs: bool
    ) -> signal.Signals | None:
        """Returns the signal to stop for. It does not wait for the device."""
        self.health.note(step, results)
        self.console.bar.update()
        self.agreement.begin(step, [problem for raw in raws for problem in raw.unreadable], feed.error is not None)
        # All student groups must stop on one step. They log on the same steps, but may save and read on others.
        stop = self.agreement.wait(step if logs or world_size() == 1 else step - 1)
        self.stragglers.end_step()
        return stop

    def read(self, step: int, is_last: bool) -> dict[str, float]:
        """Waits for the device, judges the steps since the last call, and returns the results of the newest."""
        self.agreement.wait(step)  # a signal that only this brings counts after the next step
        results = self.health.read()
        self.stragglers.read(step, is_last)
        return results

    def log(self, step: int, results: dict[str, float], positions: dict[str, float]) -> None:
        metrics = results | self.throughput.read() | {"unreadable": self.bad_images.read()} | positions
        self.console.metrics(step, metrics)
        if is_main():
            valid_json = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            append_record(self.folder.metrics, {"step": step, **valid_json})

    def say_how_it_went(self, step: int, knn: dict[int, float | None]) -> None:
        steps, say = self.config.run.steps, self.console.say
        if knn.get(0) is not None and knn.get(step) is not None:
            say(f"k-NN before {knn[0]:.2f}%, after {knn[step]:.2f}%")
        outcome = "finished" if step == steps else "stopped"
        say(f"{outcome} at step {step} of {steps}; the backbone is in {self.folder.backbone}", Kind.END, step)
        if self.config.log.report and is_main():
            try:
                say(f"the report is {write_report([str(self.folder.path)])}")
            except UserError as error:  # the run itself is whole
                say(warning(f"no report was written: {error}"))
