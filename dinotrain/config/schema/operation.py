"""The settings that say how a run is computed, saved and watched. None of them alters its result."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import Flag, setting

KERNELS = ("norm", "gelu", "rope", "float8", "float8_cublas", "adamw", "templates")
CHECKPOINTING_MODES = ("none", "selective", "full")  # Each needs less memory and more time than the one before.


@dataclass
class ComputeConfig:
    device: str = setting("auto", "`auto` takes CUDA where there is a GPU.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto",
        "`auto` is bf16 on a GPU or CPU that supports it, and otherwise float32. A resume keeps the precision that "
        "the run had.",
        choices=("auto", "bf16", "float32"),
        common=True,
    )
    float8: str = setting(
        "none",
        "Run the blocks' linear layers in float8, with a scale for each row or each tensor, if the GPU supports it.",
        choices=("none", "rowwise", "tensorwise"),
    )
    float8_all_gather: bool = setting(
        False,
        "With `tensorwise`, all-gather those weights in float8 and not in bf16. With `rowwise`, the `float8` kernel "
        "always does.",
        applies_when=conditions.TENSORWISE_FLOAT8,
    )
    attention: str = setting(
        "auto",
        "The attention back end; `math` is the reference. `auto`: the one that kernel selection chooses, `bmm` for "
        "bf16 on a CPU that supports it, or else `sdpa`.",
        choices=("auto", "sdpa", "varlen", "xformers", "bmm", "math"),
    )
    kernels: list[str] | None = setting(
        None,
        "The fused kernels to use without a check, such as `[norm,adamw]` or `[]`; null: those that kernel selection "
        "chooses.",
        choices=KERNELS,
        is_text=True,
    )
    first_contact: bool | None = setting(
        None,
        "Kernel selection: check and time the fused kernels against their references before training; null: on a GPU "
        "only.",
    )
    compile: bool | None = setting(
        None,
        "Use torch.compile for the blocks, the loss and the colour augmentation; null: on a GPU only.",
        common=True,
    )
    recompute: str = setting(
        "auto",
        "Activation checkpointing: recompute all but matrix products and attention (`selective`), or whole blocks "
        "(`full`). `auto`: the least that is estimated to fit the GPU; on a CPU, `full` for a ViT-g or wider, and "
        "otherwise `none`.",
        choices=("auto", *CHECKPOINTING_MODES),
        flags=Flag.PER_STUDENT,
        common=True,
    )
    sharding: str = setting(
        "hybrid",
        "Shard weights over all ranks (`full`, FSDP), within groups (`hybrid`, HSDP), or not (`replicate`, as DDP).",
        choices=("full", "hybrid", "replicate"),
        flags=Flag.PER_STUDENT,
        common=True,
    )
    shard_size: int | None = setting(
        None,
        "Ranks in a shard group under `hybrid`; null: the ranks of one node.",
        least=1,
        most=10**6,
        flags=Flag.PER_STUDENT,
        applies_when=conditions.HYBRID_SHARDING,
    )
    loss_chunk_mib: float | None = setting(
        None,
        "Size of the float32 logits that the loss works on at once; null: 512 on a GPU, 256 on a CPU.",
        above=0,
        most=10**12,
    )
    keep_logits_mib: float = setting(
        1024.0,
        "Memory for each head's teacher logits in Sinkhorn-Knopp. Logits that do not fit are computed again.",
        least=0,
        most=10**12,
    )
    keep_weights_mib: float = setting(
        3072.0,
        "A backbone up to this size is all-gathered once a step, and not for every forward and backward pass.",
        least=0,
        most=10**12,
    )
    packed: bool = setting(
        True,
        "Pack all crops into one token buffer. False runs the reference: a pass for each crop size, in which every "
        "token is computed.",
    )
    chunked_loss: bool = setting(
        True,
        "Compute the loss a few rows at a time. False runs the reference: whole logits, differentiated by autograd.",
    )
    deterministic: bool = setting(False, "Use only deterministic GPU kernels, so that a resume is bit-identical.")
    bind_cores: bool = setting(
        True, "Bind each rank and its workers to the CPU cores near its GPU, unless SLURM has bound them."
    )

    def wants_compiling(self, on_gpu: bool) -> bool:
        return on_gpu if self.compile is None else self.compile


@dataclass
class CheckpointConfig:
    every: int = setting(1000, "Steps between checkpoints. The last step is always saved.", least=1, common=True)
    keep: int | None = setting(3, "Number of newest checkpoints to keep; null: all.", least=1, common=True)
    keep_every: int | None = setting(
        None, "Also save a checkpoint at each multiple of this step, and never delete it.", least=1
    )
    keep_spikes: int = setting(
        5,
        "Also keep the last checkpoint before each spike, up to this many of the newest.",
        least=0,
        applies_when=conditions.PRUNING,
    )
    background: bool = setting(True, "Write checkpoints while training goes on, from a copy in the host's memory.")
    snapshot_every: int | None = setting(
        None,
        "Steps between snapshots of the teacher's backbone, which are never deleted; 0: none; null: about a tenth of "
        "the run, from 100 to 100,000.",
        least=0,
    )

    def is_due(self, step: int) -> bool:
        return any(step % every == 0 for every in (self.every, self.keep_every) if every)


@dataclass
class HealthConfig:
    max_skips: int = setting(
        5, "Stop the run when this many updates in a row were skipped because they were not finite.", least=1
    )
    collapse_steps: int = setting(
        200, "Warn when a head has looked collapsed for this many steps after the warm-up.", least=0
    )
    spike_factor: float | None = setting(
        3.0,
        "How far a loss or gradient norm must lie beyond the range of the last 100 steps to count as a spike; null: "
        "no spike detection.",
        above=1,
    )
    timeout_s: float = setting(
        900.0, "End the job when its ranks have begun no collective for this many seconds.", above=0, most=10**9
    )


@dataclass
class WandbConfig:
    project: str | None = setting(None, "The Weights & Biases project to log to; null: no logging there.", common=True)
    entity: str | None = setting(None, "The team or user; null: the account's default.")
    name: str | None = setting(
        None, "The run's name in Weights & Biases; null: the name of the run folder.", flags=Flag.NOT_FORKED
    )
    mode: str | None = setting(
        None, "Whether logs are sent at once; null: as WANDB_MODE says, or else online.", choices=("online", "offline")
    )
    pictures: bool = setting(False, "Also send the pictures of the features, which show some of your images.")


@dataclass
class LogConfig:
    every: int = setting(10, "Steps between logged metrics.", least=1)
    profile_steps: list[int] = setting(
        [],
        "Steps, counted from 1, for which rank 0 writes a profiler trace.",
        least=1,
        applies_when=conditions.WITHIN_THE_RUN,
    )
    report: bool = setting(False, "Write report.html in the run folder at the end.")
    tensorboard: bool = setting(False, "Write TensorBoard's files to tensorboard/ in the run folder.", common=True)


@dataclass
class EvalConfig:
    val: str | None = setting(
        None, "Labelled images to score during the run.", is_path=True, takes_url=True, common=True
    )
    train: str | None = setting(
        None, "Labelled images that k-NN and the probes learn from; null: `data.path`.", is_path=True, takes_url=True
    )
    dense: str | None = setting(None, "A folder of images and masks, for a quick segmentation probe.", is_path=True)
    holdout: float = setting(
        0.0,
        "Without `eval.val`, hold out and score this share of the k-NN's training images.",
        least=0,
        below=1,
        applies_when=conditions.NO_EVAL_VAL,
        common=True,
    )
    overlap: str = setting(
        "refuse",
        "If the k-NN's training images share images or groups with `eval.val`: `refuse` stops, and `drop` leaves them "
        "out.",
        choices=("refuse", "drop"),
        applies_when=conditions.EVAL_VAL,
    )
    ignore: list[int] | None = setting(
        None,
        "Mask values of `eval.dense` to ignore; null: as for `dinotrain eval`.",
        applies_when=conditions.EVAL_DENSE,
    )
    mask_suffix: str | None = setting(
        None,
        "The end of the names of the masks in `eval.dense`, like .png; null: as for `dinotrain eval`.",
        applies_when=conditions.EVAL_DENSE,
    )
    every: int = setting(
        5000, "Steps between scores. The start and the last step are always scored.", least=1, common=True
    )
    k: int = setting(20, "Number of neighbours that vote in the metric `knn`.", least=1, most=10**6)
    max_train: int = setting(100_000, "The k-NN uses at most this many training images.", least=1)
    max_val: int = setting(10_000, "At most this many images are scored.", least=1)
    crop_share: float = setting(0.875, "Share of the shorter side that the centre crop shows.", least=0.01, most=1)
    keep_best: bool = setting(
        True,
        "With labels, keep the backbone that scored best in `best/`. The starting weights take part.",
        applies_when=conditions.INIT_WEIGHTS,
    )
    source_size_images: int = setting(
        200,
        "If `init.weights` have another image size, also compare the first and the last step at that size. This many "
        "images are scored, and as many are learnt from; 0: no such comparison.",
        least=0,
        most=10_000,
        applies_when=conditions.INIT_WEIGHTS,
    )
