"""A team is the ranks that train one student. Most jobs have one, which is all their ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.schema import Config
from dinotrain.config.students import share_out_ranks, student_config
from dinotrain.distributed import World, build_mesh, in_teams
from dinotrain.train.compute import Card, Compute, choose_compute


@dataclass(frozen=True)
class Team:
    config: Config
    compute: Compute
    name: str = ""
    # With several teams:
    mesh: DeviceMesh | None = None
    sizes: Sequence[int] = ()
    teacher_micro: int = 0
    teacher_place: tuple[Compute, DeviceMesh] | None = None  # over all ranks of the job


def plan_teams(config: Config, world: World, card: Card | None, here: bool = True) -> list[Team]:
    """Each as its first rank sees it, unless there is only one."""
    if not config.students:
        return [Team(config, choose_compute(config, world, card, here))]
    configs = {name: student_config(config, name) for name in config.students}
    sizes, teams = share_out_ranks(list(configs.values()), world.size), []
    for (name, own), size in zip(configs.items(), sizes, strict=True):
        if own.compute.sharding == "hybrid" and not own.compute.shard_size:
            own.compute.shard_size = math.gcd(size, world.local_size)
        compute = choose_compute(own, replace(world, rank=0, size=size), card, here)
        teams.append(Team(own, compute, name, sizes=sizes, teacher_micro=config.batch.micro))
    return teams


@contextmanager
def join_team(teams: list[Team], world: World) -> Iterator[Team]:
    """Within, the collectives of `dinotrain.distributed` span this rank's team."""
    if not teams[0].sizes:
        yield teams[0]
        return
    device = teams[0].compute.device
    ranks = [range(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(teams[0].sizes)])]
    # Every rank must take part in making every group.
    meshes = [build_mesh(device, own, team.compute.shard_size) for team, own in zip(teams, ranks, strict=True)]
    whole = build_mesh(device, range(world.size), world.local_size)
    number = next(number for number, own in enumerate(ranks) if world.rank in own)
    team = teams[number]
    compute = replace(team.compute, world=replace(team.compute.world, rank=world.rank - ranks[number].start))
    with in_teams(ranks):
        mesh = meshes[number] if compute.uses_fsdp else None
        yield replace(team, compute=compute, mesh=mesh, teacher_place=(replace(compute, world=world), whole))
