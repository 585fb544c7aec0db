"""Every setting of a training run."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dinotrain.config.fields import MOST_BATCH, MOST_EPOCHS, MOST_SIDE, MOST_STEPS, Flag, from_dict, setting
from dinotrain.config.network import NETWORK_HELP, AdaptConfig, BackboneSpec, HeadsSpec
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.data import EXT_HELP, PLUGINS_HELP, DataConfig
from dinotrain.config.schema.operation import KERNELS as KERNELS
from dinotrain.config.schema.operation import CheckpointConfig as CheckpointConfig
from dinotrain.config.schema.operation import ComputeConfig as ComputeConfig
from dinotrain.config.schema.operation import EvalConfig as EvalConfig
from dinotrain.config.schema.operation import HealthConfig as HealthConfig
from dinotrain.config.schema.operation import LogConfig as LogConfig
from dinotrain.config.schema.operation import WandbConfig as WandbConfig
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.schedule import Duration, Schedule, ScheduleConfig
from dinotrain.config.schema.views import ColourConfig as ColourConfig
from dinotrain.config.schema.views import CropsConfig as CropsConfig
from dinotrain.config.schema.views import MasksConfig as MasksConfig


@dataclass
class RunConfig:
    dir: str | None = setting(
        None,
        "The run folder, or an s3:// or gs:// URL; `runs/<name>` if unset.",
        is_path=True,
        takes_url=True,
        shapes_result=False,
        flags=Flag.ONE_START,
    )
    steps: int | None = setting(None, "Length in steps.", least=1, most=MOST_STEPS)
    epochs: float | None = setting(None, "Length in passes over the data.", above=0, most=MOST_EPOCHS)
    stop_at: int | None = setting(
        None,
        "Save and stop after this step; the schedules do not change.",
        least=1,
        shapes_result=False,
        flags=Flag.ONE_START,
    )
    needs: list[str] = setting(
        [],
        "Settings that a new run of this recipe must be given.",
        is_text=True,
        shapes_result=False,
        flags=Flag.INTERNAL | Flag.UNRECORDED,
    )
    accept_changes: bool = setting(
        False,
        "Resume although the data or a setting that alters the result has changed.",
        shapes_result=False,
        flags=Flag.ONE_START,
    )
    recipe: str | None = setting(
        None, "The recipe that was chosen, whatever `name` is; set for it.", shapes_result=False, flags=Flag.INTERNAL
    )
    from_: str | None = setting(
        None,
        "A checkpoint to fork into `run.dir`, with its whole state and settings.",
        is_path=True,
        takes_url=True,
        shapes_result=False,
        flags=Flag.NOT_FORKED | Flag.UNRECORDED,
    )
    skip: list[int] | None = setting(
        None,
        "Leave out the batches of steps [first,last]; the images after them move up.",
        least=1,
        length=2,
        most=MOST_STEPS,
        flags=Flag.NOT_FORKED,
    )
    extend: bool = setting(
        False,
        "With a new length: stretch what is left of the schedules, so that none jumps.",
        shapes_result=False,
        flags=Flag.ONE_START,
    )


@dataclass
class BatchConfig:
    size: int = setting(256, "The global batch: images in one step, over all ranks.", least=1, most=MOST_BATCH)
    micro: int = setting(
        64,
        "Images in one forward pass, and KoLeo's pool of neighbours; gradient accumulation makes up `batch.size`.",
        least=1,
        most=MOST_BATCH,
        flags=Flag.PER_STUDENT,
    )


@dataclass
class LossConfig:
    targets: str = setting(
        "sinkhorn", "How the teacher's targets are balanced.", choices=("sinkhorn", "centering"), flags=Flag.CARRIED
    )
    sinkhorn_rounds: int = setting(3, "Rounds of Sinkhorn-Knopp.", least=1, most=1000)
    centre_momentum: float = setting(0.9, "Momentum of the centres.", least=0, most=1)
    centre_patches: str = setting("masked", "Which patches the patch centre averages.", choices=("masked", "all"))
    student_temperature: float = setting(0.1, "The student's temperature.", above=0)
    dino_weight: float = setting(1.0, "Weight of the DINO term, or of matching the CLS feature.", least=0)
    ibot_weight: float = setting(1.0, "Weight of the iBOT term, or of matching the patch features.", least=0)
    koleo_weight: float = setting(0.1, "Weight of the KoLeo term of each global view.", least=0)
    koleo_group: int | None = setting(
        None, "Images that KoLeo, KDE and SIGReg take together; null: a micro-batch.", least=2, most=MOST_BATCH
    )
    kde_weight: float = setting(0.0, "Weight of the kernel density term, usually 0.05 in place of KoLeo.", least=0)
    kde_kappa: float = setting(5.0, "Its kernel's concentration.", above=0, most=10_000)
    sigreg_weight: float = setting(
        0.0, "Weight of SIGReg on each global view, usually 0.05 in place of KoLeo.", least=0
    )

    @property
    def spreads(self) -> bool:
        return bool(self.koleo_weight or self.kde_weight or self.sigreg_weight)


@dataclass
class GramConfig:
    weights: str | None = setting(
        None,
        "The run or weights that the Gram teacher comes from; null: this run, or `init.weights`.",
        is_path=True,
        takes_url=True,
    )
    crop_size: int | None = setting(
        None, "Side of the Gram teacher's crops; null: twice the global crop.", least=1, most=MOST_SIDE
    )
    refresh_every: int = setting(10_000, "Steps between copies of the EMA into the Gram teacher.", least=1)
    first_refresh: int = setting(0, "No such copy is made before this step.", least=0)
    max_refreshes: int | None = setting(3, "Number of such copies; null: without end.", least=0)
    start_step: int = setting(0, "Steps before the Gram term begins. Until then it costs nothing.", least=0)
    anchor_step: int | None = setting(
        None,
        "The snapshot of that run that the Gram teacher starts as. null: the newest weights, or, where "
        "`init.carry=everything`, the snapshot nearest to a fifth of the earlier stage.",
        least=1,
    )
    reduction: str = setting("mean", "Over a crop's similarities; the paper has `sum`.", choices=("mean", "sum"))
    network: str = setting("teacher", NETWORK_HELP.format("gram.weights"))


@dataclass
class DistillConfig:
    teacher: str | None = setting(
        None,
        "A run, checkpoint or released model that, frozen, gives the targets.",
        is_path=True,
        takes_url=True,
        flags=Flag.FIXED,
    )
    head_training: Duration = setting(
        Duration(share=0.2, most_steps=2000), "How long a teacher without heads first learns some."
    )
    ranks: int = setting(
        1,
        "With several students: this one's share of the ranks.",
        least=1,
        shapes_result=False,
        most=10**6,
        flags=Flag.PER_STUDENT,
    )
    is_shared: bool = setting(
        False, "Marks the run of one of several `students`; it is set for them.", flags=Flag.INTERNAL
    )
    network: str = setting("teacher", NETWORK_HELP.format("distill.teacher"), flags=Flag.FIXED)
    loss: str = setting(
        "prototypes",
        "The student predicts the teacher's `prototypes`, as in the papers, or its `features` through linear maps.",
        choices=("prototypes", "features"),
        flags=Flag.FIXED,
    )


@dataclass
class InitConfig:
    weights: str | None = setting(
        None,
        "The run, checkpoint, folder, file or Hugging Face id that a new run starts from.",
        is_path=True,
        takes_url=True,
        flags=Flag.PER_STUDENT,
    )
    carry: str = setting(
        "backbone",
        "What is taken from it: its teacher's `backbone`; its `teacher` with any heads, as is usual for an "
        "official file; or `everything`, which adds student, optimizer and data position.",
        choices=("backbone", "teacher", "everything"),
    )
    resize_table: bool = setting(False, "Resize its position table to this run's global crops.")
    first_step: int = setting(
        0,
        "Steps of earlier stages, whose random draws this run carries on; set for it.",
        least=0,
        most=MOST_STEPS,
        flags=Flag.INTERNAL,
    )
    network: str = setting("teacher", NETWORK_HELP.format("init.weights"), flags=Flag.PER_STUDENT)


@dataclass
class OptimConfig:
    betas: list[float] = setting([0.9, 0.999], "AdamW's betas.", least=0, below=1, length=2)
    eps: float = setting(1e-8, "AdamW's epsilon.", above=0)
    clip: float | None = setting(3.0, "Largest gradient norm; null does not clip.", above=0)
    clip_scope: str = setting(
        "module", "Clip each tensor alone, or the backbone and each head.", choices=("tensor", "module")
    )
    layer_decay: float = setting(1.0, "Each block's learning rate over that of the block above.", above=0, most=1)
    patch_embed_lr: float = setting(0.2, "Further factor on the patch embedding's learning rate.", least=0)
    freeze_mode: str = setting(
        "zero_lr",
        "Frozen prototypes keep feeding Adam and the clipping norm (`zero_lr`), or their gradient is dropped.",
        choices=("zero_lr", "drop_grad"),
    )
    name: str = setting(
        "adamw",
        "`adamw`, `sgd` or a plug-in. SGD takes the first beta as its momentum, and adds decay to the gradient.",
        flags=Flag.FIXED | Flag.CARRIED,
    )


@dataclass
class Config:
    name: str = setting("custom", "The run's name; that of the recipe if unset.", shapes_result=False)
    seed: int = setting(
        0, "Seed of the initial weights, the order and every augmentation.", least=0, below=2**63, flags=Flag.CARRIED
    )
    run: RunConfig = setting(RunConfig(), "Where and how long.")
    batch: BatchConfig = setting(BatchConfig(), "The batch.", flags=Flag.CARRIED)
    data: DataConfig = setting(DataConfig(), "The images.")
    model: BackboneSpec = setting(BackboneSpec(), "The backbone.", flags=Flag.FIXED | Flag.PER_STUDENT)
    heads: HeadsSpec = setting(HeadsSpec(), "The heads.", flags=Flag.FIXED | Flag.PER_STUDENT)
    init: InitConfig = setting(InitConfig(), "Starting weights.")
    crops: CropsConfig = setting(CropsConfig(), "The views' geometry.", flags=Flag.CARRIED)
    colour: ColourConfig = setting(ColourConfig(), "The views' colours.", flags=Flag.CARRIED)
    masks: MasksConfig = setting(MasksConfig(), "Block masks.", flags=Flag.CARRIED | Flag.PER_STUDENT)
    loss: LossConfig = setting(LossConfig(), "Targets and terms.", flags=Flag.PER_STUDENT)
    gram: GramConfig = setting(GramConfig(), "The Gram teacher; `schedule.gram_weight` turns it on.")
    distill: DistillConfig = setting(DistillConfig(), "Distillation.")
    optim: OptimConfig = setting(OptimConfig(), "The optimizer.", flags=Flag.PER_STUDENT)
    schedule: ScheduleConfig = setting(ScheduleConfig(), "Values that move over the run.", flags=Flag.PER_STUDENT)
    compute: ComputeConfig = setting(ComputeConfig(), "How the step is computed.", shapes_result=False)
    checkpoint: CheckpointConfig = setting(CheckpointConfig(), "Saving.", shapes_result=False)
    log: LogConfig = setting(LogConfig(), "Logging.", shapes_result=False)
    eval: EvalConfig = setting(EvalConfig(), "Scores and pictures during the run.", shapes_result=False)
    health: HealthConfig = setting(HealthConfig(), "When to warn and when to give up.", shapes_result=False)
    wandb: WandbConfig = setting(WandbConfig(), "Weights & Biases.", shapes_result=False)
    cluster: ClusterConfig = setting(
        ClusterConfig(),
        "The site, for `launch` and `plan`.",
        shapes_result=False,
        flags=Flag.NOT_FORKED | Flag.UNRECORDED | Flag.JOB_WIDE,
    )
    students: dict[str, list[str] | None] = setting(
        {}, "Several students of `distill.teacher`, each with overrides: students.NAME.KEY=VALUE, students.NAME=null."
    )
    record: Record = setting(
        Record(),
        "What dinotrain notes for a resume; it cannot be set.",
        shapes_result=False,
        flags=Flag.INTERNAL | Flag.UNRECORDED | Flag.JOB_WIDE,
    )
    plugins: list[str] = setting([], PLUGINS_HELP, is_text=True, shapes_result=False, flags=Flag.ONE_START)
    ext: dict[str, Any] = setting({}, EXT_HELP)
    adapt: AdaptConfig = setting(
        AdaptConfig(), "Training less of the backbone.", flags=Flag.FIXED | Flag.CARRIED | Flag.PER_STUDENT
    )

    @property
    def pixels_per_image(self) -> int:
        """In all its crops, for each channel."""
        crops = self.crops
        return 2 * crops.global_size**2 + crops.local_count * crops.local_size**2 + 2 * (self.gram_size or 0) ** 2

    def by_size(self) -> list[tuple["Config", float]]:
        """A config with fixed sizes for each row of `crops.sizes`, and its probability."""
        total, variants = sum(row[3] for row in self.crops.sizes), []
        for global_size, local_size, gram_size, share in self.crops.sizes:
            crops = replace(self.crops, global_size=global_size, local_size=local_size, sizes=[])
            gram = replace(self.gram, crop_size=gram_size) if self.gram_size else self.gram
            variants.append((replace(self, crops=crops, gram=gram), share / total))
        return variants or [(self, 1.0)]

    def has_gram_teacher(self, steps_done: int) -> bool:
        return self.gram_size is not None and (steps_done > self.gram.start_step or not self.gram.start_step)

    def takes_snapshot(self, step: int) -> bool:
        every = self.checkpoint.snapshot_every
        if every is None:  # round, so that 100,000 and 200,000 are among them
            choices = (100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
            every = max(choice for choice in choices if choice <= max((self.run.steps or 0) // 10, choices[0]))
        return (every > 0 and step % every == 0) or (step == self.gram.anchor_step and self.gram.start_step > 0)

    @property
    def loss_weights(self) -> dict[str, Schedule]:
        """Of the plug-in losses, by name."""
        weights = {name: entry["weight"] for name, entry in self.ext.items() if {"weight", "group_size"} <= set(entry)}
        return {
            name: from_dict(Schedule, weight) if isinstance(weight, dict) else Schedule(peak=weight)
            for name, weight in weights.items()
        }

    @property
    def loss_group_sizes(self) -> dict[str, int | None]:
        """The images that KoLeo and each plug-in loss take together, by the setting that says so."""
        sizes = {f"ext.{name}.group_size": self.ext[name]["group_size"] for name in self.loss_weights}
        return ({"loss.koleo_group": self.loss.koleo_group} if self.loss.spreads else {}) | sizes

    @property
    def loss_groups(self) -> dict[str, int]:
        """The same in micro-batches."""
        return {key: (size or self.batch.micro) // self.batch.micro for key, size in self.loss_group_sizes.items()}

    def passes_together(self, on_rank: int) -> int:
        """Of a rank's micro-batches, so many make their forward passes before one backward pass."""
        return math.lcm(*(min(group, on_rank) for group in self.loss_groups.values()))

    @property
    def micro_batches(self) -> int:
        return self.batch.size // self.batch.micro

    @property
    def unit_range(self) -> bool:
        return self.model.channels in (1, 3) if self.data.unit_range is None else self.data.unit_range

    @property
    def gram_size(self) -> int | None:
        """Side of the Gram teacher's crops, or None where the run has no Gram term."""
        weight = self.schedule.gram_weight
        if not (weight.start or weight.peak or weight.end):
            return None
        return self.gram.crop_size or 2 * self.crops.global_size
