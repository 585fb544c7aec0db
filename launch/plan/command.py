"""`dinotrain plan`: what a job would do and need, worked out without a GPU."""

from dinotrain.config.lengths import overruns, settle
from dinotrain.config.network import NetworkSpec
from dinotrain.config.ranks import UnevenBatch
from dinotrain.config.schema.training import Config
from dinotrain.data.shards.index import Indexing
from dinotrain.data.sources import open_data
from dinotrain.data.sources.base import Source
from dinotrain.distributed.collectives import World
from dinotrain.errors import UserError
from dinotrain.launch.plan.advice import USABLE, Adviser, result_depends_on_micro_batch
from dinotrain.launch.plan.hardware import (
    GIB,
    cores_per_rank,
    gpus_per_node,
    planned_gpu,
    ranks_per_node,
    requested_world,
)
from dinotrain.launch.plan.memory import Footprint
from dinotrain.launch.plan.step_time import step_time
from dinotrain.optim.schedules import peak_lr
from dinotrain.resolve.awaited import awaited_config, awaited_paths
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.runs.remote import located
from dinotrain.train.distill.student_groups import StudentGroup, plan_student_groups
from dinotrain.train.infra.flops import flops_per_image, patch_tokens
from dinotrain.train.start.find import find_start
from dinotrain.train.start.fresh import FromScratch
from dinotrain.train.start.matching import matching_teacher

IMAGENET_IMAGES = 1_281_167
_MOST_PASSES = 5000  # the 7B's million steps would be 3,200 over ImageNet


def planned_world(config: Config) -> World:
    world, gpu = requested_world(config), planned_gpu(config)
    try:
        plan_student_groups(config, world, gpu and gpu[0], here=False)
    except UnevenBatch as error:
        raise UserError(f"{str(error).partition(';')[0]}. {_adviser(config).remedies()}") from error
    return world


def fit_micro_batch(config: Config) -> list[str]:
    """Changes a micro-batch that would leave ranks without work, if no result depends on it. Returns notices."""
    ranks, micro = config.cluster.nodes * ranks_per_node(config), config.batch.micro
    carries_on = config.run.from_ or (config.init.weights and config.init.carry == "everything")
    if config.micro_batches % ranks == 0 or carries_on or result_depends_on_micro_batch(config):
        return []
    if (adviser := _adviser(config)).has_begun or not (fitting := adviser.working_micro_batch()):
        return []
    config.batch.micro = fitting
    return [f"batch.micro={fitting} replaces {micro}, so that {ranks} ranks can share the batch; the loss is the same"]


def _adviser(config: Config) -> Adviser:
    run = RunFolder(located(config.run.dir or "")).leading(config)
    try:
        teacher = _awaited_teacher(config)
    except UserError:  # the plan names it
        teacher = None
    return Adviser(config, teacher, has_begun=bool(run.checkpoint_steps()))


def make_plan(config: Config, source: Source | None = None) -> str:
    """Without a checked `source`, it makes do with the data and weights that can be found from here."""
    world, gpu, adviser = planned_world(config), planned_gpu(config), _adviser(config)
    plans = [
        _student_plan(student_group, source)
        for student_group in plan_student_groups(config, world, gpu and gpu[0], here=False)
    ]
    warnings = []
    if len(plans) > 1:
        warnings.append("the students step together, so the job takes as long as the slowest of them")
    if not adviser.fits([]):
        warnings.append(f"warning: it will not fit in {USABLE:.0%} of the GPU's memory. {adviser.remedies()}")
    elif (idle := gpus_per_node(config) - world.local_size) > 0:
        micro = None if config.cluster.ranks_per_node else adviser.working_micro_batch()
        words = f"batch.micro={micro}" + " run.accept_changes=true" * adviser.has_begun
        remedy = f". With another result, this fits: {words}." if micro else ""
        warnings.append(f"warning: {idle} of a node's {gpus_per_node(config)} GPUs get no work{remedy}")
    return "\n".join(["\n\n".join(plans), *warnings])


