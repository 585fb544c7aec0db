"""The conditions that fields name in `setting(..., applies_when=...)`.

Most conditions of training only give a notice, because one list of overrides often serves several recipes or a sweep.
Those with `refuses=True` stop the command.
"""

from collections.abc import Callable, Collection
from typing import Any

from dinotrain.config.fields import Condition, Subject


def when(
    holds: Callable[[Any], object], otherwise: str, refuses: bool = False, exempt: Collection[str] = ()
) -> Condition:
    """A condition on all settings of the command.

    `otherwise` ends the sentence "KEY has no effect ...", and may quote a value, as in `{optim.name}`.
    On a section, the condition covers all parts but those whose keys are in `exempt`.
    """

    def why_not(subject: Subject) -> str | None:
        if subject.key in exempt or holds(subject.settings):
            return None
        return otherwise.format_map(vars(subject.settings))

    return Condition(why_not, refuses)


def when_section(holds: Callable[[Any], object], otherwise: str, refuses: bool = False) -> Condition:
    """A condition on the field's neighbours, for a class that is used in several places.

    In `otherwise`, `{section}` stands for the key of their section.
    """

    def why_not(subject: Subject) -> str | None:
        if holds(subject.section):
            return None
        return otherwise.format(section=subject.section_key)

    return Condition(why_not, refuses)


def for_tasks(*tasks: str, exempt: Collection[str] = ()) -> Condition:
    """For a setting of `eval` or `visualize` that only some tasks read."""
    otherwise = "on task={task}, only on " + ", ".join(tasks)
    return when(lambda settings: settings.task in tasks, otherwise, refuses=True, exempt=exempt)


# The model and its heads


def _why_architecture_ignores(subject: Subject) -> str | None:
    model = subject.settings.model
    if subject.key == "model" or model.uses(subject.key.removeprefix("model.")):
        return None
    if model.has_attention:
        return f"with model.position={model.position}"
    return f"with model.kind={model.kind}"


ARCHITECTURE_USES_IT = Condition(_why_architecture_ignores)
SWIGLU = when(lambda config: config.model.ffn == "swiglu", "with model.ffn=mlp")
DROP_PATH = when(lambda config: config.model.drop_path, "with model.drop_path=0")
SEPARATE_PATCH_HEAD = when(
    lambda config: config.heads.patch_mode == "separate", "with heads.patch_mode={heads.patch_mode}"
)
LORA = when(lambda config: config.adapt.lora_rank, "without adapt.lora_rank")
FROZEN_BLOCKS = when(
    lambda config: config.adapt.freezes or config.schedule.backbone_freeze.is_positive,
    "where the whole backbone learns from the start",
)

# Starting weights and teachers. Each of several students may have starting weights and a model of its own.

INIT_WEIGHTS = when(lambda config: config.init.weights or config.students, "without init.weights")
POSITION_TABLE = when(lambda config: config.model.has_table or config.students, "without a position table")
FROZEN_TEACHER = when(lambda config: config.distill.teacher, "without distill.teacher")
SEVERAL_STUDENTS = when(lambda config: config.students, "without students")
INIT_FILE = when(lambda config: config.init.weights, "without init.weights", refuses=True)
TEACHER_FILE = when(lambda config: config.distill.teacher, "without distill.teacher", refuses=True)
GRAM_FILE = when(lambda config: config.gram.weights, "without gram.weights", refuses=True)

AUTO_LENGTH = when(
    lambda config: config.run.steps is None and config.run.epochs is None, "beside run.steps or run.epochs"
)

# Images and views

TABLE = when_section(lambda data: data.table, "without data.table", refuses=True)
FIXED_STATISTICS = when(lambda config: not config.data.standardise, "with data.standardise=true")
LOCAL_CROPS = when(lambda config: config.crops.local_count, "with crops.local_count=0")
ONE_CROP_SIZE = when(lambda config: not config.crops.sizes, "beside crops.sizes")
ONE_GRAM_SIZE = when(
    lambda config: not config.crops.sizes, "beside crops.sizes, whose rows hold the Gram sides", refuses=True
)
COLOUR_JITTER = when(lambda config: config.colour.jitter, "with colour.jitter=0")
BLUR = when(lambda config: any(config.colour.blur), "with colour.blur=[0,0,0]")

# The loss

PATCH_LOSS = when(lambda config: config.heads.patch_mode != "none", "with heads.patch_mode=none")
HEADS = when(lambda config: config.heads.cls.exists, "with heads.cls.last_layer=none")


def _why_no_prototypes(subject: Subject) -> str | None:
    if subject.settings.distill.loss == "features":
        return "with distill.loss=features"
    return HEADS.why_not(subject)


