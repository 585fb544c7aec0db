"""Splits a job's ranks into student groups, each of which trains one student. Most jobs have one group of all ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.schema.training import Config
from dinotrain.config.students import share_out_ranks, student_config
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.process_groups import build_mesh
from dinotrain.distributed.ranks import World, in_student_groups
from dinotrain.train.distill.shared_teacher import TeacherPlacement
from dinotrain.train.infra.runtime import Runtime, choose_runtime


@dataclass(frozen=True)
class StudentGroup:
    """One student's settings and ranks. The fields with defaults are set only in a job with `students`."""

    config: Config
    runtime: Runtime
    name: str = ""
    sizes: Sequence[int] = ()  # the number of ranks in each student group of the job
    teacher_images_per_pass: int = 0
    # `join_student_group` adds these two.
    mesh: DeviceMesh | None = None
    teacher_placement: TeacherPlacement | None = None

    @property
    def teacher_share(self) -> float:
        """The share of the teacher's work that this group's ranks do."""
        return self.runtime.world.size / sum(self.sizes) if self.sizes else 1


def plan_student_groups(config: Config, world: World, gpu: GpuInfo | None, here: bool = True) -> list[StudentGroup]:
    """Choose each student's ranks and runtime. With `students`, each runtime is that of the group's first rank.

    `here` is false where the plan is for another machine, as in `choose_runtime`.
    """
    if not config.students:
        return [StudentGroup(config, choose_runtime(config, world, gpu, here))]

    students = {name: student_config(config, name) for name in config.students}
    sizes = share_out_ranks(list(students.values()), world.size)
    groups = []
    for (name, student), size in zip(students.items(), sizes, strict=True):
        if student.compute.sharding == "hybrid" and not student.compute.shard_size:
            student.compute.shard_size = math.gcd(size, world.local_size)
        runtime = choose_runtime(student, replace(world, rank=0, size=size), gpu, here)
        groups.append(StudentGroup(student, runtime, name, sizes, teacher_images_per_pass=config.batch.micro))
    return groups


@contextmanager
def join_student_group(groups: list[StudentGroup], world: World) -> Iterator[StudentGroup]:
    """Yield this rank's student group. While the block runs, collectives span only that group."""
    if not groups[0].sizes:
        yield groups[0]
        return

    # Every rank must take part in making every mesh.
    device = groups[0].runtime.device
    ranks_by_group = _consecutive_ranges(groups[0].sizes)
    meshes = [
        build_mesh(device, ranks, group.runtime.shard_size) for group, ranks in zip(groups, ranks_by_group, strict=True)
    ]
    teacher_mesh = build_mesh(device, range(world.size), world.local_size)

    index = next(index for index, ranks in enumerate(ranks_by_group) if world.rank in ranks)
    group = groups[index]
    group_world = replace(group.runtime.world, rank=world.rank - ranks_by_group[index].start)
    runtime = replace(group.runtime, world=group_world)
    mesh = meshes[index] if runtime.uses_fsdp else None
    # How the teacher is all-gathered must not depend on this rank's student.
    teacher_runtime = replace(
        runtime,
        world=world,
        shard_size=world.local_size,
        float8_all_gather=group.config.compute.float8_all_gather and bool(runtime.float8) and world.local_size > 1,
        ranks_share_kernels=False,
    )
    placement = TeacherPlacement(teacher_runtime, teacher_mesh, group.sizes, group.teacher_images_per_pass)
    with in_student_groups(ranks_by_group):
        yield replace(group, runtime=runtime, mesh=mesh, teacher_placement=placement)


def _consecutive_ranges(sizes: Sequence[int]) -> list[range]:
    ranges = []
    first = 0
    for size in sizes:
        ranges.append(range(first, first + size))
        first += size
    return ranges