def _student_plan(student_group: StudentGroup, source: Source | None) -> str:
    config, world, notes = student_group.config, student_group.runtime.world, list[str]()
    awaited = awaited_paths(config)
    notes += [f"{key}={path} is checked when job {config.cluster.after} has ended" for key, path in awaited.items()]
    try:
        if "data.path" not in awaited:
            source = source or open_data(config, Indexing(allowed=False))
    except UserError as error:
        notes.append(f"before a launch: {error}")
    images, origins, done = len(source) if source else IMAGENET_IMAGES, {}, 0
    try:
        saved = newest_listed(RunFolder(located(config.run.dir or ""))) if source else None
        if awaited:
            config, teacher = settle(config, images), _awaited_teacher(config)
        else:
            config, start = find_start(config, source, saved, images)
            origins, teacher, done = start.describe(config), start.frozen_teacher(config), start.steps_done
            notes += start.news()
    except UserError as error:
        config, teacher = settle(config, images), None
        notes.append(f"before a launch: {error}")
    assert config.run.steps is not None
    gpu, batch, steps = planned_gpu(config), config.batch, config.run.steps
    info = gpu and gpu[0]
    need = Footprint(config, world, info, teacher)
    memory, (within, between) = need.memory(), need.traffic()
    precision = str(need.runtime.dtype).removeprefix("torch.") + (" with float8" if need.runtime.float8 else "")
    rows = {
        "run": f"{config.name} in {config.run.dir}" + f", from step {done:,}" * bool(done),
        **origins,
        **({"plug-ins": ", ".join(config.ext)} if config.ext else {}),
        "hardware": f"{config.cluster.nodes} × {world.local_size} {info.name if info else 'CPU'}"
        f"{', of which' if student_group.sizes else ' ='} {world.size} ranks, "
        f"{precision}, weights sharded over {need.runtime.shard_size}, "
        f"activation checkpointing: {config.compute.recompute}",
        "data": f"{config.data.path or 'not given'}, {images:,} images" + " assumed" * (not source),
        "batch": f"{batch.size} images = {world.size} ranks × {need.micro_batches} accumulated × {batch.micro}",
        "tokens": f"{_short(batch.size * patch_tokens(config), 3)} patch tokens a step",
        "length": f"{steps:,} steps, {steps * batch.size / images:,.1f} passes over the data",
        "peak lr": f"{peak_lr(config):.3g}",
        "parameters": f"{_short(need.student.backbone, 2)} parameters in the backbone, "
        f"{_short(need.student.heads, 2)} in the heads",
        "memory": f"about {sum(memory.values()) / GIB:.1f} GiB a rank"
        + (f" of {gpu[1].gib:.0f}" if gpu else "")
        + f" ({', '.join(f'{part} {size / GIB:.1f}' for part, size in memory.items())})",
        "traffic": f"{within / GIB:.1f} GiB a step from each rank among shards, {between / GIB:.1f} among replicas",
        "checkpoint": f"{need.checkpoint_bytes() / GIB:.2f} GiB, every {config.checkpoint.every:,} steps",
        **_time(need, steps - done, world.size / sum(student_group.sizes or [world.size])),
    }
    if source and (passes := steps * batch.size / images) > _MOST_PASSES:
        notes.append(
            f"warning: {passes:,.0f} passes over {images:,} images would learn them by heart; "
            "check data.path, or shorten the run with run.epochs"
        )
    lines = [f"{name:<11} {text}" for name, text in rows.items()]
    return "\n".join([*lines, *need.runtime.notices, *overruns(config), *notes])


def _awaited_teacher(config: Config) -> NetworkSpec | None:
    """Of its weights only the teacher's shapes count for the plan."""
    if theirs := awaited_config(config, config.distill.teacher):
        return NetworkSpec(theirs.model, theirs.heads)
    return FromScratch(matching_teacher(config), None).frozen_teacher(config)


def _time(need: Footprint, steps: int, teacher_share: float) -> dict[str, str]:
    config, world, gpu = need.recipe, need.runtime.world, planned_gpu(need.recipe)
    flops = config.batch.size * flops_per_image(config, need.frozen_teacher, teacher_share) / world.size
    work = f"{flops / 1e12:.3g} TFLOP a step on each rank"
    if not (time := step_time(need, teacher_share)):
        return {"time": f"{work}; `make bench` measures this machine's speed, for cluster.benchmark"}
    parts = [f"compute {time.compute:.3g} s for {work}"]
    if gpu and world.size > 1:
        network = f" and {gpu[1].network_gbit:g} Gbit/s a GPU (cluster.network_gbit)" * bool(need.sent_by_node())
        parts.append(f"communication {time.communication:.3g} s at {gpu[1].link_gb_s:g} GB/s in a node{network}")
    parts.append(f"loader {time.loader:.3g} s on {cores_per_rank(config, world)} cores")
    least, most = time.range
    size, unit = (86400, "days") if steps * least > 86400 else (3600, "hours")
    return {
        "step": "; ".join(parts),
        "time": f"an estimated {steps * least / size:.1f} to {steps * most / size:.1f} {unit} at {least:.3g} to "
        f"{most:.3g} s a step, limited by {time.limit}, with no queueing or restarts; {time.basis}",
    }


def _short(number: float, digits: int) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.{max(digits - len(str(int(number / size))), 0)}f}{unit}"
    return f"{number:.0f}"
