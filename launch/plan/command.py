"""`dinotrain plan`: what a job would do and need, worked out without a GPU."""

from dataclasses import dataclass, field

from dinotrain.config.lengths import overruns, resolve_lengths, with_fitted_heads
from dinotrain.config.network import NetworkSpec
from dinotrain.config.ranks import UnevenBatch
from dinotrain.config.schema.training import Config
from dinotrain.data.shards.indexing import Indexing
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_data
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.launch.plan.advice import Adviser, result_depends_on_micro_batch
from dinotrain.launch.plan.hardware import (
    gpus_per_node,
    planned_gpu_info,
    ranks_per_node,
    requested_world,
)
from dinotrain.launch.plan.rows import float8_rows, hardware_row, memory_rows, schedule_rows, time_rows
from dinotrain.resolve.awaited import awaited_config, awaited_paths
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.runs.remote import located
from dinotrain.train.distill.student_groups import StudentGroup, plan_student_groups
from dinotrain.train.infra.memory import USABLE_MEMORY, MemoryEstimate
from dinotrain.train.start.find import find_start
from dinotrain.train.start.fresh import FromScratch
from dinotrain.train.start.matching import matching_teacher

IMAGENET_IMAGES = 1_281_167  # assumed when the data cannot be opened from here
_MAX_EPOCHS = 5000  # A longer run gets a warning. The 7B's million steps would be 3,200 epochs of ImageNet.


@dataclass
class _StartingPoint:
    """What can be found out from here about how a run would start."""

    config: Config  # with its lengths resolved to steps
    frozen_teacher: NetworkSpec | None = None
    steps_done: int = 0
    rows: dict[str, str] = field(default_factory=dict)  # say where the weights come from
    notes: list[str] = field(default_factory=list)


def make_plan(config: Config, source: Source | None = None) -> str:
    """Return the plan as text. Without a `source`, it uses whatever data and weights can be found from here."""
    world = planned_world(config)
    source, data_notes = (source, []) if source else _open_source(config)
    adviser = _adviser(config, _image_count(source))
    groups = plan_student_groups(config, world, planned_gpu_info(config), here=False)
    lines = ["\n\n".join(_student_plan(group, source, data_notes) for group in groups)]
    if len(groups) > 1:
        lines.append("the students step together, so the job takes as long as the slowest of them")

    idle_gpus = gpus_per_node(config) - world.local_size
    if not adviser.fits([]):
        lines.append(f"warning: it will not fit in {USABLE_MEMORY:.0%} of the GPU's memory. {adviser.remedies()}")
    elif idle_gpus > 0:
        warning = f"warning: {idle_gpus} of a node's {gpus_per_node(config)} GPUs get no work"
        micro = None if config.cluster.ranks_per_node else adviser.working_micro_batch()
        if micro:
            warning += ". " + adviser.suggest_with_another_result([f"batch.micro={micro}"])
        lines.append(warning)
    return "\n".join(lines)


def planned_world(config: Config) -> World:
    """Return the job's ranks. If they cannot share the batch, refuse with advice that has been checked."""
    world = requested_world(config)
    try:
        plan_student_groups(config, world, planned_gpu_info(config), here=False)
    except UnevenBatch as error:
        cause, _, _ = str(error).partition(";")  # The error's general advice follows the semicolon.
        raise UserError(f"{cause}. {_adviser(config).remedies()}") from error
    return world


def fit_micro_batch(config: Config) -> list[str]:
    """Shrink a micro-batch that would leave ranks without work, if no result depends on it. Return notices."""
    ranks = config.cluster.nodes * ranks_per_node(config)
    continues_a_run = config.run.from_ or (config.init.weights and config.init.carry == "everything")
    if config.micro_batches % ranks == 0 or continues_a_run or result_depends_on_micro_batch(config):
        return []
    adviser = _adviser(config)
    smaller = None if adviser.has_begun else adviser.working_micro_batch()
    if not smaller:
        return []
    before = config.batch.micro
    config.batch.micro = smaller
    return [f"batch.micro={smaller} replaces {before}, so that {ranks} ranks can share the batch; the loss is the same"]


