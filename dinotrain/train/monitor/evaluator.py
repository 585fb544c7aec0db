"""Scores the EMA model and draws pictures of its features during a run."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from dinotrain.data.loader import Workers
from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.dtensors import local
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import warning
from dinotrain.eval.online import Findings, OnlineEvaluation
from dinotrain.models.backbone import named_weights
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import append_record, read_records
from dinotrain.train.infra.parallelize import reshard
from dinotrain.train.loggers.console import Console
from dinotrain.train.state import TrainState
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path

_KNN_NOISE = 1.0  # percentage points


@dataclass
class Evaluator:
    """Every rank must call each method."""

    state: TrainState
    evaluation: OnlineEvaluation | None
    folder: RunFolder
    console: Console
    # While the backbone is frozen: the last findings, and each rank's digest of the weights that gave them.
    _cached_findings: Findings | None = field(default=None, init=False)
    _cached_digests: list[bytes] = field(default_factory=list, init=False)

    def is_due(self, step: int) -> bool:
        config = self.state.config
        return self.evaluation is not None and (step % config.eval.every == 0 or step == config.run.steps)

    def knn_by_step(self) -> dict[int, float | None]:
        """The k-NN accuracy of each step that has been scored, also by earlier jobs."""
        return on_main_rank(lambda: {record["step"]: record.get("knn") for record in read_records(self.folder.scores)})

    def score(self, step: int, workers: Workers | None = None) -> None:
        findings = self._evaluate_or_reuse(step, workers or self.state.runtime.workers)
        first_knn = self.knn_by_step().get(0) if self.state.config.init.weights else None
        if not is_main():
            return
        picture_paths = self._save_pictures(step, findings)
        self.console.scores(step, findings.scores, picture_paths)
        for line in findings.warnings:
            self.console.say(line)
        knn = findings.scores.get("knn")
        if first_knn and knn is not None and knn < first_knn - _KNN_NOISE:
            advice = "a lower schedule.lr.peak, a longer schedule.backbone_freeze, or schedule.gram_weight.peak=1"
            text = f"k-NN has fallen below the {first_knn:.2f}% of the starting weights; try {advice}"
            self.console.say(warning(text))
        append_record(self.folder.scores, {"step": step, **findings.scores})

    def _save_pictures(self, step: int, findings: Findings) -> dict[str, Path]:
        folder = self.folder.picture_path(step)
        fresh_staging_folder(folder)
        for name, picture in findings.pictures.items():
            picture.save(staging_path(folder) / f"{name}.png", compress_level=1)
        publish_folder(folder)
        return {name: folder / f"{name}.png" for name in findings.pictures}

    def _evaluate_or_reuse(self, step: int, workers: Workers) -> Findings:
        """While the backbone is frozen, reuse the last findings if the EMA has not changed.

        The schedule alone cannot tell whether it has: the patch embedding may learn early, and an EMA that an earlier
        stage handed over still moves towards its student.
        """
        frozen_steps = self.state.config.schedule.backbone_freeze.steps
        if not frozen_steps or step > frozen_steps:
            return self._evaluate(workers)
        digests = on_all_ranks(self._backbone_digest)
        if self._cached_findings is None or digests != self._cached_digests:
            self._cached_findings = self._evaluate(workers)
            self._cached_digests = digests
        return self._cached_findings

    def _evaluate(self, workers: Workers) -> Findings:
        assert self.evaluation is not None
        runtime = self.state.runtime
        network = self.state.network_to_score()
        was_training = network.training
        try:
            return self.evaluation.look(network.eval(), runtime.world, runtime.device, workers)
        finally:
            network.train(was_training)
            reshard(network)

    def _backbone_digest(self) -> bytes:
        """A hash of this rank's shards of the EMA's backbone, with BatchNorm's statistics."""
        digest = hashlib.sha256()
        for weight in named_weights(self.state.ema.backbone).values():
            values = local(weight.detach()).float().cpu() + 0.0  # turns -0 into 0, as the EMA's first update does
            digest.update(values.contiguous().numpy().data)
        return digest.digest()
