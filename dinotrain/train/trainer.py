"""The loop around the step: data in; metrics, scores and checkpoints out. It knows no method."""

import math
import signal
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from dinotrain.data.batches import RawBatch, finish_batch
from dinotrain.data.sampling.progress import DataProgress
from dinotrain.distributed import is_main, max_over_students, world_size
from dinotrain.errors import UserError
from dinotrain.eval.report import write_report
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, append_record
from dinotrain.runs.saver import Saver
from dinotrain.train.distill.shared_teacher import SharedTeacher
from dinotrain.train.feed import Feed, impatient
from dinotrain.train.loggers.console import Console
from dinotrain.train.monitor.agreement import Agreement, requested_stop
from dinotrain.train.monitor.bad_images import BadImages
from dinotrain.train.monitor.evaluator import Evaluator
from dinotrain.train.monitor.health import Health
from dinotrain.train.monitor.stragglers import Stragglers
from dinotrain.train.monitor.throughput import Throughput, collecting_in_step, traced
from dinotrain.train.start import Start
from dinotrain.train.start.gram_teacher import describe_anchor, find_anchor
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step
from dinotrain.utils.signals import FROM_TERMINAL, StopRequests, deaf_children
from dinotrain.weights.folder import write_backbone


@dataclass
class Trainer:
    state: TrainState
    start: Start
    progress: DataProgress
    scoring: Evaluator
    folder: RunFolder
    console: Console
    saver: Saver
    requests: StopRequests
    stragglers: Stragglers
    shared_teacher: SharedTeacher | None = None

    def run(self) -> signal.Signals | None:
        """Returns the signal that cut the run short, if one did."""
        config, steps_done = self.state.config, self.start.steps_done
        assert config.run.steps is not None
        last = max(config.run.stop_at or config.run.steps, steps_done)
        if self.start.forks:  # from here on it needs nothing of its parent
            self._save(steps_done, blocking=True)
        if stop := requested_stop(self.requests):
            return stop
        lacks_score = self.scoring.is_due(steps_done) and steps_done not in self.scoring.knn_by_step()
        if lacks_score and (stop := self._score(steps_done, is_saved=True)):
            return stop
        step, stop = self._train(steps_done, last)
        self.console.bar.close()
        if stop:
            self.console.say(f"{stop.name}: {'saved and ' * (step > 0)}stopped at step {step} of {config.run.steps}")
        # A scheduler's signals leave time for the checkpoint only.
        has_time = step > 0 and stop in (None, *FROM_TERMINAL)
        if has_time and (obstacle := self._write_backbone(self.folder.backbone, step)):
            self.console.say(f"only dinotrain can open the backbone: {obstacle}")
        if not stop:
            self._say_how_it_went(step)
        return stop

    def _train(self, step: int, last: int) -> tuple[int, signal.Signals | None]:
        config, shared, source = self.state.config, self.shared_teacher, self.progress.feed
        meter = Throughput(self.state, self.state.runtime.world.size / sum(shared.group_sizes) if shared else 1)
        health, stop = Health(config, self.folder, self.console, self.start), None
        unreadable = BadImages(config, self.folder.unreadable, self.console.say)
        agreement = Agreement(self.requests, self.saver, unreadable.note)
        with ExitStack() as held:
            feed = Feed(config, source, range(step, last), self.state.runtime, self.requests)
            held.enter_context(closing(feed)).start()
            if (stop := agreement.before_first_step(feed.error is not None)) or agreement.loader_has_failed:
                return self._ended(step, stop, feed)
            if shared:
                held.enter_context(shared.reading(source, range(step, last)))
            for raw_batches in held.enter_context(closing(self._batches(feed, meter))):
                if config.gram_size and step == config.gram.start_step > 0:
                    self._begin_gram(step)
                now, step = values_at(config, step, len(source)), step + 1
                scores = self.scoring.is_due(step)
                logs = scores or step % config.log.every == 0 or step == last
                with deaf_children():  # a step may start Inductor's compile workers, or a compiler
                    health.note(step, self._take_step(step, raw_batches, now, with_diagnostics=logs))
                self.console.bar.update()

                problems = [problem for raw in raw_batches for problem in raw.unreadable]
                agreement.begin(step, problems, feed.error is not None)
                # All teams must stop on one step. They log on the same steps, but may save and read on others.
                stop = agreement.wait(step if logs or world_size() == 1 else step - 1)
                self.stragglers.end_step()
                breaks_off = stop is not None or agreement.loader_has_failed
                ends = step == last or breaks_off
                # A fork after a spike needs a checkpoint that knows of the change.
                has_changed = bool(self.start.changed) and not self.start.forks and step == self.start.steps_done + 1
                saves = ends or has_changed or config.checkpoint.is_due(step)
                if config.takes_snapshot(step):  # before the checkpoint, after which no resume would come back here
                    self._write_backbone(self.folder.snapshot_path(step), step)
                if not (logs or saves or health.is_due):
                    continue
                agreement.wait(step)  # a signal that only this brings counts after the next step
                results = health.read()  # before each save, so that a diverged run adds no checkpoint
                self.stragglers.read(step, ends)
                if logs:
                    record = {"step": step, **results, **now.logged(), **meter.read(), "unreadable": unreadable.read()}
                    self._log(record | self.progress.logged(step))
                if saves:
                    self._save(step, blocking=ends)
                    health.saved_step = step
                if breaks_off:
                    return self._ended(step, stop, feed)
                if scores:  # after the save, because it may take long; a resume makes up for it
                    self.saver.wait()  # scoring forks loader workers, which must not inherit a lock of the saver
                    if stop := self._score(step, is_saved=saves):
                        return step, stop
                if logs:
                    meter.restart()
        return step, None

    def _ended(self, step: int, stop: signal.Signals | None, feed: Feed) -> tuple[int, signal.Signals]:
        max_over_students([0])  # the first rank to leave ends the job, so every team must have saved
        if stop:
            return step, stop
        raise feed.shared_error(f". Step {step} is saved; run the same command again to resume" * (step > 0))

    def _score(self, step: int, is_saved: bool) -> signal.Signals | None:
        """Returns the signal that cut it short. Only a lone rank can save then, since others are in a collective."""
        if world_size() > 1:
            self.scoring.score(step)
            return None
        try:
            self.scoring.score(step, impatient(self.state.runtime.workers, self.state.config, self.requests))
        except (UserError, OSError):
            if not is_saved:
                self._save(step, blocking=True)
            if stop := requested_stop(self.requests):
                return stop
            raise
        return None

    def _batches(self, feed: Feed, meter: Throughput) -> Generator[list[RawBatch], None, None]:
        loader = meter.count(self.stragglers.timing(feed))
        yield from collecting_in_step(loader) if self.state.runtime.world.size > 1 else loader

    def _take_step(self, step: int, raws: list[RawBatch], now: StepValues, with_diagnostics: bool) -> dict[str, Tensor]:
        config, runtime = self.state.config, self.state.runtime
        traces = step in config.log.profile_steps and is_main()
        with traced(self.folder.trace_path(step), runtime.device.type == "cuda") if traces else nullcontext():
            batches = [finish_batch(raw, config, runtime.device, runtime.dtype, runtime.compile) for raw in raws]
            self.stragglers.batch_is_ready()
            shared = self.shared_teacher.teach(batches) if self.shared_teacher else ()
            return train_step(self.state, batches, now, with_diagnostics, shared)

    def _begin_gram(self, step: int) -> None:
        self.saver.share()
        anchor = find_anchor(self.state.config, step)
        if anchor and anchor.checkpoint:
            anchor.checkpoint.verify(together=True)
        self.state.begin_gram(anchor)
        self.console.say(f"Gram: {describe_anchor(self.state.config, anchor)}")

    def _write_backbone(self, folder: Path, step: int) -> str | None:
        return write_backbone(folder, self.state.ema.backbone, self.state.config, step, self.start.lineage())

    def _log(self, record: dict[str, float]) -> None:
        self.console.metrics(record)
        if is_main():
            valid_json = {name: value if math.isfinite(value) else None for name, value in record.items()}
            append_record(self.folder.metrics, valid_json)
            self.console.tracker.log(valid_json)

    def _save(self, step: int, blocking: bool) -> None:
        state, source = self.state, self.progress.source
        checkpoint = Checkpoint(
            self.folder.checkpoint_path(step),
            step,
            state.config,
            len(source),
            source.fingerprint,
            state.frozen_teacher,
            lineage=self.start.lineage(),
            changes=self.start.changes(),
            positions=self.progress.positions(step),
            data_contents=source.contents,
        )
        self.saver.save(checkpoint, state.tensors(), blocking)

    def _say_how_it_went(self, step: int) -> None:
        scored, steps = self.scoring.knn_by_step(), self.state.config.run.steps
        if scored.get(0) is not None and scored.get(step) is not None:
            self.console.say(f"k-NN before {scored[0]:.2f}%, after {scored[step]:.2f}%")
        state = "finished" if step == steps else "stopped"
        self.console.say(f"{state} at step {step} of {steps}; the backbone is in {self.folder.backbone}")
        if self.state.config.log.report and is_main():
            try:
                self.console.say(f"the report is {write_report([str(self.folder.path)])}")
            except UserError as error:  # the run itself is whole
                self.console.say(f"warning: no report was written: {error}")
