"""`dinotrain plan`: what a job would do and need, worked out without a GPU."""

from collections.abc import Callable
from dataclasses import replace

import torch
import yaml

from dinotrain.config.lengths import overruns, settle
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.data.shards.index import Indexing
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.distributed import World
from dinotrain.errors import UserError
from dinotrain.launch.awaited import awaited_config, awaited_paths
from dinotrain.launch.footprint import GIB, Footprint
from dinotrain.optim.schedules import peak_rate
from dinotrain.runs.recovery import newest_listed
from dinotrain.train.compute import Card
from dinotrain.train.job import run_folder
from dinotrain.train.out_of_memory import savings, smaller_micro_batches
from dinotrain.train.start import Start, find_start, matching_teacher
from dinotrain.train.teams import Team, plan_teams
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
    gpus, each = gpus_per_node(config), ranks_per_node(config)
    if cluster.nodes == 1 and not cluster.ranks_per_node and not config.students:
        each = min(each, config.micro_batches)  # a small recipe takes only part of a node
    if 0 < gpus < each:
        raise UserError(f"cluster.ranks_per_node={each} needs as many GPUs on a node, and there are {gpus}")
    world = World(size=cluster.nodes * each, local_size=each)
    plan_teams(config, world, _card(config), here=False)
    return world


def make_plan(config: Config, source: Source | None = None) -> str:
    """Without a checked `source`, it makes do with the data and weights that can be found from here."""
    teams = plan_teams(config, planned_world(config), _card(config), here=False)
    return "\n\n".join(_team_plan(team, source) for team in teams)


def _team_plan(team: Team, source: Source | None) -> str:
    config, world, notes = team.config, team.compute.world, list[str]()
    awaited = awaited_paths(config)
    notes += [f"{key}={path} is checked when job {config.cluster.after} has ended" for key, path in awaited.items()]
    try:
        if "data.path" not in awaited:
            source = source or open_source(config.data.path, "data.path", config.data, Indexing(allowed=False))
    except UserError as error:
        notes.append(f"before a launch: {error}")
    images, origins = len(source) if source else IMAGENET_IMAGES, {}
    try:
        saved = newest_listed(run_folder(config)) if source else None
        config, start = (
            (settle(config, images), _awaited_start(config)) if awaited else find_start(config, source, saved, images)
        )
        origins = {} if awaited else start.describe(config)
        notes += [*(f"after step {change.step}: {change.what}" for change in start.new_changes()), *start.effects]
    except UserError as error:
        config, start = settle(config, images), Start()
        notes.append(f"before a launch: {error}")
    assert config.run.steps is not None
    card, batch, steps = _card(config), config.batch, config.run.steps
    need = Footprint(config, world, card, start.frozen_teacher(config))
    memory, (within, between) = need.memory(), need.traffic()
    precision = str(need.compute.dtype).removeprefix("torch.") + (" with float8" if need.compute.float8 else "")
    rows = {
        "run": f"{config.name} in {config.run.dir}" + f", from step {start.steps_done:,}" * bool(start.resumed),
        **origins,
        "hardware": f"{config.cluster.nodes} × {world.local_size} {card.name if card else 'CPU'}"
        f"{', of which' if team.sizes else ' ='} {world.size} ranks, "
        f"{precision}, weights sharded over {need.compute.shard_size}, recomputation: {config.compute.recompute}",
        "data": f"{config.data.path or 'not given'}, {images:,} images" + " assumed" * (not source),
        "batch": f"{batch.size} images = {world.size} ranks × {need.micro_batches} accumulated × {batch.micro}",
        "tokens": f"{_short(batch.size * patch_tokens(config), 3)} patch tokens a step",
        "length": f"{steps:,} steps, {steps * batch.size / images:,.1f} passes over the data",
        "peak rate": f"{peak_rate(config):.3g}",
        "parameters": f"{_short(need.student.backbone, 2)} parameters in the backbone, "
        f"{_short(need.student.heads, 2)} in the heads",
        "memory": f"about {sum(memory.values()) / GIB:.1f} GiB a rank"
        + (f" of {_card_gib(config):.0f}" if card else "")
        + f" ({', '.join(f'{part} {size / GIB:.1f}' for part, size in memory.items())})",
        "traffic": f"{within / GIB:.1f} GiB a step from each rank among shards, {between / GIB:.1f} among replicas",
        "checkpoint": f"{need.checkpoint_bytes() / GIB:.2f} GiB, every {config.checkpoint.every:,} steps",
        "time": _time(config, world, card, start, world.size / sum(team.sizes or [world.size])),
    }
    if card and sum(memory.values()) > USABLE * _card_gib(config) * GIB:
        notes.append(f"warning: it will not fit in {USABLE:.0%} of the card. {_remedies(config, world, card, start)}")
    lines = [f"{name:<11} {text}" for name, text in rows.items()]
    return "\n".join([*lines, *need.compute.notices, *overruns(config), *notes])


def _awaited_start(config: Config) -> Start:
    """Of its weights only the teacher's shapes count for the plan."""
    if theirs := awaited_config(config, config.distill.teacher):
        return Start(planned_teacher=NetworkSpec(theirs.model, theirs.heads))
    return Start(teacher=matching_teacher(config))


def gpus_per_node(config: Config) -> int:
    if config.compute.device == "cpu":
        return 0
    return torch.cuda.device_count() if config.cluster.gpus_per_node is None else config.cluster.gpus_per_node


def ranks_per_node(config: Config) -> int:
    return config.cluster.ranks_per_node or gpus_per_node(config) or 1


def _card(config: Config) -> Card | None:
    if not gpus_per_node(config):
        return None
    if config.cluster.gpus_per_node is None:
        return Card(torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    return Card(f"NVIDIA {config.cluster.card}", (8, 0) if config.cluster.card == "A100" else (9, 0))


def _card_gib(config: Config) -> float:
    is_here = config.cluster.gpus_per_node is None
    return torch.cuda.get_device_properties(0).total_memory / GIB if is_here else config.cluster.card_gib


def _time(config: Config, world: World, card: Card | None, start: Start, teacher_share: float) -> str:
    flops = config.batch.size * flops_per_image(config, start.frozen_teacher(config), teacher_share) / world.size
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


def _remedies(config: Config, world: World, card: Card, start: Start) -> str:
    def fits(words: list[str]) -> bool:
        changed = _with(config, words)
        try:
            need = Footprint(
                changed,
                world if config.distill.is_shared else planned_world(changed),
                card,
                start.frozen_teacher(config),
            )
        except UserError:  # so many ranks cannot share the batch
            return False
        return sum(need.memory().values()) <= USABLE * _card_gib(config) * GIB

    keeping = savings(config, world)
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
