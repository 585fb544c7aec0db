"""One teacher pass for several students. Every rank of the job takes a slice of the batch, and sends each image's
bottleneck vectors to the ranks that train on it. Crops need not travel: every rank can draw them for itself."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from dinotrain.data.batches import MicroBatch, RawBatch, draw_views, finish_batch
from dinotrain.data.loader import prefetch
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Source
from dinotrain.models.backbone import Features
from dinotrain.models.head import Projection
from dinotrain.models.network import Outputs
from dinotrain.models.randomness import Noise
from dinotrain.train.infra.parallelize import reshard
from dinotrain.train.state import TrainState
from dinotrain.train.step import teacher_patch_indices


@dataclass
class SharedTeacher:
    state: TrainState
    group_sizes: Sequence[int]
    micro: int  # images in one of the teacher's passes
    _slices: Iterator[RawBatch] = field(init=False)

    @contextmanager
    def reading(self, source: Source, steps: range) -> Iterator[None]:
        """This rank's global crops for each step. The last ranks repeat some images, since all must make every pass."""
        config, own = self.state.config, self._taught(dist.get_rank())
        length = len(self._taught(0))
        first = min(own.start, config.batch.size - length)

        def draw(step: int) -> RawBatch:
            global_crops, *_ = draw_views(config_at(config, step), source, step, first, length)
            return RawBatch(global_crops, None, None, None, Noise(), [])

        workers = self.state.runtime.workers
        with closing(prefetch(draw, steps, replace(workers, count=-(-workers.count // 4)))) as self._slices:
            yield

    @torch.no_grad()
    def teach(self, batches: Sequence[MicroBatch]) -> list[Outputs]:
        """What the teacher would give for each of this rank's micro-batches of the next step."""
        config, runtime, passes = self.state.config, self.state.runtime, []
        crops = finish_batch(next(self._slices), config, runtime.device, runtime.dtype, runtime.compile).global_crops
        patches = (crops.shape[-1] // config.model.patch_size) ** 2 if config.heads.for_patches else 0
        for part in crops.unflatten(0, (2, -1)).split(self.micro, dim=1):
            patch_indices = torch.arange(2 * part.shape[1] * patches, device=part.device) if patches else None
            last: Outputs = self.state.teacher(part.flatten(0, 1), patch_indices)
            parts = [last.features.cls, last.cls.bottleneck, *([last.patches.bottleneck] if last.patches else [])]
            parts = [one.reshape(2, part.shape[1], -1) for one in parts]
            passes.append(torch.cat(parts, 2).transpose(0, 1))
        reshard(self.state.teacher)
        outputs = []
        for batch, rows in zip(batches, self._exchange(torch.cat(passes)).split(config.batch.micro), strict=True):
            cls, cls_bottleneck, *patch_bottleneck = (
                rows.transpose(0, 1).flatten(0, 1).split([one.shape[2] for one in parts], 1)
            )
            picked = None
            if last.patches:
                bottleneck = patch_bottleneck[0].reshape(len(cls) * patches, -1)[teacher_patch_indices(config, batch)]
                picked = Projection(bottleneck, last.patches.prototypes)
            outputs.append(
                Outputs(Features(cls, cls[:0]), Projection(cls_bottleneck.contiguous(), last.cls.prototypes), picked)
            )
        return outputs

    def _exchange(self, rows: Tensor) -> Tensor:
        """From a row for each image of this rank's slice, to one for each image that it trains on."""
        size, rank = self.state.config.batch.size, dist.get_rank()
        trained = [
            range(n * size // student_group, (n + 1) * size // student_group)
            for student_group in self.group_sizes
            for n in range(student_group)
        ]
        own = self._taught(rank)
        rows = rows[len(rows) - len(own) :]
        sent = [rows[part.start - own.start :][: len(part)] for part in (_overlap(own, other) for other in trained)]
        counts = [len(_overlap(self._taught(other), trained[rank])) for other in range(len(trained))]
        received = rows.new_empty(sum(counts), *rows.shape[1:])
        dist.all_to_all_single(received, torch.cat(sent), counts, [len(part) for part in sent])
        return received

    def _taught(self, rank: int) -> range:
        size = self.state.config.batch.size
        each = -(-size // sum(self.group_sizes))
        return range(min(rank * each, size), min((rank + 1) * each, size))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
