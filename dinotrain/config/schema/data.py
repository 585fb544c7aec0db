"""The settings that say where images are and how they are read."""

from dataclasses import KW_ONLY, dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import MAX_WORKERS, Flag, setting

MAX_PIXELS = 200_000_000
DATASET_PREFIX = "ext:"
NAMED_SOURCES = ("sample:", DATASET_PREFIX)  # a path with one of these prefixes does not name a file
PLUGINS_HELP = "Python files that register plug-ins. Name them at every start."
EXT_HELP = "The settings of plug-ins, as ext.NAME.FIELD=VALUE."
READING = ("tiles", "arrays", "scans", "folder")  # the sections that decide what a file's images are


@dataclass
class TilesConfig:
    size: int | None = setting(
        None, "Side of a tile in pixels; null: 256 for slides, and other TIFFs are not tiled.", least=8, most=8192
    )
    microns: float | None = setting(None, "Microns per pixel of a slide's tiles; null: as scanned.", above=0, most=1000)
    magnification: float | None = setting(
        None, "Magnification of a slide's tiles, in place of `microns`.", above=0, most=1000
    )
    trust_microns: bool = setting(
        False,
        "Use a slide's microns per pixel even where its stated magnification contradicts them.",
        shapes_result=False,
        in_repr=False,
    )
    min_foreground: float = setting(
        0.5, "The smallest share of a tile that must be tissue, or valid pixels of a scene.", least=0, most=1
    )


@dataclass
class ArraysConfig:
    name: str | None = setting(None, "The array or column that holds the images; null: the only one.")
    axes: str | None = setting(
        None,
        "The order of an array's axes, like NCHW, with Z for a volume's planes and T for time; null: as the file "
        "states.",
    )
    sparse: bool | None = setting(
        None,
        "True: missing chunks hold the fill value. False: their images are unreadable. null: true where the missing "
        "chunks are background.",
        in_repr=False,
    )


@dataclass
class ScansConfig:
    window: list[float] | None = setting(
        None,
        "The intensity window, as [centre,width]; null: the window in the DICOM file, or else each image's range.",
        length=2,
    )
    plane: str | None = setting(
        None, "The plane in which a NIfTI volume is sliced; null: axial.", choices=("axial", "coronal", "sagittal")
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
        "`keep` or `drop` the files that are named like masks, labels or thumbnails; null: drop those that clearly "
        "are.",
        choices=("keep", "drop"),
        shapes_result=False,
    )


@dataclass
class SourceConfig:
    path: str | None = setting(
        None,
        "A folder, a list of files, shards (folder, pattern or URL), slides, scans, arrays, a selection, a mixture, "
        "or ext:NAME.",
        is_path=True,
        shapes_result=False,
        takes_url=True,
        flags=Flag.JOB_WIDE,
        common=True,
    )
    max_pixels: int = setting(
        MAX_PIXELS, "An image with more pixels counts as unreadable, and is not decoded.", least=1
    )
    cache_gib: float = setting(
        10.0,
        "Disk cache for each source, which holds remote shards or decoded blocks of images.",
        least=0,
        shapes_result=False,
        most=10**9,
    )
    _: KW_ONLY  # the fields below then come after the positional fields of subclasses
    tiles: TilesConfig = setting(TilesConfig(), "Slides and scenes.")
    arrays: ArraysConfig = setting(ArraysConfig(), "HDF5, Zarr, Parquet and Arrow.")
    scans: ScansConfig = setting(ScansConfig(), "DICOM and NIfTI.")
    folder: FolderConfig = setting(FolderConfig(), "Which files of a folder are images.", in_repr=False)
    table: str | None = setting(
        None, "A CSV or Parquet table with a row for each image, slide or scan.", is_path=True, shapes_result=False
    )
    table_key: str | None = setting(
        None,
        "The table's column that names the images, or `row` to match them by order; null: the only column that "
        "clearly does.",
        shapes_result=False,
        applies_when=conditions.TABLE,
    )
    label: str | None = setting(
        None, "The column that holds the classes; null: the classes of the source itself.", shapes_result=False
    )
    group: str | None = setting(
        None,
        "The column whose values a holdout never splits; null: the slide, scene, volume or patient. `image` turns "
        "grouping off.",
        shapes_result=False,
    )


@dataclass
class DataConfig(SourceConfig):
    mean: list[float] = setting(
        [0.485, 0.456, 0.406],
        "Mean of each channel, for normalisation. Integer pixels are first scaled to the range 0 to 1.",
        flags=Flag.FROM_TEACHER,
        applies_when=conditions.FIXED_STATISTICS,
    )
    std: list[float] = setting(
        [0.229, 0.224, 0.225],
        "Standard deviation of each channel, for normalisation.",
        above=0,
        flags=Flag.FROM_TEACHER,
        applies_when=conditions.FIXED_STATISTICS,
    )
    unit_range: bool | None = setting(
        None,
        "Pixel values lie from 0 to 1, and the colour augmentations keep them there; null: true for 1 or 3 channels.",
        flags=Flag.FROM_TEACHER | Flag.CARRIED,
    )
    max_unreadable: float = setting(
        0.1, "Stop when clearly more than this share of the images is unreadable.", least=0, most=1, shapes_result=False
    )
    workers: int | None = setting(
        None,
        "Loader processes per rank; null: up to 10 with a GPU, and none on a CPU.",
        least=0,
        shapes_result=False,
        most=MAX_WORKERS,
        common=True,
    )
    standardise: bool = setting(
        False,
        "Normalise each channel of each crop by its own mean and standard deviation, in training and in inference.",
        flags=Flag.FROM_TEACHER | Flag.CARRIED,
    )
    balance: str | None = setting(None, "A column whose values are all drawn equally often, such as `label` or `file`.")
