"""One pass of a frozen teacher that serves several students.

Every rank of the job runs the teacher on a slice of the batch, and sends each image's outputs to the ranks that train
on that image. The crops need not travel, because every rank can draw the same ones from the seed.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch, RawBatch, draw_views, finish_batch
from dinotrain.data.loader import prefetch
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Source
from dinotrain.models.backbone import Features
from dinotrain.models.head import Projection
from dinotrain.models.network import Network, Outputs
from dinotrain.models.randomness import ForwardRandomness
from dinotrain.objectives.base import Objective
from dinotrain.train.infra.parallelize import reshard
from dinotrain.train.infra.runtime import Runtime

_LOADER_WORKERS_PER_TEACHER_WORKER = 4


@dataclass(frozen=True)
class TeacherPlacement:
    """How a shared teacher and its work are divided among all ranks of the job."""

    runtime: Runtime
    mesh: DeviceMesh
    group_sizes: Sequence[int]  # the number of ranks of each student
    images_per_pass: int


class _RowFormat(NamedTuple):
    """What is needed to unpack rows that hold the teacher's outputs for one crop side by side."""

    widths: list[int]  # of the CLS feature, its bottleneck vector and, if there are any, all patches' together
    patch_count: int
    cls_prototypes: Tensor
    patch_prototypes: Tensor | None


@dataclass
class SharedTeacher:
    network: Network
    config: Config  # of this rank's student
    runtime: Runtime  # of this rank's student
    objective: Objective[Any]
    placement: TeacherPlacement
    _crops: Iterator[RawBatch] = field(init=False)

    @contextmanager
    def reading(self, source: Source, steps: range) -> Iterator[None]:
        """Load the global crops of this rank's slice for each step, while the block runs."""
        # All ranks must make the same number of passes, so the last ones pad their slice with the images before it.
        length = len(self._teacher_slice(0))
        first = min(self._teacher_slice(dist.get_rank()).start, self.config.batch.size - length)

        def draw(step: int) -> RawBatch:
            views = draw_views(config_at(self.config, step), source, step, first, length)
            return RawBatch(views.global_crops, None, None, None, ForwardRandomness(), [])

        worker_count = math.ceil(self.runtime.workers.count / _LOADER_WORKERS_PER_TEACHER_WORKER)
        with closing(prefetch(draw, steps, replace(self.runtime.workers, count=worker_count))) as crops:
            self._crops = crops
            yield

    @torch.no_grad()
    def run(self, batches: Sequence[MicroBatch]) -> list[Outputs]:
        """The teacher's outputs for this rank's micro-batches of the next step. Every rank of the job calls this."""
        runtime = self.runtime
        crops = finish_batch(next(self._crops), self.config, runtime.device, runtime.dtype, runtime.compile)
        rows, row_format = self._run_on_slice(crops.global_crops)
        rows_by_batch = self._exchange(rows).split(self.config.batch.micro)
        return [self._unpack(part, row_format, batch) for batch, part in zip(batches, rows_by_batch, strict=True)]

    def _run_on_slice(self, global_crops: Tensor) -> tuple[Tensor, _RowFormat]:
        """Run the teacher, and pack its outputs as [images, 2 views, width].

        All patches go through the head, because the masks are drawn by the ranks that train on the images.
        """
        patch_count = 0
        if self.config.heads.for_patches:
            patch_count = (global_crops.shape[-1] // self.config.model.patch_size) ** 2

        rows = []
        for crops in global_crops.unflatten(0, (2, -1)).split(self.placement.images_per_pass, dim=1):
            image_count = crops.shape[1]
            patch_indices = torch.arange(2 * image_count * patch_count, device=crops.device) if patch_count else None
            outputs: Outputs = self.network(crops.flatten(0, 1), patch_indices)
            columns = [outputs.features.cls, outputs.cls.bottleneck]
            if outputs.patches:
                columns.append(outputs.patches.bottleneck)
            columns = [column.reshape(2, image_count, -1) for column in columns]
            rows.append(torch.cat(columns, dim=2).transpose(0, 1))
        reshard(self.network)

        widths = [column.shape[2] for column in columns]
        patch_prototypes = outputs.patches.prototypes if outputs.patches else None
        return torch.cat(rows), _RowFormat(widths, patch_count, outputs.cls.prototypes, patch_prototypes)

    def _unpack(self, rows: Tensor, row_format: _RowFormat, batch: MicroBatch) -> Outputs:
        """Turn the rows of one micro-batch into the outputs that the teacher would have given for it."""
        columns = rows.transpose(0, 1).flatten(0, 1).split(row_format.widths, dim=1)
        cls_features = columns[0]
        patches = None
        if row_format.patch_prototypes is not None:
            all_patches = columns[2].reshape(len(cls_features) * row_format.patch_count, -1)
            patch_indices = self.objective.teacher_patch_indices(batch)
            patches = Projection(all_patches[patch_indices], row_format.patch_prototypes)
        cls = Projection(columns[1].contiguous(), row_format.cls_prototypes)
        no_patch_features = cls_features[:0]
        return Outputs(Features(cls_features, no_patch_features), cls, patches)

    def _exchange(self, rows: Tensor) -> Tensor:
        """Send the rows of this rank's teacher slice, and receive a row for each image that this rank trains on."""
        rank = dist.get_rank()
        teacher_slice = self._teacher_slice(rank)
        student_slices = self._student_slices()
        rows = rows[len(rows) - len(teacher_slice) :]  # without the padding

        sent = []
        for student_slice in student_slices:
            images = _overlap(teacher_slice, student_slice)
            first = images.start - teacher_slice.start
            sent.append(rows[first : first + len(images)])
        sent_counts = [len(part) for part in sent]
        received_counts = [
            len(_overlap(self._teacher_slice(sender), student_slices[rank])) for sender in range(len(student_slices))
        ]
        received = rows.new_empty(sum(received_counts), *rows.shape[1:])
        dist.all_to_all_single(received, torch.cat(sent), received_counts, sent_counts)
        return received

    def _teacher_slice(self, rank: int) -> range:
        """The images of the batch on which `rank` runs the teacher."""
        batch_size = self.config.batch.size
        per_rank = math.ceil(batch_size / sum(self.placement.group_sizes))
        return range(min(rank * per_rank, batch_size), min((rank + 1) * per_rank, batch_size))

    def _student_slices(self) -> list[range]:
        """For each rank of the job, the images of the batch that it trains on."""
        batch_size = self.config.batch.size
        slices = []
        for group_size in self.placement.group_sizes:
            for rank in range(group_size):
                slices.append(range(rank * batch_size // group_size, (rank + 1) * batch_size // group_size))
        return slices


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
