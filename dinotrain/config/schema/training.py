"""`Config`, which holds every setting of a training run, and the values that follow from several of them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dinotrain.config import conditions
from dinotrain.config.fields import Flag, from_dict, setting
from dinotrain.config.network import AdaptConfig, BackboneSpec, HeadsSpec
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.data import EXT_HELP, PLUGINS_HELP, DataConfig
from dinotrain.config.schema.objective import DistillConfig, GramConfig, LossConfig, NeighboursConfig
from dinotrain.config.schema.operation import (
    CheckpointConfig,
    ComputeConfig,
    EvalConfig,
    HealthConfig,
    LogConfig,
    WandbConfig,
)
from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.run import BatchConfig, InitConfig, RunConfig
from dinotrain.config.schema.schedule import Schedule, ScheduleConfig
from dinotrain.config.schema.views import ColourConfig, CropsConfig, MasksConfig

# Round numbers, so that the steps 100,000 and 200,000 always get a snapshot.
_SNAPSHOT_INTERVALS = (100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)


@dataclass
class Config:
    name: str = setting("custom", "The run's name. By default it is the recipe's name.", shapes_result=False)
    seed: int = setting(
        0,
        "Seed of the initial weights, the order of the images and every augmentation.",
        least=0,
        below=2**63,
        flags=Flag.CARRIED,
        common=True,
    )
    run: RunConfig = setting(RunConfig(), "The run's folder and length.")
    batch: BatchConfig = setting(BatchConfig(), "The batch.", flags=Flag.CARRIED)
    data: DataConfig = setting(DataConfig(), "The images.")
    model: BackboneSpec = setting(
        BackboneSpec(),
        "The backbone.",
        flags=Flag.FIXED | Flag.PER_STUDENT,
        applies_when=conditions.ARCHITECTURE_USES_IT,
    )
    heads: HeadsSpec = setting(HeadsSpec(), "The projection heads.", flags=Flag.FIXED | Flag.PER_STUDENT)
    init: InitConfig = setting(InitConfig(), "Starting weights.")
    crops: CropsConfig = setting(
        CropsConfig(), "The sizes and geometric augmentation of the crops.", flags=Flag.CARRIED
    )
    colour: ColourConfig = setting(ColourConfig(), "Colour augmentation.", flags=Flag.CARRIED)
    masks: MasksConfig = setting(
        MasksConfig(),
        "The block masks of the iBOT loss.",
        flags=Flag.CARRIED | Flag.PER_STUDENT,
        applies_when=conditions.PATCH_LOSS,
    )
    loss: LossConfig = setting(
        LossConfig(), "The teacher's targets, and the terms of the loss.", flags=Flag.PER_STUDENT
    )
    neighbours: NeighboursConfig = setting(
        NeighboursConfig(), "The neighbour loss, for pretrained weights.", applies_when=conditions.NEIGHBOUR_LOSS
    )
    gram: GramConfig = setting(
        GramConfig(), "Gram anchoring. `schedule.gram_weight` turns it on.", applies_when=conditions.GRAM_LOSS
    )
    distill: DistillConfig = setting(DistillConfig(), "Distillation.")
    optim: OptimConfig = setting(OptimConfig(), "The optimizer.", flags=Flag.PER_STUDENT)
    schedule: ScheduleConfig = setting(ScheduleConfig(), "The values that change over the run.", flags=Flag.PER_STUDENT)
    compute: ComputeConfig = setting(ComputeConfig(), "How the step is computed.", shapes_result=False)
    checkpoint: CheckpointConfig = setting(CheckpointConfig(), "Checkpoints and snapshots.", shapes_result=False)
    log: LogConfig = setting(LogConfig(), "Logging.", shapes_result=False)
    eval: EvalConfig = setting(EvalConfig(), "Scores and pictures during the run.", shapes_result=False)
    health: HealthConfig = setting(HealthConfig(), "When to warn and when to give up.", shapes_result=False)
    wandb: WandbConfig = setting(
        WandbConfig(), "Weights & Biases.", shapes_result=False, applies_when=conditions.WANDB_PROJECT
    )
    cluster: ClusterConfig = setting(
        ClusterConfig(),
        "The site, for `launch` and `plan`.",
        shapes_result=False,
        flags=Flag.NOT_FORKED | Flag.UNRECORDED | Flag.JOB_WIDE,
    )
    students: dict[str, list[str] | None] = setting(
        {},
        "Several students of `distill.teacher`. students.NAME.KEY=VALUE overrides a setting of one student, and "
        "students.NAME=null removes it.",
    )
    record: Record = setting(
        Record(),
        "What dinotrain records for a resume. It cannot be set.",
        shapes_result=False,
        flags=Flag.INTERNAL | Flag.UNRECORDED | Flag.JOB_WIDE,
    )
    plugins: list[str] = setting([], PLUGINS_HELP, is_text=True, shapes_result=False, flags=Flag.ONE_START, common=True)
    ext: dict[str, Any] = setting({}, EXT_HELP)
    adapt: AdaptConfig = setting(
        AdaptConfig(), "Training only a part of the backbone.", flags=Flag.FIXED | Flag.CARRIED | Flag.PER_STUDENT
    )

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in one step, over all ranks."""
        return self.batch.size // self.batch.micro

    @property
    def least_micro(self) -> int:
        """The smallest `batch.micro` to advise. KoLeo and the neighbour loss compare a micro-batch's images."""
        return 2 if self.loss.koleo_weight or self.neighbours.weight else 1

    @property
    def unit_range(self) -> bool:
        """Whether pixel values lie from 0 to 1."""
        if self.data.unit_range is None:
            return self.model.channels in (1, 3)
        return self.data.unit_range

    @property
    def other_source_size(self) -> int | None:
        """The usual image size of the starting weights, if the run trains at another."""
        size = self.record.source_size
        return None if size == self.crops.global_size else size

    @property
    def gram_size(self) -> int | None:
        """The side of the Gram teacher's crops, or None if the run has no Gram loss."""
        weight = self.schedule.gram_weight
        if not (weight.start or weight.peak or weight.end):
            return None
        return self.gram.crop_size or 2 * self.crops.global_size

    @property
    def pixels_per_image(self) -> int:
        """The pixels in all crops of one image, for each channel."""
        global_pixels = 2 * self.crops.global_size**2
        local_pixels = self.crops.local_count * self.crops.local_size**2
        gram_pixels = 2 * (self.gram_size or 0) ** 2
        return global_pixels + local_pixels + gram_pixels

    def by_size(self) -> list[tuple["Config", float]]:
        """For each row of `crops.sizes`: a config with those fixed sizes, and the probability that a step draws it."""
        if not self.crops.sizes:
            return [(self, 1.0)]
        total = sum(row[3] for row in self.crops.sizes)
        variants = []
        for global_size, local_size, gram_size, share in self.crops.sizes:
            crops = replace(self.crops, global_size=global_size, local_size=local_size, sizes=[])
            gram = replace(self.gram, crop_size=gram_size) if self.gram_size else self.gram
            variants.append((replace(self, crops=crops, gram=gram), share / total))
        return variants

    def has_gram_teacher(self, steps_done: int) -> bool:
        """Whether the training state holds a Gram teacher after this many steps."""
        if self.gram_size is None:
            return False
        return self.gram.start_step == 0 or steps_done > self.gram.start_step

    def takes_snapshot(self, step: int) -> bool:
        if step == self.gram.anchor_step and self.gram.start_step > 0:  # the Gram teacher will start from it
            return True
        every = self.checkpoint.snapshot_every
        if every is None:
            tenth = (self.run.steps or 0) // 10
            fitting = [interval for interval in _SNAPSHOT_INTERVALS if interval <= tenth]
            every = max(fitting, default=_SNAPSHOT_INTERVALS[0])
        return every > 0 and step % every == 0

    @property
    def loss_weights(self) -> dict[str, Schedule]:
        """The weight of each plug-in loss, by the plug-in's name."""
        weights = {}
        for name, entry in self.ext.items():
            if "weight" in entry and "group_size" in entry:  # only a loss has both
                weight = entry["weight"]
                weights[name] = from_dict(Schedule, weight) if isinstance(weight, dict) else Schedule(peak=weight)
        return weights

    @property
    def loss_group_sizes(self) -> dict[str, int | None]:
        """The number of images that KoLeo and each plug-in loss compare with each other, by the key that sets it."""
        sizes = {}
        if self.loss.has_regulariser:
            sizes["loss.koleo_group"] = self.loss.koleo_group
        for name in self.loss_weights:
            sizes[f"ext.{name}.group_size"] = self.ext[name]["group_size"]
        return sizes

    @property
    def loss_groups(self) -> dict[str, int]:
        """The same sizes, counted in micro-batches."""
        micro = self.batch.micro
        return {key: (size or micro) // micro for key, size in self.loss_group_sizes.items()}

    def micro_batches_per_backward(self, on_rank: int) -> int:
        """How many of a rank's `on_rank` micro-batches share one backward pass, because a loss compares them."""
        return math.lcm(*(min(group, on_rank) for group in self.loss_groups.values()))
