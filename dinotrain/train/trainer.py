"""The loop around the step: it feeds in data, and writes metrics, scores and checkpoints. It knows no method."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from signal import Signals

from torch import Tensor

from dinotrain.data.batches import RawBatch
from dinotrain.data.loader import Workers
from dinotrain.data.loader_failures import shared_failure
from dinotrain.distributed.calls import is_raised_on_all_ranks
from dinotrain.distributed.collectives import max_over_students
from dinotrain.distributed.ranks import group_world_size, world_size
from dinotrain.errors import UserError
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.runs.events import Kind
from dinotrain.train.checkpoints import Checkpoints
from dinotrain.train.data import Feed, TrainData
from dinotrain.train.memory_filler import MemoryFiller
from dinotrain.train.monitor.evaluator import Evaluator
from dinotrain.train.monitor.monitor import Monitor
from dinotrain.train.start.gram_teacher import describe_anchor
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step
from dinotrain.utils.signals import FROM_TERMINAL, stop_signals_blocked


@dataclass
class Trainer:
    """Every rank runs one. Steps are numbered from 1, so `step` is also the number of steps done."""

    state: TrainState
    data: TrainData
    checkpoints: Checkpoints
    monitor: Monitor
    evaluator: Evaluator
    memory_filler: MemoryFiller

    def run(self) -> Signals | None:
        """Train to the last step. Returns the signal that cut the run short, if one did."""
        settings = self.state.config.run
        assert settings.steps is not None
        step = self.checkpoints.start.steps_done
        last_step = max(settings.stop_at or settings.steps, step)
        if stop := self._before_first_step(step):
            return stop
        if stop := self._fill_memory_if_due(step, last_step, is_saved=True):
            return stop
        with self.data.reading(range(step, last_step)) as feed:
            step, stop = self._loop(feed, step, last_step)
        self._finish(step, stop)
        return stop

    def _before_first_step(self, step: int) -> Signals | None:
        """Save and score the starting weights where that is due. Returns the signal to stop for."""
        if self.checkpoints.start.early_save == step:
            self.checkpoints.save(step, blocking=True)
        if stop := self.monitor.status.requested_stop():
            return stop
        if self.evaluator.is_due(step) and not self.evaluator.is_scored(step):
            return self._score(step, is_saved=True)
        return None

    def _loop(self, feed: Feed, step: int, last_step: int) -> tuple[int, Signals | None]:
        """Returns the last step that was taken, and the signal that cut the run short."""
        config = self.state.config
        status = self.monitor.status
        stop = status.before_first_step(loader_has_failed=feed.error is not None)
        if stop or status.loader_has_failed:
            return step, self._stop_early(step, stop, feed)

        with closing(self.monitor.timed(feed)) as loader:
            for raw_batches in loader:
                self._begin_gram_if_due(step)
                self.monitor.begin_step(step + 1)
                schedule = values_at(config, step, len(self.data))
                step += 1
                should_score = self.evaluator.is_due(step)
                should_log = should_score or step % config.log.every == 0 or step == last_step

                results = self._take_step(step, raw_batches, schedule, with_diagnostics=should_log)
                stop = self.monitor.end_step(step, results, raw_batches, feed, should_log)

                stops_early = stop is not None or status.loader_has_failed
                is_final = stops_early or step == last_step
                is_saved = self._log_and_save(step, schedule, should_log, is_final)
                if stops_early:
                    return step, self._stop_early(step, stop, feed)
                # Scoring comes last, because a resumed run makes up for a missing score.
                if should_score:
                    stop = self._score(step, is_saved)
                stop = stop or self._fill_memory_if_due(step, last_step, is_saved)
                if stop:
                    return step, stop
                if should_log:
                    self.monitor.throughput.restart()
        return step, None

    def _begin_gram_if_due(self, steps_done: int) -> None:
        """Build the Gram teacher where the Gram term begins in the middle of a run."""
        config = self.state.config
        if config.gram_size and steps_done > 0 and steps_done == config.gram.start_step:
            anchor = self.checkpoints.gram_anchor(steps_done)
            self.state.begin_gram(anchor)
            self.monitor.console.say(f"Gram: {describe_anchor(config, anchor)}")

    def _take_step(
        self, step: int, raw_batches: list[RawBatch], schedule: StepValues, with_diagnostics: bool
    ) -> dict[str, Tensor]:
        # A step may start Inductor's workers or a compiler, which must survive the signals meant for the trainer.
        with stop_signals_blocked(), self.monitor.compiling(step), self.monitor.profiling(step):
            batches = self.data.finish(raw_batches)
            self.monitor.stragglers.batch_is_ready()
            return train_step(self.state, batches, schedule, with_diagnostics)

    def _log_and_save(self, step: int, schedule: StepValues, should_log: bool, is_final: bool) -> bool:
        """Write the snapshot, the metrics and the checkpoint that are due. Returns whether a checkpoint was saved."""
        should_save = is_final or self.checkpoints.is_due(step)
        # The snapshot comes before the checkpoint, because a run that resumes from that would never write it.
        if self.state.config.takes_snapshot(step):
            self.checkpoints.write_snapshot(step)
        # The results are checked before each save, so that a diverged run adds no checkpoint.
        if should_log or should_save or self.monitor.health.is_due:
            results = self.monitor.read_results(step, is_final)
            if should_log:
                self.monitor.log(step, results | schedule.metrics(), self.data.progress.logged(step))
        if should_save:
            self.checkpoints.save(step, blocking=is_final)
            self.monitor.health.saved_step = step
        return should_save

    def _score(self, step: int, is_saved: bool) -> Signals | None:
        """Score the EMA. Returns the signal that cut the scoring short, if one did."""
        return self._read_images(self.evaluator.score, step, is_saved)

    def _fill_memory_if_due(self, step: int, last_step: int, is_saved: bool) -> Signals | None:
        """Give the neighbour loss the images of the next steps. Returns the signal that cut that short, if one did."""
        if step == last_step or not self.memory_filler.is_due(step):
            return None
        return self._read_images(self.memory_filler.fill, step, is_saved)

    def _read_images(self, task: Callable[[int, Workers], None], step: int, is_saved: bool) -> Signals | None:
        """Run a task that reads images between two steps. If it fails or is cut short, the step is saved."""
        self.checkpoints.saver.wait()  # the task forks loader workers, which must not inherit a lock of the saver
        if world_size() > group_world_size():  # the other students train on, and would not learn of a failure
            task(step, self.state.runtime.workers)
            return None
        try:
            # It may outlast the time that a scheduler leaves for a save, so an unsaved run stops it at once.
            task(step, self.data.workers(stop_at_once=not is_saved))
        except (UserError, OSError) as error:
            if world_size() > 1 and not is_raised_on_all_ranks(error):  # the other ranks would not join a save
                raise
            if not is_saved:
                self.checkpoints.save(step, blocking=True)
            if stop := self.monitor.status.requested_stop():
                return stop
            raise
        return None

    def _stop_early(self, step: int, stop: Signals | None, feed: Feed) -> Signals:
        """Return the stop signal or, if there is none, raise the loader's failure on all ranks."""
        # The first rank to leave ends the job, so this collective waits until every student group has saved.
        max_over_students([0])
        if stop:
            return stop
        advice = f". Step {step} is saved; run the same command again to resume" if step > 0 else ""
        raise shared_failure(feed.error, advice)

    def _finish(self, step: int, stop: Signals | None) -> None:
        """Export the backbone, and say how the run ended."""
        console = self.monitor.console
        console.bar.close()
        if stop:
            outcome = "saved and stopped" if step > 0 else "stopped"
            console.say(f"{stop.name}: {outcome} at step {step} of {self.state.config.run.steps}", Kind.STOP, step)
        has_time_to_export = stop is None or stop in FROM_TERMINAL  # a scheduler leaves time only for the checkpoint
        if step > 0 and has_time_to_export:
            obstacle = self.checkpoints.write_backbone(step)
            if obstacle:
                console.say(f"only dinotrain can open the backbone: {obstacle}")
        if not stop:
            self.monitor.report_outcome(step, self.evaluator.summary(step))
