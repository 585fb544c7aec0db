"""The settings that say where images are and how they are read."""

from dataclasses import KW_ONLY, dataclass

from dinotrain.config.fields import MOST_WORKERS, Flag, setting

MAX_PIXELS = 200_000_000
DATASET_PREFIX = "ext:"
NAMED_SOURCES = ("sample:", DATASET_PREFIX)  # a path that starts so is no file's name
PLUGINS_HELP = "Python files that register plug-ins. Name them at every start."
EXT_HELP = "The settings of plug-ins, as ext.NAME.FIELD=VALUE."


READING = ("tiles", "arrays", "scans", "folder")  # the sections that decide what a file's images are


@dataclass
class TilesConfig:
    size: int | None = setting(
        None, "Side of a tile; null: 256 for slides, and TIFFs stay whole images.", least=8, most=8192
    )
    microns: float | None = setting(None, "Microns per pixel of a slide's tiles; null: as scanned.", above=0, most=1000)
    magnification: float | None = setting(None, "Their magnification, in place of that.", above=0, most=1000)
    trust_microns: bool = setting(
        False,
        "Go by a slide's microns per pixel even where its magnification contradicts them.",
        shapes_result=False,
        in_repr=False,
    )
    min_foreground: float = setting(
        0.5, "The least share of a tile that is tissue, or that is not no-data.", least=0, most=1
    )


@dataclass
class ArraysConfig:
    name: str | None = setting(None, "The array or column that holds the images; null: the only one.")
    axes: str | None = setting(
        None, "An array's axes, like NCHW, or with Z and T for a volume's planes and time; null: as the file states."
    )
    sparse: bool | None = setting(
        None,
        "Missing chunks hold the fill value; false: their images are unreadable; null: where they are background.",
        in_repr=False,
    )


@dataclass
class ScansConfig:
    window: list[float] | None = setting(
        None, "[centre,width] of the values that count; null: a DICOM's own, or else each image's range.", length=2
    )
    plane: str | None = setting(
        None, "Of a NIfTI volume's slices; null: axial.", choices=("axial", "coronal", "sagittal")
    )


@dataclass
class FolderConfig:
    kind: str | None = setting(
        None,
        "Which files to read from a folder that holds several kinds; null: the only kind.",
        choices=("images", "shards", "parquet", "arrays", "slides", "scenes", "dicom", "nifti"),
        shapes_result=False,
    )
    masks: str | None = setting(
        None,
        "Files named like masks, labels or thumbnails: `keep` them as images or `drop` them; null: drop clear ones.",
        choices=("keep", "drop"),
        shapes_result=False,
    )


@dataclass
class SourceConfig:
    path: str | None = setting(
        None,
        "A folder, a list, shards (folder, pattern or URL), a field's own files, a selection, a mixture, or ext:NAME.",
        is_path=True,
        shapes_result=False,
        takes_url=True,
        flags=Flag.JOB_WIDE,
    )
    max_pixels: int = setting(MAX_PIXELS, "A larger image counts as unreadable, and is not decoded.", least=1)
    cache_gib: float = setting(
        10.0,
        "Disk space for keeping what was read from one source: remote shards, or decoded blocks of images.",
        least=0,
        shapes_result=False,
        most=10**9,
    )
    _: KW_ONLY  # so that the settings of subclasses keep their places
    tiles: TilesConfig = setting(TilesConfig(), "Slides and scenes.")
    arrays: ArraysConfig = setting(ArraysConfig(), "HDF5, Zarr, Parquet and Arrow.")
    scans: ScansConfig = setting(ScansConfig(), "DICOM and NIfTI.")
    folder: FolderConfig = setting(FolderConfig(), "Which files of a folder are images.", in_repr=False)
    table: str | None = setting(
        None, "A CSV or Parquet table with a row for each image, slide or scan.", is_path=True, shapes_result=False
    )
    table_key: str | None = setting(
        None,
        "Its column that names them, or `row` for their order; null: the one that clearly does.",
        shapes_result=False,
    )
    label: str | None = setting(None, "The column of the classes; null: the source's own.", shapes_result=False)
    group: str | None = setting(
        None,
        "The column whose values a holdout never splits; null: the slide, scene, volume or patient. `image` has none.",
        shapes_result=False,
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
