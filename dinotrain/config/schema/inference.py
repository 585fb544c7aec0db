"""The settings of the commands that run a trained backbone."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass

from dinotrain.config.fields import MOST_BATCH, MOST_WORKERS, Flag, differing, setting
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.tools import ModelSettings, PluginSettings
from dinotrain.errors import UserError

FROZEN_TASKS = ("logistic", "fewshot", "multilabel", "regression")


@dataclass
class InferenceSettings(PluginSettings, ModelSettings):
    data: SourceConfig = setting(SourceConfig(), "The images.")
    image_size: int | None = setting(None, "Side of the view; null: the model's usual one.", least=1, most=8192)
    crop_share: float = setting(0.875, "Share of the shorter side that the test view shows.", least=0.01, most=1)
    batch: int = setting(64, "The most images in one forward pass.", least=1, most=MOST_BATCH)
    device: str = setting("auto", "`auto` takes CUDA where there is a GPU.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto", "`auto` is bf16 on a GPU that has it, and float32 on a CPU.", choices=("auto", "bf16", "float32")
    )
    compile: bool | None = setting(
        None, "Compile the blocks; null: on a GPU, if there are enough images for it to pay.", in_repr=False
    )
    workers: int | None = setting(
        None, "Loader processes per rank; null: up to 10 beside a GPU, none on a CPU.", least=0, most=MOST_WORKERS
    )
    _: KW_ONLY  # so that the settings of subclasses keep their places
    as_trained: bool = setting(
        True,
        "Keep to the window, scale and value range of the model's training; false: only `data.*` counts.",
        in_repr=False,
    )
    typed_null: list[str] = setting(
        [], "The reading settings that were given as null.", in_repr=False, is_text=True, flags=Flag.INTERNAL
    )


@dataclass
class EmbedSettings(InferenceSettings):
    out: str = setting("", "The folder for the features.", is_path=True, required=True)
    patches: bool = setting(False, "Write the patch features too.")
    dtype: str = setting("float32", "The type that is stored.", choices=("float32", "float16"))
    images_per_shard: int | None = setting(None, "null: 8,192, or as many as fit 256 MiB.", least=1, most=10**9)
    layers: list[int] = setting([], "Also write the features after these blocks, from 0; -1 is the last.")
    maps: bool = setting(False, "Write patch features as [D, rows, columns], and not as tokens.")
    pool: str | None = setting(None, "A column, such as `file`: also write the mean feature of each of its values.")


@dataclass
class EvalSettings(InferenceSettings):
    task: str = setting(
        "knn",
        "The protocol.",
        choices=("knn", "linear", "finetune", "segmentation", "depth", "retrieval", *FROZEN_TASKS),
    )
    train: str | None = setting(
        None, "The images to learn from, or to search in; null: `data.path`.", is_path=True, takes_url=True
    )
    val: str | None = setting(None, "The images to score.", is_path=True, takes_url=True)
    holdout: float = setting(
        0.0, "Without `val`, score this share of `train`, and learn from the rest.", least=0, below=1
    )
    out: str = setting("", "The folder for results.json.", is_path=True, required=True)
    max_train: int | None = setting(None, "Use at most so many images of `train`.", least=1)
    max_val: int | None = setting(None, "Use at most so many images of `val`.", least=1)
    k: list[int] | None = setting(
        None, "Neighbours; null: 10, 20, 100, 200, or for retrieval 1, 5, 10.", least=1, most=10**6
    )
    steps: int | None = setting(
        None, "Length of the training; null: the protocol's number of passes.", least=1, most=10**8
    )
    step_batch: int | None = setting(
        None, "Images in one step, over all ranks; null: the protocol's.", least=1, most=MOST_BATCH
    )
    lr: float | None = setting(
        None, "Peak learning rate of finetune, segmentation and depth; null: the protocol's.", above=0
    )
    augment: bool = setting(True, "False trains on test views; `linear` then runs the backbone only once.")
    layer_decay: float = setting(
        0.75, "finetune: each block's learning rate over that of the block above.", above=0, most=1
    )
    ignore: list[int] | None = setting(
        None, "segmentation: values that are no class; null: 255 beside class numbers, and 0 in ADE20k."
    )
    depth_unit: float = setting(0.001, "depth: metres per step of a 16-bit map; 8 bits span `max_depth`.", above=0)
    max_depth: float = setting(10.0, "depth: the greatest depth that counts, in metres.", above=0.001)
    seed: int = setting(0, "Seed of the probe's weights, order and views.", least=0, below=2**63)
    targets: list[str] = setting(
        [], "regression: columns of numbers. multilabel: columns of 0 and 1, or one with names like a|b.", is_text=True
    )
    l2: float = setting(
        1.0, "The penalty of logistic, multilabel and regression; scikit-learn's 1/C, or alpha.", above=0
    )
    shots: list[int] = setting([1, 5, 10], "fewshot: cases of each class to learn from.", least=1, most=10**6)
    pool: str | None = setting(None, "A column, such as `file`: score the mean feature of each of its values.")
    bootstrap: int = setting(1000, "Resamples of the groups, for 95% intervals.", least=0, most=10**5)
    compare: list[str] = setting(
        [], "Another model for the same table; may be repeated.", is_path=True, is_text=True, takes_url=True
    )
    history: bool = setting(False, "Score the run's starting weights, and each of its snapshots and checkpoints.")
    own_sizes: bool = setting(
        False, "With `compare` or `history`: score each model at its usual size, and not all at one.", in_repr=False
    )
    overlap: str = setting(
        "refuse",
        "Where `train` has images or groups of `val`: `drop` learns without them.",
        choices=("refuse", "drop"),
        in_repr=False,
    )


@dataclass
class PictureSettings(InferenceSettings):
    task: str = setting("attention", "What to draw.", choices=("attention", "pca", "similarity", "neighbours"))
    out: str | None = setting(None, "The picture to write; null: <task>.png.", is_path=True)
    images: int = setting(
        4, "So many of `data.path` are shown; with `neighbours`, they are the queries.", least=1, most=64
    )
    mass: float = setting(0.6, "attention: the share of a head's attention that its mask keeps.", above=0, below=1)
    foreground: bool = setting(True, "pca: colour only what the first component marks as foreground.")
    point: list[float] = setting(
        [0.5, 0.5], "similarity: the chosen patch, as shares across and down.", least=0, most=1, length=2
    )
    history: bool = setting(
        False, "pca, similarity: a column for each of up to 8 snapshots and checkpoints of the run."
    )
    compare: str | None = setting(
        None, "pca, similarity: another model to show beside it.", is_path=True, takes_url=True
    )
    pool: str | None = setting(
        None, "neighbours: the images to search; null: `data.path`.", is_path=True, takes_url=True
    )
    neighbours: int = setting(8, "neighbours: how many are shown.", least=1, most=64)
    compare_network: str | None = setting(None, "Which network of `compare`; null: as `network`.")


def refuse_unused(settings: EvalSettings | PictureSettings, only_for: Mapping[str, Collection[str]]) -> None:
    """`only_for` gives the tasks that read a setting."""
    for key in differing(settings, type(settings)()):
        if settings.task not in (tasks := only_for.get(key, [settings.task])):
            raise UserError(f"{key} has no effect on task={settings.task}, only on {', '.join(tasks)}; leave it out")


@dataclass
class ReportSettings:
    out: str | None = setting(None, "The page to write; null: report.html in the first run.", is_path=True)
