"""`dinotrain plan`: what a job would do and need, worked out without a GPU."""

from collections.abc import Callable
from dataclasses import replace

import torch
import yaml

from dinotrain.config.lengths import overruns, settle
from dinotrain.config.schema import Config
from dinotrain.data.shards.index import Indexing
from dinotrain.data.sources import open_source
from dinotrain.distributed import World
from dinotrain.errors import UserError
from dinotrain.launch.footprint import GIB, Footprint
from dinotrain.launch.job import Inputs
from dinotrain.optim.schedules import scaled_lr
from dinotrain.train.compute import Card, check_rank_count
from dinotrain.train.out_of_memory import savings, smaller_micro_batches
from dinotrain.train.start import Start, find_start
from dinotrain.train.work import bf16_peak, flops_per_image, patch_tokens

IMAGENET_IMAGES = 1_281_167
USABLE = 0.9  # of a card; the rest goes to CUDA, NCCL and fragmentation
_MAX_NODES_SUGGESTED = 1024


def planned_world(config: Config) -> World:
    cluster = config.cluster
    if cluster.launcher == "local" and cluster.nodes > 1:
        raise UserError(f"cluster=local has one node, not cluster.nodes={cluster.nodes}")
    if cluster.launcher == "slurm" and cluster.gpus_per_node is None:
        raise UserError("a SLURM job needs cluster.gpus_per_node")
    gpus = _gpus_per_node(config)
    each = cluster.ranks_per_node or gpus or 1
    if 0 < gpus < each:
        raise UserError(f"cluster.ranks_per_node={each} needs as many GPUs on a node, and there are {gpus}")
    check_rank_count(config, cluster.nodes * each)
    return World(size=cluster.nodes * each, local_size=each)


def make_plan(config: Config, inputs: Inputs | None = None) -> str:
    """Without checked `inputs`, it makes do with the data and teacher that can be found from here."""
    world, notes = planned_world(config), list[str]()
    images, start = (len(inputs.source), inputs.start) if inputs else _look_around(config, notes)
    config = settle(config, images, start.resumed.config if start.resumed else None)
    assert config.run.steps is not None
    card, batch, steps = _card(config), config.batch, config.run.steps
    need = Footprint(config, world, card, start.frozen_teacher)
    memory, (within, between) = need.memory(), need.traffic()
    precision = str(need.compute.dtype).removeprefix("torch.") + (" with float8" if need.compute.float8 else "")
    rows = {
        "run": f"{config.name} in {config.run.dir}" + f", from step {start.steps_done:,}" * bool(start.resumed),
        "hardware": f"{config.cluster.nodes} × {world.local_size} {card.name if card else 'CPU'} = {world.size} ranks, "
        f"{precision}, weights sharded over {need.compute.shard_size}, recomputation: {config.compute.recompute}",
        "data": f"{config.data.path or 'not given'}, {images:,} images" + " assumed" * bool(notes),
        "batch": f"{batch.size} images = {world.size} ranks × {need.micro_batches} accumulated × {batch.micro}",
        "tokens": f"{_short(batch.size * patch_tokens(config), 3)} patch tokens a step",
        "length": f"{steps:,} steps, {steps * batch.size / images:,.1f} passes over the data",
        "peak rate": f"{scaled_lr(config).peak:.3g}",
        "parameters": f"{_short(need.student.backbone, 2)} parameters in the backbone, "
        f"{_short(need.student.heads, 2)} in the heads",
        "memory": f"about {sum(memory.values()) / GIB:.1f} GiB a rank"
        + (f" of {_card_gib(config):.0f}" if card else "")
        + f" ({', '.join(f'{part} {size / GIB:.1f}' for part, size in memory.items())})",
        "traffic": f"{within / GIB:.1f} GiB a step from each rank among shards, {between / GIB:.1f} among replicas",
        "checkpoint": f"{need.checkpoint_bytes() / GIB:.2f} GiB, every {config.checkpoint.every:,} steps",
        "time": _time(config, world, card, start),
    }
    if card and sum(memory.values()) > USABLE * _card_gib(config) * GIB:
        notes.append(f"warning: it will not fit in {USABLE:.0%} of the card. {_remedies(config, card, start)}")
    lines = [f"{name:<11} {text}" for name, text in rows.items()]
    return "\n".join([*lines, *need.compute.notices, *overruns(config), *notes])