PROTOTYPE_LOSS = Condition(_why_no_prototypes)
NEIGHBOUR_LOSS = when(
    lambda config: config.neighbours.weight, "with neighbours.weight=0", exempt=["neighbours", "neighbours.weight"]
)
SINKHORN = when(lambda config: config.loss.targets == "sinkhorn", "with loss.targets={loss.targets}")
CENTERING = when(lambda config: config.loss.targets == "centering", "with loss.targets={loss.targets}")
REGULARISER = when(lambda config: config.loss.has_regulariser, "with loss.koleo_weight=0")
KDE_LOSS = when(lambda config: config.loss.kde_weight, "with loss.kde_weight=0")
GRAM_LOSS = when(lambda config: config.gram_size, "until schedule.gram_weight.peak is above 0", refuses=True)
PATCH_TEMPERATURE = when(
    lambda config: config.schedule.patch_temperature.peak,
    "until its peak, schedule.patch_temperature.peak, is above 0",
    refuses=True,
)

# The optimizer and the schedules

ADAMW = when(lambda config: config.optim.name == "adamw", "with optim.name={optim.name}")
ADAMW_OR_SGD = when(lambda config: config.optim.name in ("adamw", "sgd"), "with optim.name={optim.name}")
CLIPPING = when(lambda config: config.optim.clip is not None, "with optim.clip=null")
BACKBONE_FREEZE = when(lambda config: config.schedule.backbone_freeze.is_positive, "without schedule.backbone_freeze")
WARMUP = when_section(lambda schedule: schedule.warmup.is_positive, "without {section}.warmup")
DECAY = when_section(lambda schedule: schedule.end is not None, "without {section}.end")
GIVEN_AS_SHARE = when_section(lambda duration: duration.share is not None, "without {section}.share")

# Computing, saving and logging


def _profiles_within_the_run(config: Any) -> bool:
    return not config.run.steps or all(step <= config.run.steps for step in config.log.profile_steps)


HYBRID_SHARDING = when(
    lambda config: config.compute.sharding == "hybrid", "without compute.sharding=hybrid", refuses=True
)
TENSORWISE_FLOAT8 = when(
    lambda config: config.compute.float8 == "tensorwise", "without compute.float8=tensorwise", refuses=True
)
PRUNING = when(lambda config: config.checkpoint.keep is not None, "with checkpoint.keep=null, which keeps all")
WITHIN_THE_RUN = when(_profiles_within_the_run, "after the run's last step, {run.steps}")
WANDB_PROJECT = when(lambda config: config.wandb.project, "until wandb.project is set", refuses=True)
EVAL_VAL = when(lambda config: config.eval.val, "without eval.val", refuses=True)
NO_EVAL_VAL = when(lambda config: not config.eval.val, "beside eval.val")
EVAL_DENSE = when(lambda config: config.eval.dense, "without eval.dense", refuses=True)

# The cluster

SLURM = when(lambda config: config.cluster.launcher == "slurm", "without SLURM")
MAIL = when(lambda config: config.cluster.mail, "without cluster.mail")
SITE_DATA_IS_USED = when(lambda config: config.cluster.data == config.data.path, "beside data.path={data.path}")
# A profile that names only the runtime is refused by `launch`, which asks for the image.
CONTAINER = when(
    lambda config: config.cluster.container or config.cluster.container_runtime,
    "without cluster.container",
    refuses=True,
)

# `embed`, `eval` and `visualize`

PATCH_FEATURES = when(lambda settings: settings.patches, "without patches=true", refuses=True)
COMPARE = when(lambda settings: settings.compare, "without compare=", refuses=True)
SEVERAL_MODELS = when(
    lambda settings: settings.compare or settings.history, "without compare= or history=true", refuses=True
)
TRAIN_AND_VAL = when(
    lambda settings: (settings.train or settings.data.path) and settings.val,
    "without both train= and val=",
    refuses=True,
)

# `curate`


def _finds_duplicates(settings: Any) -> bool:
    return bool(settings.duplicates.remove or settings.exclude)


def _runs_kmeans(settings: Any) -> bool:
    retrieves_by_clusters = settings.seeds and settings.retrieval.by != "neighbours"
    return bool(settings.size or retrieves_by_clusters)


DUPLICATE_SEARCH = when(
    _finds_duplicates, "with duplicates.remove=false and no exclude=", refuses=True, exempt=["duplicates.remove"]
)
NEIGHBOUR_SEARCH = when(
    lambda settings: _finds_duplicates(settings) or settings.seeds,
    "with duplicates.remove=false and neither exclude= nor seeds=",
    refuses=True,
)
BALANCING = when(lambda settings: settings.size, "without size=", refuses=True, exempt=["balance.split_size"])
KMEANS = when(_runs_kmeans, "without size=", refuses=True)
RETRIEVAL = when(lambda settings: settings.seeds, "without seeds=", refuses=True)
BY_NEIGHBOURS = when(lambda settings: settings.retrieval.by != "clusters", "with retrieval.by=clusters", refuses=True)
BY_CLUSTERS = when(lambda settings: settings.retrieval.by != "neighbours", "with retrieval.by=neighbours", refuses=True)