def _adviser(config: Config, images: int = IMAGENET_IMAGES) -> Adviser:
    run = RunFolder(located(config.run.dir or "")).leading(config)
    try:
        teacher = _awaited_teacher(config)
    except UserError:  # The plan's notes report this error.
        teacher = None
    return Adviser(with_fitted_heads(config, images), teacher, has_begun=bool(run.checkpoint_steps()))


def _open_source(config: Config) -> tuple[Source | None, list[str]]:
    """The data if it can be opened from here, and otherwise any notes that say why not."""
    if "data.path" in awaited_paths(config):
        return None, []
    try:
        return open_data(config, Indexing(allowed=False)), []
    except UserError as error:
        return None, [f"before a launch: {error}"]


def _image_count(source: Source | None) -> int:
    return len(source) if source else IMAGENET_IMAGES


def _student_plan(group: StudentGroup, source: Source | None, data_notes: list[str]) -> str:
    awaited = awaited_paths(group.config)  # the paths that an earlier job has yet to write
    notes = [
        f"{key}={path} is checked when job {group.config.cluster.after} has ended" for key, path in awaited.items()
    ]
    notes += data_notes
    images = _image_count(source)
    start = _find_starting_point(group.config, source, images, awaits_job=bool(awaited))
    notes += start.notes

    config = start.config
    assert config.run.steps is not None
    world = group.runtime.world
    estimate = MemoryEstimate(config, world, planned_gpu_info(config), start.frozen_teacher)
    teacher_share = world.size / sum(group.sizes) if group.sizes else 1
    rows = _run_rows(start)
    rows["hardware"] = hardware_row(estimate, has_other_students=bool(group.sizes))
    rows["data"] = f"{config.data.path or 'not given'}, {images:,} images"
    if not source:
        rows["data"] += " assumed"
    rows |= schedule_rows(estimate, images)
    rows |= memory_rows(estimate)
    rows |= time_rows(estimate, config.run.steps - start.steps_done, teacher_share)
    rows |= float8_rows(estimate, teacher_share)

    epochs = config.run.steps * config.batch.size / images
    if source and epochs > _MAX_EPOCHS:
        notes.append(
            f"warning: {epochs:,.0f} passes over {images:,} images would learn them by heart; "
            "check data.path, or shorten the run with run.epochs"
        )
    lines = [f"{name:<11} {text}" for name, text in rows.items()]
    return "\n".join([*lines, *estimate.runtime.notices, *overruns(config), *notes])


def _find_starting_point(config: Config, source: Source | None, images: int, awaits_job: bool) -> _StartingPoint:
    """An error becomes a note, because the weights may be missing only on the machine that makes the plan."""
    try:
        saved = newest_listed(RunFolder(located(config.run.dir or ""))) if source else None
        if awaits_job:
            return _StartingPoint(resolve_lengths(config, images), _awaited_teacher(config))
        config, start = find_start(config, source, saved, images)
        rows = start.describe(config)
        return _StartingPoint(config, start.frozen_teacher(config), start.steps_done, rows, start.news())
    except UserError as error:
        return _StartingPoint(resolve_lengths(config, images), notes=[f"before a launch: {error}"])


def _run_rows(start: _StartingPoint) -> dict[str, str]:
    config = start.config
    rows = {"run": f"{config.name} in {config.run.dir}"}
    if start.steps_done:
        rows["run"] += f", from step {start.steps_done:,}"
    rows |= start.rows
    if config.ext:
        rows["plug-ins"] = ", ".join(config.ext)
    return rows


def _awaited_teacher(config: Config) -> NetworkSpec | None:
    """Return the frozen teacher's architecture, even if an earlier job has yet to train its weights."""
    teacher_config = awaited_config(config, config.distill.teacher)
    if teacher_config:
        return NetworkSpec(teacher_config.model, with_fitted_heads(teacher_config).heads)
    return FromScratch(matching_teacher(config), None).frozen_teacher(config)
