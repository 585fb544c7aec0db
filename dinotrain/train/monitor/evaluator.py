"""Scores and pictures of the EMA during a run."""

import hashlib
from dataclasses import dataclass, field

from dinotrain.data.loader import Workers
from dinotrain.distributed.collectives import is_main, local, on_all_ranks, on_main_rank
from dinotrain.errors import warning
from dinotrain.eval.online import Findings, OnlineEvaluation
from dinotrain.models.backbone import named_weights
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import append_record, read_records
from dinotrain.train.infra.parallelize import reshard
from dinotrain.train.loggers.console import Console
from dinotrain.train.state import TrainState
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path

_KNN_NOISE = 1.0  # points


@dataclass
class Evaluator:
    """Every rank calls its methods."""

    state: TrainState
    evaluation: OnlineEvaluation | None
    folder: RunFolder
    console: Console
    _frozen: tuple[list[bytes], Findings] | None = field(default=None, init=False)  # by each rank's digest

    def is_due(self, step: int) -> bool:
        config = self.state.config
        return self.evaluation is not None and (step % config.eval.every == 0 or step == config.run.steps)

    def knn_by_step(self) -> dict[int, float | None]:
        return on_main_rank(lambda: {record["step"]: record.get("knn") for record in read_records(self.folder.scores)})

    def score(self, step: int, workers: Workers | None = None) -> None:
        scores, pictures, warnings = self._findings(step, workers or self.state.runtime.workers)
        start = self.knn_by_step().get(0) if self.state.config.init.weights else None
        if not is_main():
            return
        fresh_staging_folder(folder := self.folder.picture_path(step))
        for name, picture in pictures.items():
            picture.save(staging_path(folder) / f"{name}.png", compress_level=1)
        publish_folder(folder)
        self.console.scores(step, scores, {name: folder / f"{name}.png" for name in pictures})
        for line in warnings:
            self.console.say(line)
        if start and scores.get("knn", start) < start - _KNN_NOISE:
            remedies = "a lower schedule.lr.peak, a longer schedule.backbone_freeze, or schedule.gram_weight.peak=1"
            self.console.say(warning(f"k-NN has fallen below the {start:.2f}% of the starting weights; try {remedies}"))
        append_record(self.folder.scores, {"step": step, **scores})

    def _findings(self, step: int, workers: Workers) -> Findings:
        """While the backbone is frozen, the last findings serve again if the EMA has not changed.

        The schedule alone cannot tell: a patch embedding may learn early, and an EMA that an earlier stage handed over
        still moves towards its student.
        """
        thaw = self.state.config.schedule.backbone_freeze.steps
        if not thaw or step > thaw:
            return self._look(workers)
        digests = on_all_ranks(self._backbone_digest)
        if self._frozen is None or self._frozen[0] != digests:
            self._frozen = digests, self._look(workers)
        return self._frozen[1]

    def _look(self, workers: Workers) -> Findings:
        assert self.evaluation is not None
        runtime, ema = self.state.runtime, self.state.network_to_score()
        was_training = ema.training
        try:
            return self.evaluation.look(ema.eval(), runtime.world, runtime.device, workers)
        finally:
            reshard(ema.train(was_training))

    def _backbone_digest(self) -> bytes:
        """Of this rank's shards of the EMA, with BatchNorm's statistics."""
        digest = hashlib.sha256()
        for weight in named_weights(self.state.ema.backbone).values():
            values = local(weight.detach()).float().cpu() + 0.0  # turns -0 into 0, as the EMA's first update does
            digest.update(values.contiguous().numpy().data)
        return digest.digest()
