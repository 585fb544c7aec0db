"""The settings that say where images are and how they are read."""

from dataclasses import dataclass

from dinotrain.config.fields import MOST_WORKERS, Flag, setting

MAX_PIXELS = 200_000_000
DATASET_PREFIX = "ext:"
NAMED_SOURCES = ("sample:", DATASET_PREFIX)  # a path that starts so is no file's name
PLUGINS_HELP = "Python files that register plug-ins. Name them at every start."
EXT_HELP = "The settings of plug-ins, as ext.NAME.FIELD=VALUE."


@dataclass
class SourceConfig:
    path: str | None = setting(
        None,
        "A folder of images, a list of paths, shards (folder, pattern or URL), a selection, a mixture, or ext:NAME.",
        is_path=True,
        shapes_result=False,
        takes_url=True,
        flags=Flag.JOB_WIDE,
    )
    max_pixels: int = setting(MAX_PIXELS, "A larger image counts as unreadable, and is not decoded.", least=1)
    cache_gib: float = setting(
        10.0, "Disk space for keeping what was read from one remote source.", least=0, shapes_result=False, most=10**9
    )


@dataclass
class DataConfig(SourceConfig):
    mean: list[float] = setting(
        [0.485, 0.456, 0.406], "Mean of each channel; integer pixels count from 0 to 1.", flags=Flag.FROM_TEACHER
    )
    std: list[float] = setting([0.229, 0.224, 0.225], "Deviation of each channel.", above=0, flags=Flag.FROM_TEACHER)
    unit_range: bool | None = setting(
        None,
        "Values lie from 0 to 1, and colour work keeps them there; null: true for 1 or 3 channels.",
        flags=Flag.FROM_TEACHER | Flag.CARRIED,
    )
    max_unreadable: float = setting(
        0.1, "Stop when clearly more than this share of the images is unreadable.", least=0, most=1, shapes_result=False
    )
    workers: int | None = setting(
        None,
        "Loader processes per rank; null: up to 10 beside a GPU, none on a CPU.",
        least=0,
        shapes_result=False,
        most=MOST_WORKERS,
    )
    standardise: bool = setting(
        False,
        "Normalise each channel of each crop by its own mean and deviation, in training and in every later use.",
        flags=Flag.FROM_TEACHER | Flag.CARRIED,
    )
    balance: str | None = setting(None, "A column whose values are all drawn equally often, such as `label` or `file`.")
