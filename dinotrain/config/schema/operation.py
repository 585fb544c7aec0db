"""The settings that say how a run is computed, saved and watched. None of them alters its result."""

from dataclasses import dataclass

from dinotrain.config.fields import Flag, setting

KERNELS = ("norm", "gelu", "rope", "float8", "float8_cublas", "adamw", "templates")


@dataclass
class ComputeConfig:
    device: str = setting("auto", "`auto` takes CUDA where there is a GPU.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto",
        "`auto` is bf16 on a GPU or CPU that has instructions for it, otherwise float32. A resume keeps what it had.",
        choices=("auto", "bf16", "float32"),
    )
    float8: str = setting(
        "none",
        "Run the blocks' linear maps in float8, with a scale for each row or each tensor, where the GPU can.",
        choices=("none", "rowwise", "tensorwise"),
    )
    float8_all_gather: bool = setting(False, "With `tensorwise`, gather those weights in float8 and not in bf16.")
    attention: str = setting(
        "auto",
        "The attention back end; `math` is the reference. `auto`: what first contact chooses, `bmm` for bf16 on a "
        "CPU that has it, or else `sdpa`.",
        choices=("auto", "sdpa", "varlen", "xformers", "bmm", "math"),
    )
    kernels: list[str] | None = setting(
        None,
        "The fast paths to use unchecked, such as `[norm,adamw]` or `[]`. null: those that first contact chooses.",
        choices=KERNELS,
        is_text=True,
    )
    first_contact: bool | None = setting(
        None, "Check and time the fast paths against their references before training; null: on a GPU only."
    )
    compile: bool | None = setting(None, "Compile blocks, loss and colour work; null: on a GPU only.")
    recompute: str = setting(
        "none",
        "Activation checkpointing: of all but matrix products and attention (`selective`), or of whole blocks.",
        choices=("none", "selective", "full"),
        flags=Flag.PER_STUDENT,
    )
    sharding: str = setting(
        "hybrid",
        "Shard weights over all ranks (`full`, FSDP), within groups (`hybrid`, HSDP), or not (`replicate`, as DDP).",
        choices=("full", "hybrid", "replicate"),
        flags=Flag.PER_STUDENT,
    )
    shard_size: int | None = setting(
        None, "Ranks in a group under `hybrid`; null: those of one node.", least=1, most=10**6, flags=Flag.PER_STUDENT
    )
    loss_chunk_mib: float | None = setting(
        None,
        "Size of the float32 logits that the loss works on at once; null: 512 on a GPU, 256 on a CPU.",
        above=0,
        most=10**12,
    )
    keep_logits_mib: float = setting(
        1024.0, "Teacher logits that Sinkhorn-Knopp may keep for each head.", least=0, most=10**12
    )
    keep_weights_mib: float = setting(
        3072.0, "A backbone up to this size is gathered once a step, and not for every pass.", least=0, most=10**12
    )
    packed: bool = setting(True, "False takes the plain path: a pass for each crop size, with every token finished.")
    chunked_loss: bool = setting(True, "False takes the plain path: whole logits, differentiated by autograd.")
    deterministic: bool = setting(False, "Use only deterministic GPU kernels, so that a resume is bit-identical.")
    bind_cores: bool = setting(True, "Bind each rank and its workers to the cores near its GPU, unless SLURM has.")

    def wants_compiling(self, on_gpu: bool) -> bool:
        return on_gpu if self.compile is None else self.compile


@dataclass
class CheckpointConfig:
    every: int = setting(1000, "Steps between checkpoints. The last step is always saved.", least=1)
    keep: int | None = setting(3, "How many of the newest checkpoints stay; null keeps all.", least=1)
    keep_every: int | None = setting(None, "Checkpoints at multiples of this step are saved and stay too.", least=1)
    keep_spikes: int = setting(5, "So many checkpoints that came last before a spike stay too, the newest.", least=0)
    background: bool = setting(True, "Write while training goes on, from a copy in the host's memory.")
    snapshot_every: int | None = setting(
        None,
        "Steps between copies of the teacher's backbone that are never pruned; 0: none. null: about a tenth of the "
        "run, from 100 to 100,000.",
        least=0,
    )

    def is_due(self, step: int) -> bool:
        return any(step % every == 0 for every in (self.every, self.keep_every) if every)


@dataclass
class HealthConfig:
    max_skips: int = setting(5, "The run stops when so many updates in a row were skipped as not finite.", least=1)
    collapse_steps: int = setting(200, "Warn when a head has looked collapsed for so long after the warm-up.", least=0)
    spike_factor: float | None = setting(
        3.0, "How far beyond the last 100 steps' range a loss or gradient norm is a spike; null: never.", above=1
    )
    timeout_s: float = setting(
        900.0, "End the job when its ranks have begun no collective for so long.", above=0, most=10**9
    )


@dataclass
class WandbConfig:
    project: str | None = setting(None, "The Weights & Biases project to log to; null logs to none.")
    entity: str | None = setting(None, "The team or user; null: the account's default.")
    name: str | None = setting(None, "The run's name there; null: that of the run folder.", flags=Flag.NOT_FORKED)
    mode: str | None = setting(None, "null follows WANDB_MODE, and else is online.", choices=("online", "offline"))
    pictures: bool = setting(False, "Also send the pictures of the features, which show some of your images.")


@dataclass
class LogConfig:
    every: int = setting(10, "Steps between logged metrics.", least=1)
    profile_steps: list[int] = setting([], "Steps, counted from 1, of which rank 0 writes a profiler trace.", least=1)
    report: bool = setting(False, "Write report.html in the run folder at the end.")
    tensorboard: bool = setting(False, "Write TensorBoard's files to tensorboard/ in the run folder.")


@dataclass
class EvalConfig:
    val: str | None = setting(None, "Labelled images to score with k-NN during the run.", is_path=True, takes_url=True)
    train: str | None = setting(None, "Labelled images that vote; null: `data.path`.", is_path=True, takes_url=True)
    dense: str | None = setting(None, "A folder of images and masks, for a quick segmentation probe.", is_path=True)
    holdout: float = setting(0.0, "Without `eval.val`, score this share of the voting images.", least=0, below=1)
    overlap: str = setting(
        "refuse", "Where the voters have images or groups of `eval.val`: `drop` omits them.", choices=("refuse", "drop")
    )
    ignore: list[int] | None = setting(
        None, "Values of `eval.dense`'s masks that are no class; null: as for `dinotrain eval`."
    )
    every: int = setting(5000, "Steps between scores. The start and the last step are always scored.", least=1)
    k: int = setting(20, "Number of neighbours that vote.", least=1, most=10**6)
    max_train: int = setting(100_000, "At most this many images vote.", least=1)
    max_val: int = setting(10_000, "At most this many images are scored.", least=1)
    crop_share: float = setting(0.875, "Share of the shorter side that the test view shows.", least=0.01, most=1)
