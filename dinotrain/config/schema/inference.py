"""The settings of the commands that run a trained backbone."""

from dataclasses import KW_ONLY, dataclass

from dinotrain.config import conditions
from dinotrain.config.conditions import for_tasks
from dinotrain.config.fields import MAX_BATCH, MAX_WORKERS, Condition, Flag, setting
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.tools import BACKBONE_HELP, ModelSettings, PluginSettings

FROZEN_TASKS = ("logistic", "fewshot", "multilabel", "regression")  # fitted on features that are computed once
VERDICT_TASKS = ("knn", "linear", "logistic", "fewshot")  # they classify frozen features
_DENSE_TASKS = ("segmentation", "depth")
_GRADIENT_TASKS = ("linear", "finetune", *_DENSE_TASKS)  # trained in steps
_IMAGE_LEVEL_TASKS = ("knn", "linear", "finetune", "retrieval", *FROZEN_TASKS)
_DATA_KEYS_OF_DENSE_TASKS = ("data.path", "data.max_pixels", "data.table", "data.table_key", "data.group")


def _crop_share_setting(applies_when: Condition | tuple[()] = ()) -> float:
    text = "Share of the shorter side that the centre crop shows."
    return setting(0.875, text, least=0.01, most=1, applies_when=applies_when)


def _compile_setting(applies_when: Condition | tuple[()] = ()) -> bool | None:
    text = "Compile the blocks; null: on a GPU, if there are enough images to repay the time."
    return setting(None, text, in_repr=False, applies_when=applies_when)


@dataclass
class InferenceSettings(PluginSettings, ModelSettings):
    data: SourceConfig = setting(SourceConfig(), "The images.")
    image_size: int | None = setting(
        None, "Side of the model's input in pixels; null: the model's usual size.", least=1, most=8192
    )
    crop_share: float = _crop_share_setting()
    batch: int = setting(64, "The most images in one forward pass.", least=1, most=MAX_BATCH)
    device: str = setting("auto", "`auto` takes CUDA where there is a GPU.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto", "`auto` is bf16 on a GPU that has it, and float32 on a CPU.", choices=("auto", "bf16", "float32")
    )
    compile: bool | None = _compile_setting()
    workers: int | None = setting(
        None, "Loader processes per rank; null: up to 10 with a GPU, and none on a CPU.", least=0, most=MAX_WORKERS
    )
    _: KW_ONLY  # the fields below then come after the positional fields of subclasses
    as_trained: bool = setting(
        True,
        "Read images with the window, scale and value range of the model's training. False uses only `data.*`.",
        in_repr=False,
    )
    given_as_null: list[str] = setting(
        [], "The reading settings that were given as null.", in_repr=False, is_text=True, flags=Flag.INTERNAL
    )


@dataclass
class EmbedSettings(InferenceSettings):
    out: str = setting("", "The folder for the features.", is_path=True, required=True)
    patches: bool = setting(False, "Write the patch features too.")
    dtype: str = setting("float32", "The data type of the stored features.", choices=("float32", "float16"))
    images_per_shard: int | None = setting(
        None, "Images in each file of features; null: 8,192, or as many as fit in 256 MiB.", least=1, most=10**9
    )
    layers: list[int] = setting(
        [], "Also write the features after these blocks. They count from 0, and -1 is the last."
    )
    maps: bool = setting(
        False, "Write patch features as [D, rows, columns], and not as tokens.", applies_when=conditions.PATCH_FEATURES
    )
    pool: str | None = setting(None, "A column, such as `file`: also write the mean feature of each of its values.")