def _look_around(config: Config, notes: list[str]) -> tuple[int, Start]:
    try:
        source = open_source(config.data.path, "data.path", config.data, Indexing(allowed=False))
        return len(source), find_start(config, source, None)
    except UserError as error:
        notes.append(f"before a launch: {error}")
        return IMAGENET_IMAGES, Start()


def _gpus_per_node(config: Config) -> int:
    if config.compute.device == "cpu":
        return 0
    return torch.cuda.device_count() if config.cluster.gpus_per_node is None else config.cluster.gpus_per_node


def _card(config: Config) -> Card | None:
    if not _gpus_per_node(config):
        return None
    if config.cluster.gpus_per_node is None:
        return Card(torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    return Card(f"NVIDIA {config.cluster.card}", (8, 0) if config.cluster.card == "A100" else (9, 0))


def _card_gib(config: Config) -> float:
    is_here = config.cluster.gpus_per_node is None
    return torch.cuda.get_device_properties(0).total_memory / GIB if is_here else config.cluster.card_gib


def _time(config: Config, world: World, card: Card | None, start: Start) -> str:
    flops = config.batch.size * flops_per_image(config, start.frozen_teacher) / world.size
    work, peak = f"{flops / 1e12:.3g} TFLOP a step on each rank", card and bf16_peak(card.name)
    if not peak:
        return f"{work}; `make bench` measures this machine's speed"
    share = config.cluster.share_of_peak
    seconds = flops / (share * peak)
    days = seconds * ((config.run.steps or 0) - start.steps_done) / 86400
    return (
        f"an estimated {days:.1f} days at {seconds:.2f} s a step: {work}, assuming {share:.0%} of "
        f"{peak / 1e12:.0f} TFLOP/s (cluster.share_of_peak), with no queueing or restarts"
    )


def _remedies(config: Config, card: Card, start: Start) -> str:
    def fits(words: list[str]) -> bool:
        changed = _with(config, words)
        try:
            need = Footprint(changed, planned_world(changed), card, start.frozen_teacher)
        except UserError:  # so many ranks cannot share the batch
            return False
        return sum(need.memory().values()) <= USABLE * _card_gib(config) * GIB

    keeping = savings(config, planned_world(config))
    together = [word for word in keeping if word != "compute.recompute=selective"]
    spread = [*together, *["compute.sharding=full"] * (not config.compute.shard_size)]
    nodes = range(config.cluster.nodes + 1, _MAX_NODES_SUGGESTED) if config.cluster.launcher == "slurm" else []
    searches = {
        "With the same result": [
            *([word] for word in keeping),
            together,
            *([*dict.fromkeys(spread), f"cluster.nodes={count}"] for count in nodes),
        ],
        "With another result": [[*together, f"batch.micro={size}"] for size in smaller_micro_batches(config)],
    }
    found = {kind: next(filter(fits, options), None) for kind, options in searches.items()}
    advice = [f"{kind}, this fits: {' '.join(_needed(words, fits))}." for kind, words in found.items() if words]
    return " ".join(advice) or "No setting makes it fit; choose a smaller model="


def _needed(words: list[str], fits: Callable[[list[str]], bool]) -> list[str]:
    for word in words:
        if fits(rest := [other for other in words if other != word]):
            words = rest
    return words


def _with(config: Config, words: list[str]) -> Config:
    for word in words:
        key, _, value = word.partition("=")
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: yaml.safe_load(value)})})
    return config


def _short(number: float, digits: int) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.{max(digits - len(str(int(number / size))), 0)}f}{unit}"
    return f"{number:.0f}"
