"""The lines that a job's log opens with."""

from dinotrain.config.schema.data import DATASET_PREFIX
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.optim.schedules import peak_lr
from dinotrain.plugins.base import Dataset
from dinotrain.plugins.selection import active
from dinotrain.train.state import TrainState


def describe_run(state: TrainState, images: int) -> list[str]:
    config, runtime = state.config, state.runtime
    parameters = sum(weight.numel() for weight in state.student.backbone.parameters())
    ranks, precision = runtime.world.size, str(runtime.dtype).removeprefix("torch.")
    plugins = [f"{name} ({about['kind']})" for name, about in config.record.plugins.items()]
    return [
        f"{config.name}: {parameters:,} backbone parameters, {images:,} images, {config.run.steps:,} steps of "
        f"{config.batch.size} images, peak learning rate {peak_lr(config):.3g}",
        f"{ranks} × {runtime.device.type}, {config.micro_batches // ranks} × {config.batch.micro} images on each, "
        f"{precision}, {runtime.attention} attention, {'compiled' if runtime.compile else 'not compiled'}"
        + f", kernels: {', '.join(runtime.kernels)}"
        * bool(runtime.kernels),
        *[f"plug-ins: {', '.join(plugins)}"] * bool(plugins),
    ]


def evaluation_notices(config: Config, evaluation: OnlineEvaluation | None, source: Source) -> list[str]:
    if evaluation and evaluation.notices:
        return evaluation.notices
    if evaluation and not evaluation.knn:
        return ["no k-NN: it needs images in class folders, and eval.val=FOLDER or eval.holdout=SHARE"]
    if evaluation and not (
        config.eval.val or config.eval.train or config.data.path == SAMPLE_TRAIN or source.plugin_names
    ):
        classes = f"{len(source.classes):,} classes, such as {source.classes[0]!r}"
        return [f"k-NN tells apart {classes}; if those are mere folders, set eval.holdout=0"]
    return []


def unused_datasets(config: Config, source: Source) -> list[str]:
    scored = [
        path.split(":")[1] for path in (config.eval.val, config.eval.train) if path and path.startswith(DATASET_PREFIX)
    ]
    names = [plugin.name for plugin in active(config, Dataset) if plugin.name not in (*source.plugin_names, *scored)]
    return [f"ext.{name} has no effect, because no path is {DATASET_PREFIX}{name}" for name in names]