@dataclass
class EvalSettings(InferenceSettings):
    task: str = setting(
        "knn",
        "The evaluation protocol.",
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
    max_train: int | None = setting(None, "Use at most this many images of `train`.", least=1)
    max_val: int | None = setting(None, "Use at most this many images of `val`.", least=1)
    k: list[int] | None = setting(
        None,
        "Numbers of neighbours; null: 10, 20, 100, 200, or for retrieval 1, 5, 10.",
        least=1,
        most=10**6,
        applies_when=for_tasks("knn", "retrieval"),
    )
    steps: int | None = setting(
        None,
        "Training steps of the probe; null: the protocol's number of epochs.",
        least=1,
        most=10**8,
        applies_when=for_tasks(*_GRADIENT_TASKS),
    )
    step_batch: int | None = setting(
        None,
        "Global batch size of the probe's training; null: the protocol's.",
        least=1,
        most=MAX_BATCH,
        applies_when=for_tasks(*_GRADIENT_TASKS),
    )
    lr: float | None = setting(
        None,
        "Peak learning rate of finetune, segmentation and depth; null: the protocol's.",
        above=0,
        applies_when=for_tasks("finetune", *_DENSE_TASKS),
    )
    augment: bool = setting(
        True,
        "Augment the training images. With false, `linear` runs the backbone only once.",
        applies_when=for_tasks(*_GRADIENT_TASKS),
    )
    layer_decay: float = setting(
        0.75,
        "finetune: layer-wise learning rate decay, as each block's rate divided by that of the next block.",
        above=0,
        most=1,
        applies_when=for_tasks("finetune"),
    )
    ignore: list[int] | None = setting(
        None,
        "segmentation: mask values to ignore; null: 255 in masks of class numbers, and 0 in ADE20k.",
        applies_when=for_tasks("segmentation"),
    )
    depth_unit: float = setting(
        0.001,
        "depth: metres per unit of a 16-bit depth map. An 8-bit map spans `max_depth`.",
        above=0,
        applies_when=for_tasks("depth"),
    )
    max_depth: float = setting(
        10.0, "depth: the greatest depth that counts, in metres.", above=0.001, applies_when=for_tasks("depth")
    )
    seed: int = setting(
        0,
        "Seed of the probe's weights, order and views.",
        least=0,
        below=2**63,
        applies_when=for_tasks(*_GRADIENT_TASKS, *FROZEN_TASKS),
    )
    targets: list[str] = setting(
        [],
        "The columns to predict. regression: columns of numbers. multilabel: columns of 0 and 1, or one column with "
        "names like a|b.",
        is_text=True,
        applies_when=for_tasks("multilabel", "regression"),
    )
    l2: float = setting(
        1.0,
        "The L2 penalty of logistic, multilabel and regression. In scikit-learn it is 1/C, or alpha.",
        above=0,
        applies_when=for_tasks("logistic", "multilabel", "regression"),
    )
    shots: list[int] = setting(
        [1, 5, 10],
        "fewshot: numbers of examples of each class to learn from.",
        least=1,
        most=10**6,
        applies_when=for_tasks("fewshot"),
    )
    pool: str | None = setting(
        None,
        "A column, such as `file`: score the mean feature of each of its values.",
        applies_when=for_tasks(*FROZEN_TASKS),
    )
    bootstrap: int = setting(
        1000,
        "Bootstrap resamples of the groups, for 95% confidence intervals.",
        least=0,
        most=10**5,
        applies_when=for_tasks("knn", "logistic", "multilabel", "regression"),
    )
    compare: list[str] = setting(
        [], "Another model to score in the same table; may be repeated.", is_path=True, is_text=True, takes_url=True
    )
    history: bool = setting(False, "Score the run's starting weights, and each of its snapshots and checkpoints.")
    own_sizes: bool = setting(
        False,
        "With `compare` or `history`: score each model at its usual image size, and not all at the same size.",
        in_repr=False,
        applies_when=conditions.SEVERAL_MODELS,
    )
    overlap: str = setting(
        "refuse",
        "If `train` shares images or groups with `val`: `refuse` stops, and `drop` leaves them out of `train`.",
        choices=("refuse", "drop"),
        in_repr=False,
        applies_when=conditions.TRAIN_AND_VAL,
    )
    verdict: bool = setting(
        True,
        "Say whether the model is better than its starting weights, or each compared model better than the first.",
        in_repr=False,
        applies_when=for_tasks(*VERDICT_TASKS),
    )

    keep_head: bool = setting(
        True,
        "Keep the head for `predict` and `export`, with its predictions for the scored images.",
        in_repr=False,
        applies_when=for_tasks("knn", *_GRADIENT_TASKS, *FROZEN_TASKS),
    )
    mask_suffix: str | None = setting(
        None,
        "segmentation, depth: the end of the names of the masks or depth maps that lie beside their images, like .png.",
        is_text=True,
        in_repr=False,
        applies_when=for_tasks(*_DENSE_TASKS),
    )

    # These are inherited, and declared again because only some tasks read them. They keep their places in the order.
    data: SourceConfig = setting(
        SourceConfig(), "The images.", applies_when=for_tasks(*_IMAGE_LEVEL_TASKS, exempt=_DATA_KEYS_OF_DENSE_TASKS)
    )
    crop_share: float = _crop_share_setting(for_tasks(*_IMAGE_LEVEL_TASKS))
    compile: bool | None = _compile_setting(for_tasks("knn", "linear", "retrieval", *FROZEN_TASKS))


@dataclass
class PredictSettings(InferenceSettings):
    out: str = setting("", "The folder for the predictions.", is_path=True, required=True)
    backbone: str | None = setting(None, BACKBONE_HELP, is_path=True, takes_url=True)
    pool: str | None = setting(
        None,
        "A column, such as `file`: predict once for each of its values, from the mean feature; null: as in `eval`. "
        "With `image`, each image is predicted.",
    )
    images_per_shard: int | None = setting(
        None,
        "Images whose predictions are saved together, by one rank; null: 1,024, or 64 for masks and depths.",
        least=1,
        most=10**9,
    )

    # These are inherited, and declared again because the head decides them.
    model: str = setting("", "The `out` folder of an evaluation, which holds a head.", is_path=True, required=True)
    network: str = setting("teacher", "As in `eval`.", flags=Flag.INTERNAL)
    heads: int | None = setting(None, "As in `eval`.", flags=Flag.INTERNAL)
    image_size: int | None = setting(None, "As in `eval`.", flags=Flag.INTERNAL)
    crop_share: float = setting(0.875, "As in `eval`.", flags=Flag.INTERNAL)


@dataclass
class PictureSettings(InferenceSettings):
    task: str = setting("attention", "What to draw.", choices=("attention", "pca", "similarity", "neighbours"))
    out: str | None = setting(None, "The picture to write; null: <task>.png.", is_path=True)
    images: int = setting(
        4, "Number of images of `data.path` to show. With `neighbours`, they are the queries.", least=1, most=64
    )
    mass: float = setting(
        0.6,
        "attention: the share of a head's attention that its mask keeps.",
        above=0,
        below=1,
        applies_when=for_tasks("attention"),
    )
    foreground: bool = setting(
        True, "pca: colour only what the first component marks as foreground.", applies_when=for_tasks("pca")
    )
    point: list[float] = setting(
        [0.5, 0.5],
        "similarity: the query patch, as shares of the width and of the height.",
        least=0,
        most=1,
        length=2,
        applies_when=for_tasks("similarity"),
    )
    history: bool = setting(
        False,
        "pca, similarity: a column for each of up to 8 snapshots and checkpoints of the run.",
        applies_when=for_tasks("pca", "similarity"),
    )
    compare: str | None = setting(
        None,
        "pca, similarity: another model to show beside the first.",
        is_path=True,
        takes_url=True,
        applies_when=for_tasks("pca", "similarity"),
    )
    pool: str | None = setting(
        None,
        "neighbours: the images to search, or their features from `embed`; null: `data.path`.",
        is_path=True,
        takes_url=True,
        applies_when=for_tasks("neighbours"),
    )
    neighbours: int = setting(
        8, "neighbours: how many are shown.", least=1, most=64, applies_when=for_tasks("neighbours")
    )
    compare_network: str | None = setting(
        None,
        "Which network of `compare` to use; null: the same as `network`.",
        applies_when=(for_tasks("pca", "similarity"), conditions.COMPARE),
    )

    # These are inherited, and declared again because the other tasks show a few whole images.
    crop_share: float = _crop_share_setting(for_tasks("neighbours"))
    compile: bool | None = _compile_setting(for_tasks("neighbours"))


@dataclass
class ReportSettings:
    out: str | None = setting(None, "The page to write; null: report.html in the first run.", is_path=True)
