"""The loop around the step: data in; metrics, scores and checkpoints out. It knows no method."""

import signal
from contextlib import closing
from dataclasses import dataclass

from torch import Tensor

from dinotrain.data.batches import RawBatch
from dinotrain.data.loader_failures import shared_failure
from dinotrain.distributed.collectives import group_world_size, is_shared, max_over_students, world_size
from dinotrain.errors import UserError
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.runs.events import Kind
from dinotrain.train.checkpoints import Checkpoints
from dinotrain.train.data import TrainData
from dinotrain.train.feed import Feed, impatient, interruptible
from dinotrain.train.monitor import Monitor
from dinotrain.train.monitor.evaluator import Evaluator
from dinotrain.train.start.gram_teacher import describe_anchor
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step
from dinotrain.utils.signals import FROM_TERMINAL, deaf_children


@dataclass
class Trainer:
    state: TrainState
    data: TrainData
    checkpoints: Checkpoints
    monitor: Monitor
    evaluator: Evaluator

    def run(self) -> signal.Signals | None:
        """Returns the signal that cut the run short, if one did."""
        config, start, console = self.state.config, self.checkpoints.start, self.monitor.console
        assert config.run.steps is not None
        step = start.steps_done
        if start.early_save == step:
            self.checkpoints.save(step, blocking=True)
        if stop := self.monitor.requested_stop():
            return stop
        lacks_score = self.evaluator.is_due(step) and step not in self.evaluator.knn_by_step()
        if lacks_score and (stop := self._score(step, is_saved=True)):
            return stop
        last = max(config.run.stop_at or config.run.steps, step)
        with self.data.reading(range(step, last)) as feed:
            step, stop = self._train(feed, step, last)
        console.bar.close()
        if stop:
            line = f"{stop.name}: {'saved and ' * (step > 0)}stopped at step {step} of {config.run.steps}"
            console.say(line, Kind.STOP, step)
        # A scheduler's signals leave time for the checkpoint only.
        if step > 0 and stop in (None, *FROM_TERMINAL) and (obstacle := self.checkpoints.write_backbone(step)):
            console.say(f"only dinotrain can open the backbone: {obstacle}")
        if not stop:
            self.monitor.say_how_it_went(step, self.evaluator.knn_by_step())
        return stop

    def _train(self, feed: Feed, step: int, last: int) -> tuple[int, signal.Signals | None]:
        config, monitor, checkpoints = self.state.config, self.monitor, self.checkpoints
        if (stop := monitor.agreement.before_first_step(feed.error is not None)) or monitor.agreement.loader_has_failed:
            return self._ended(step, stop, feed)
        with closing(monitor.timing(feed)) as loader:
            for raws in loader:
                if config.gram_size and step == config.gram.start_step > 0:
                    self.state.begin_gram(anchor := checkpoints.gram_anchor(step))
                    monitor.console.say(f"Gram: {describe_anchor(config, anchor)}")
                now, step = values_at(config, step, len(self.data)), step + 1
                scores = self.evaluator.is_due(step)
                logs = scores or step % config.log.every == 0 or step == last
                stop = monitor.end_step(step, self._take_step(step, raws, now, logs), raws, feed, logs)

                breaks_off = stop is not None or monitor.agreement.loader_has_failed
                ends = step == last or breaks_off
                saves = ends or checkpoints.is_due(step)
                if config.takes_snapshot(step):  # before the checkpoint, after which no resume would come back here
                    checkpoints.write_snapshot(step)
                if not (logs or saves or monitor.health.is_due):
                    continue
                results = monitor.read(step, ends)  # before each save, so that a diverged run adds no checkpoint
                if logs:
                    monitor.log(step, results | now.logged(), self.data.progress.logged(step))
                if saves:
                    checkpoints.save(step, blocking=ends)
                    monitor.health.saved_step = step
                if breaks_off:
                    return self._ended(step, stop, feed)
                if scores and (stop := self._score(step, is_saved=saves)):  # last, since a resume makes up for it
                    return step, stop
                if logs:
                    monitor.throughput.restart()
        return step, None

    def _take_step(self, step: int, raws: list[RawBatch], now: StepValues, with_diagnostics: bool) -> dict[str, Tensor]:
        # A step may start Inductor's workers, or a compiler.
        with deaf_children(), self.monitor.compiling(step), self.monitor.profiling(step):
            batches = self.data.finish(raws)
            self.monitor.stragglers.batch_is_ready()
            return train_step(self.state, batches, now, with_diagnostics, self.data.shared_outputs(batches))

    def _ended(self, step: int, stop: signal.Signals | None, feed: Feed) -> tuple[int, signal.Signals]:
        max_over_students([0])  # the first rank to leave ends the job, so every student group must have saved
        if stop:
            return step, stop
        raise shared_failure(feed.error, f". Step {step} is saved; run the same command again to resume" * (step > 0))

    def _score(self, step: int, is_saved: bool) -> signal.Signals | None:
        """Returns the signal that cut it short."""
        self.checkpoints.saver.wait()  # scoring forks loader workers, which must not inherit a lock of the saver
        if world_size() > group_world_size():  # the other students train on, and would not hear of a failure
            self.evaluator.score(step)
            return None
        workers = impatient(self.state.runtime.workers, self.state.config, self.data.requests)
        try:  # scoring may outlast the time that a scheduler leaves for a save
            self.evaluator.score(step, workers if is_saved else interruptible(workers, self.data.requests))
        except (UserError, OSError) as error:
            if world_size() > 1 and not is_shared(error):  # the others would not join a save
                raise
            if not is_saved:
                self.checkpoints.save(step, blocking=True)
            if stop := self.monitor.requested_stop():
                return stop
            raise
        return None
