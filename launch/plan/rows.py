"""Formats the estimates as the rows that `dinotrain plan` prints. Each row is a label and its text."""

from dataclasses import replace

from dinotrain.kernels.scaled import ALIGNMENT
from dinotrain.launch.plan.hardware import cores_per_rank, planned_gpu
from dinotrain.launch.plan.step_time import step_time
from dinotrain.optim.schedules import peak_lr
from dinotrain.train.infra.flops import flops_per_image, patch_tokens
from dinotrain.train.infra.memory import GIB, MemoryEstimate

_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S
_CLEAR_SAVING = 0.1  # of a step's time; the formulas are no more accurate than this


def hardware_row(estimate: MemoryEstimate, has_other_students: bool) -> str:
    config = estimate.recipe
    runtime = estimate.runtime
    gpu = planned_gpu(config)
    devices = f"{config.cluster.nodes} × {runtime.world.local_size} {gpu.info.name if gpu else 'CPU'}"
    relation = ", of which" if has_other_students else " ="
    precision = str(runtime.dtype).removeprefix("torch.")
    if runtime.float8:
        precision += " with float8"
    checkpointing = runtime.activation_checkpointing
    if config.compute.recompute == "auto":
        checkpointing += " (auto)"
    return (
        f"{devices}{relation} {runtime.world.size} ranks, {precision}, weights sharded over {runtime.shard_size}, "
        f"activation checkpointing: {checkpointing}"
    )


def schedule_rows(estimate: MemoryEstimate, images: int) -> dict[str, str]:
    """`images` is the size of the data set."""
    config = estimate.recipe
    batch = config.batch
    steps = config.run.steps
    assert steps is not None
    ranks = estimate.runtime.world.size
    return {
        "batch": f"{batch.size} images = {ranks} ranks × {estimate.micro_batches} accumulated × {batch.micro}",
        "tokens": f"{_abbreviate(batch.size * patch_tokens(config), 3)} patch tokens a step",
        "length": f"{steps:,} steps, {steps * batch.size / images:,.1f} passes over the data",
        "peak lr": f"{peak_lr(config):.3g}",
    }


def memory_rows(estimate: MemoryEstimate) -> dict[str, str]:
    config = estimate.recipe
    gpu = planned_gpu(config)
    backbone = _abbreviate(estimate.student.backbone, 2)
    heads = _abbreviate(estimate.student.heads, 2)
    memory = estimate.memory()
    total = f"about {estimate.peak_bytes() / GIB:.1f} GiB a rank"
    if gpu:
        total += f" of {gpu.spec.gib:.0f}"
    parts = ", ".join(f"{part} {size / GIB:.1f}" for part, size in memory.items())
    among_shards, among_replicas = estimate.traffic()
    return {
        "parameters": f"{backbone} parameters in the backbone, {heads} in the heads",
        "memory": f"{total} ({parts})",
        "traffic": (
            f"{among_shards / GIB:.1f} GiB a step from each rank among shards, "
            f"{among_replicas / GIB:.1f} among replicas"
        ),
        "checkpoint": f"{estimate.checkpoint_bytes() / GIB:.2f} GiB, every {config.checkpoint.every:,} steps",
    }


def time_rows(estimate: MemoryEstimate, steps_left: int, teacher_share: float) -> dict[str, str]:
    config = estimate.recipe
    world = estimate.runtime.world
    flops = config.batch.size * flops_per_image(config, estimate.frozen_teacher, teacher_share) / world.size
    work = f"{flops / 1e12:.3g} TFLOP a step on each rank"
    time = step_time(estimate, teacher_share)
    if time is None:
        return {"time": f"{work}; `make bench` measures this machine's speed, for cluster.benchmark"}

    parts = [f"compute {time.compute:.3g} s for {work}"]
    gpu = planned_gpu(config)
    if gpu and world.size > 1:
        communication = f"communication {time.communication:.3g} s at {gpu.spec.link_gb_s:g} GB/s in a node"
        if estimate.sent_by_node():
            communication += f" and {gpu.spec.network_gbit:g} Gbit/s a GPU (cluster.network_gbit)"
        parts.append(communication)
    parts.append(f"loader {time.loader:.3g} s on {cores_per_rank(config, world)} cores")

    best_s, worst_s = time.range
    unit_s, unit = (_DAY_S, "days") if steps_left * best_s > _DAY_S else (_HOUR_S, "hours")
    duration = f"{steps_left * best_s / unit_s:.1f} to {steps_left * worst_s / unit_s:.1f} {unit}"
    return {
        "step": "; ".join(parts),
        "time": (
            f"an estimated {duration} at {best_s:.3g} to {worst_s:.3g} s a step, limited by {time.limit}, "
            f"with no queueing or restarts; {time.basis}"
        ),
    }


def float8_rows(estimate: MemoryEstimate, teacher_share: float) -> dict[str, str]:
    """Say how much shorter the job would be in float8, if it does not use that and would gain clearly."""
    config = estimate.recipe
    gpu = planned_gpu(config)
    if gpu is None or config.compute.float8 != "none" or config.adapt.lora_rank:  # LoRA's layers stay in bf16.
        return {}
    if config.model.dim % ALIGNMENT or config.model.ffn_hidden % ALIGNMENT:  # So do layers of such widths.
        return {}
    float8_config = replace(config, compute=replace(config.compute, float8="rowwise"))
    float8_estimate = MemoryEstimate(float8_config, estimate.runtime.world, gpu.info, estimate.frozen_teacher)
    time = step_time(estimate, teacher_share)
    float8_time = step_time(float8_estimate, teacher_share)
    if time is None or float8_time is None:
        return {}
    best_s, _ = time.range
    float8_best_s, _ = float8_time.range
    saving = 1 - float8_best_s / best_s
    if saving < _CLEAR_SAVING:
        return {}
    return {
        "float8": (
            f"compute.float8=rowwise would shorten the job by an estimated {saving:.0%}, to {float8_best_s:.3g} s a "
            "step at best; it rounds more coarsely, and needs the package's `float8` extra"
        )
    }


def _abbreviate(number: float, digits: int) -> str:
    """Write a count as 1.3B or 304M, with at least `digits` significant digits."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            scaled = number / size
            decimals = max(digits - len(str(int(scaled))), 0)
            return f"{scaled:.{decimals}f}{suffix}"
    return f"{number:.0f}"
