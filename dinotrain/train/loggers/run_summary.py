"""The lines that a job's log opens and ends with: what is trained and how, and notices about the settings."""

from dinotrain.config.lengths import overruns
from dinotrain.config.schema.data import DATASET_PREFIX
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.colour_draws import colour_notices
from dinotrain.data.sampling.progress import DataProgress
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.optim.schedules import peak_lr
from dinotrain.plugins.base import Dataset
from dinotrain.plugins.selection import active
from dinotrain.train.infra.runtime import Runtime
from dinotrain.train.state import TrainState


def describe_run(state: TrainState, images: int, steps_done: int) -> list[str]:
    config = state.config
    parameters = sum(weight.numel() for weight in state.student.backbone.parameters())
    training = (
        f"{config.name}: {parameters:,} backbone parameters, {images:,} images, {config.run.steps:,} steps of "
        f"{config.batch.size} images, peak learning rate {peak_lr(config):.3g}"
    )
    lines = [training, _describe_runtime(config, state.runtime)]
    if config.record.plugins:
        plugins = [f"{name} ({about['kind']})" for name, about in config.record.plugins.items()]
        lines.append(f"plug-ins: {', '.join(plugins)}")
    return lines + _describe_freeze(config, steps_done)


def size_notices(config: Config) -> list[str]:
    """Says at which size the backbone will be used, if its starting weights had another."""
    source_size = config.other_source_size
    if not source_size:
        return []
    return [
        f"the backbone and its exports preprocess images to {config.crops.global_size} px, and the starting weights "
        f"to {source_size} px; for that size, give image_size={source_size} to `embed`, `eval` or `export`"
    ]


def _describe_freeze(config: Config, steps_done: int) -> list[str]:
    frozen_steps = config.schedule.backbone_freeze.steps or 0
    if steps_done < frozen_steps:
        learners = "the heads and the patch embedding" if config.adapt.patch_embed else "the heads"
        return [f"the backbone is frozen through step {frozen_steps}; until then only {learners} learn"]
    if config.init.weights and not steps_done:
        return ["the backbone starts to learn at step 1"]
    return []


def setting_notices(config: Config, source: Source, runtime: Runtime, kernel_notices: list[str]) -> list[str]:
    """What the user should know about how the data, the hardware and the schedules meet the settings."""
    return [
        *source.notices,
        *colour_notices(config),
        *runtime.notices,
        *kernel_notices,
        *overruns(config),
        *_unused_datasets(config, source),
    ]


def new_source_notices(progress: DataProgress) -> list[str]:
    return [f"the source {name!r} is new, and begins its first pass" for name in progress.added]


def evaluation_notices(config: Config, evaluation: OnlineEvaluation | None, source: Source) -> list[str]:
    if evaluation is None:
        return []
    if evaluation.notices:
        return evaluation.notices
    if not evaluation.knn:
        return ["no k-NN: it needs images in class folders, and eval.val=FOLDER or eval.holdout=SHARE"]
    if config.eval.val or config.eval.train or config.data.path == SAMPLE_TRAIN or source.plugin_names:
        return []
    # The classes come from the names of the training folders, which the user may not have meant as labels.
    classes = f"{len(source.classes):,} classes, such as {source.classes[0]!r}"
    return [f"k-NN tells apart {classes}; if those folders are not classes, set eval.holdout=0"]


def _describe_runtime(config: Config, runtime: Runtime) -> str:
    ranks = runtime.world.size
    parts = [
        f"{ranks} × {runtime.device.type}",
        f"{config.micro_batches // ranks} × {config.batch.micro} images on each",
        str(runtime.dtype).removeprefix("torch."),
        f"{runtime.attention} attention",
        "compiled" if runtime.compile else "not compiled",
    ]
    if runtime.kernels:
        parts.append(f"kernels: {', '.join(runtime.kernels)}")
    return ", ".join(parts)


def _unused_datasets(config: Config, source: Source) -> list[str]:
    used = set(source.plugin_names)
    for path in (config.eval.val, config.eval.train):
        if path and path.startswith(DATASET_PREFIX):
            used.add(path.split(":")[1])
    unused = [plugin.name for plugin in active(config, Dataset) if plugin.name not in used]
    return [f"ext.{name} has no effect, because no path is {DATASET_PREFIX}{name}" for name in unused]
