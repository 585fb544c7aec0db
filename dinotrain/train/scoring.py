"""Scores and pictures of the moving average during a run."""

from dataclasses import dataclass

from dinotrain.data.loader import Workers
from dinotrain.distributed import is_main, on_main_rank
from dinotrain.eval.monitor import Monitor
from dinotrain.runs.files import fresh_staging_folder, publish_folder, staging_path
from dinotrain.runs.folder import RunFolder, append_record, read_records
from dinotrain.train.learner import Learner
from dinotrain.train.reporter import Reporter
from dinotrain.train.sharding import release

_KNN_NOISE = 1.0  # points


@dataclass
class Scoring:
    """Every rank calls its methods."""

    learner: Learner
    monitor: Monitor | None
    folder: RunFolder
    reporter: Reporter

    def is_due(self, step: int) -> bool:
        config = self.learner.config
        return self.monitor is not None and (step % config.eval.every == 0 or step == config.run.steps)

    def knn_by_step(self) -> dict[int, float | None]:
        return on_main_rank(lambda: {record["step"]: record.get("knn") for record in read_records(self.folder.scores)})

    def score(self, step: int, workers: Workers | None = None) -> None:
        assert self.monitor is not None
        compute, ema = self.learner.compute, self.learner.ema
        was_training = ema.training
        try:
            scores, pictures = self.monitor.look(ema.eval(), compute.world, compute.device, workers or compute.workers)
        finally:
            release(ema.train(was_training))
        start = self.knn_by_step().get(0) if self.learner.config.init.weights else None
        if not is_main():
            return
        self.reporter.scores(step, scores)
        if start and scores.get("knn", start) < start - _KNN_NOISE:
            self.reporter.say(
                f"warning: k-NN has fallen below the {start:.2f}% of the starting weights; try a lower "
                "schedule.lr.peak, a longer schedule.backbone_freeze, or schedule.gram_weight.peak=1"
            )
        fresh_staging_folder(folder := self.folder.picture_path(step))
        for name, picture in pictures.items():
            picture.save(staging_path(folder) / f"{name}.png", compress_level=1)
        publish_folder(folder)
        self.reporter.tracker.log({"step": step, **scores, **{name: folder / f"{name}.png" for name in pictures}})
        append_record(self.folder.scores, {"step": step, **scores})
