"""The loop around the step: data in; metrics, scores and checkpoints out. It knows no method."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from dinotrain.data.batches import RawBatch, finish_batch
from dinotrain.data.loader import step_batches
from dinotrain.data.sources import Source
from dinotrain.distributed import is_main, sum_over_ranks
from dinotrain.errors import UserError
from dinotrain.eval.monitor import KnnMonitor
from dinotrain.optim.schedules import StepValues, values_at
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, append_record, read_records
from dinotrain.train.learner import Learner
from dinotrain.train.pace import Meter, collecting_in_step, traced
from dinotrain.train.reporter import Reporter
from dinotrain.train.sharding import release
from dinotrain.train.step import train_step
from dinotrain.weights.stored import write_backbone


@dataclass
class Loop:
    learner: Learner
    source: Source
    monitor: KnnMonitor | None
    folder: RunFolder
    reporter: Reporter

    def run(self, steps_done: int) -> None:
        config, compute = self.learner.config, self.learner.compute
        assert config.run.steps is not None
        last = max(config.run.stop_at or config.run.steps, steps_done)
        if self.monitor and steps_done == 0:
            self._score(self.monitor, 0)
        meter = Meter(self.learner)
        loader = meter.count(step_batches(config, self.source, range(steps_done, last), compute.world, compute.workers))
        if compute.world.size > 1:
            loader = collecting_in_step(loader)

        for step, raw_batches in enumerate(loader, start=steps_done + 1):
            now = values_at(config, step - 1, len(self.source))
            results = self._take_step(step, raw_batches, now)
            self.reporter.warn_unreadable([problem for raw in raw_batches for problem in raw.unreadable])
            self.reporter.bar.update()

            scores = self.monitor is not None and (step % config.eval.every == 0 or step == config.run.steps)
            logs = scores or step % config.log.every == 0 or step == last
            saves = step % config.checkpoint.every == 0 or step == last
            if not (logs or saves):
                continue
            record = self._read(step, results, now) | meter.read()
            if logs:
                self.reporter.metrics(record)
            if self.monitor and scores:
                record["knn"] = self._score(self.monitor, step)
            if logs and is_main():
                append_record(self.folder.metrics, record)
            if saves:
                self._save(step)
            meter.restart()

        self.reporter.bar.close()
        write_backbone(self.folder.backbone, self.learner.ema.backbone, config, last)
        scored = {record["step"]: record["knn"] for record in read_records(self.folder.scores)}
        if 0 in scored and last in scored:
            self.reporter.say(f"k-NN before {scored[0]:.2f}%, after {scored[last]:.2f}%")
        state = "finished" if last == config.run.steps else "stopped"
        self.reporter.say(f"{state} at step {last} of {config.run.steps}; the backbone is in {self.folder.backbone}")

    def _take_step(self, step: int, raw_batches: list[RawBatch], now: StepValues) -> dict[str, Tensor]:
        config, compute = self.learner.config, self.learner.compute
        traces = step in config.log.profile_steps and is_main()
        with traced(self.folder.trace_path(step), compute.device.type == "cuda") if traces else nullcontext():
            batches = [finish_batch(raw, config, compute.device, compute.dtype, compute.compile) for raw in raw_batches]
            return train_step(self.learner, batches, now)

    def _read(self, step: int, results: dict[str, Tensor], now: StepValues) -> dict[str, float]:
        """The loop's one wait for the device. It comes before each save, so no checkpoint holds a diverged run."""
        means = sum_over_ranks(torch.stack(list(results.values()))) / self.learner.compute.world.size
        numbers = dict(zip(results, means.tolist(), strict=True))
        if broken := [name for name, number in numbers.items() if not math.isfinite(number)]:
            raise UserError(
                f"the run diverged: {', '.join(broken)} not finite at step {step}. "
                "Earlier checkpoints are intact; try a lower schedule.lr.peak"
            )
        scheduled = {"lr": now.lr, "weight_decay": now.weight_decay, "momentum": now.momentum}
        return {"step": step, **numbers, **scheduled, "temperature": now.temperature}

    @torch.no_grad()
    def _score(self, monitor: KnnMonitor, step: int) -> float:
        compute, ema = self.learner.compute, self.learner.ema
        score = monitor.score(lambda images: ema.features(images).cls, compute.world, compute.device, compute.workers)
        release(ema)
        self.reporter.say(f"step {step}: k-NN {score:.2f}%")
        if is_main():
            append_record(self.folder.scores, {"step": step, "knn": score})
        return score

    def _save(self, step: int) -> None:
        learner, path = self.learner, self.folder.checkpoint_path(step)
        data = len(self.source), self.source.fingerprint
        Checkpoint(path, step, learner.config, *data, learner.frozen_teacher).save(learner.state())
        if is_main():
            self.folder.prune(learner.config.checkpoint.keep)
