"""Scores and pictures of the EMA during a run."""

from dataclasses import dataclass

from dinotrain.data.loader import Workers
from dinotrain.distributed import is_main, on_main_rank
from dinotrain.errors import warning
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.runs.folder import RunFolder, append_record, read_records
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

    def is_due(self, step: int) -> bool:
        config = self.state.config
        return self.evaluation is not None and (step % config.eval.every == 0 or step == config.run.steps)

    def knn_by_step(self) -> dict[int, float | None]:
        return on_main_rank(lambda: {record["step"]: record.get("knn") for record in read_records(self.folder.scores)})

    def score(self, step: int, workers: Workers | None = None) -> None:
        assert self.evaluation is not None
        runtime, ema = self.state.runtime, self.state.network_to_score()
        was_training = ema.training
        try:
            scores, pictures = self.evaluation.look(
                ema.eval(), runtime.world, runtime.device, workers or runtime.workers
            )
        finally:
            reshard(ema.train(was_training))
        start = self.knn_by_step().get(0) if self.state.config.init.weights else None
        if not is_main():
            return
        fresh_staging_folder(folder := self.folder.picture_path(step))
        for name, picture in pictures.items():
            picture.save(staging_path(folder) / f"{name}.png", compress_level=1)
        publish_folder(folder)
        self.console.scores(step, scores, {name: folder / f"{name}.png" for name in pictures})
        if start and scores.get("knn", start) < start - _KNN_NOISE:
            remedies = "a lower schedule.lr.peak, a longer schedule.backbone_freeze, or schedule.gram_weight.peak=1"
            self.console.say(warning(f"k-NN has fallen below the {start:.2f}% of the starting weights; try {remedies}"))
        append_record(self.folder.scores, {"step": step, **scores})
