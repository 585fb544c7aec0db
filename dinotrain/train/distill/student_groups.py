"""A student group is the ranks that train one student. Most jobs have one, which is all their ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.schema.training import Config
from dinotrain.config.students import share_out_ranks, student_config
from dinotrain.distributed.collectives import World, build_mesh, in_student_groups
from dinotrain.distributed.devices import GpuInfo
from dinotrain.train.infra.runtime import Runtime, choose_runtime


@dataclass(frozen=True)
class StudentGroup:
    config: Config
    runtime: Runtime
    name: str = ""
    # With several student groups:
    mesh: DeviceMesh | None = None
    sizes: Sequence[int] = ()
    teacher_micro: int = 0
    teacher_runtime: tuple[Runtime, DeviceMesh] | None = None  # over all ranks of the job


def plan_student_groups(config: Config, world: World, gpu: GpuInfo | None, here: bool = True) -> list[StudentGroup]:
    """Each as its first rank sees it, unless there is only one."""
    if not config.students:
        return [StudentGroup(config, choose_runtime(config, world, gpu, here))]
    configs = {name: student_config(config, name) for name in config.students}
    sizes, student_groups = share_out_ranks(list(configs.values()), world.size), []
    for (name, own), size in zip(configs.items(), sizes, strict=True):
        if own.compute.sharding == "hybrid" and not own.compute.shard_size:
            own.compute.shard_size = math.gcd(size, world.local_size)
        runtime = choose_runtime(own, replace(world, rank=0, size=size), gpu, here)
        student_groups.append(StudentGroup(own, runtime, name, sizes=sizes, teacher_micro=config.batch.micro))
    return student_groups


@contextmanager
def join_student_group(student_groups: list[StudentGroup], world: World) -> Iterator[StudentGroup]:
    """Within, the collectives of `dinotrain.distributed.collectives` span this rank's student group."""
    if not student_groups[0].sizes:
        yield student_groups[0]
        return
    device = student_groups[0].runtime.device
    ranks = [range(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(student_groups[0].sizes)])]
    # Every rank must take part in making every group.
    meshes = [
        build_mesh(device, own, student_group.runtime.shard_size)
        for student_group, own in zip(student_groups, ranks, strict=True)
    ]
    whole = build_mesh(device, range(world.size), world.local_size)
    number = next(number for number, own in enumerate(ranks) if world.rank in own)
    student_group = student_groups[number]
    runtime = replace(
        student_group.runtime, world=replace(student_group.runtime.world, rank=world.rank - ranks[number].start)
    )
    with in_student_groups(ranks):
        mesh = meshes[number] if runtime.uses_fsdp else None
        yield replace(student_group, runtime=runtime, mesh=mesh, teacher_runtime=(replace(runtime, world=world), whole))
