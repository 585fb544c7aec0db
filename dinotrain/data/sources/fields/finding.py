"""Which kind of such files a path holds, if any."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import is_image
from dinotrain.data.shards.finding import is_shard
from dinotrain.data.sources.base import spread
from dinotrain.data.sources.fields.arrays import ArraySource
from dinotrain.data.sources.fields.arrow import ArrowSource
from dinotrain.data.sources.fields.containers import Containers
from dinotrain.data.sources.fields.scans import Dicoms
from dinotrain.data.sources.fields.scenes import Scenes
from dinotrain.data.sources.fields.slides import Slides
from dinotrain.data.sources.fields.volumes import Volumes
from dinotrain.errors import UserError

_KINDS: dict[type[Containers], tuple[str, ...]] = {
    ArrowSource: (".parquet", ".arrow", ".feather"),
    ArraySource: (".h5", ".hdf5", ".hdf", ".zarr"),
    Slides: (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide"),
    Dicoms: (".dcm", ".dicom", ".ima"),
    Volumes: (".nii", ".nii.gz"),
}
_ALL_SUFFIXES = tuple(suffix for suffixes in _KINDS.values() for suffix in suffixes)
_TIFFS, _ZARR_MARKS, _FILES_JUDGED = (".tif", ".tiff", ".btf", ".tf8"), ("zarr.json", ".zarray", ".zgroup"), 16
_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")


def is_zarr(path: Path) -> bool:
    return any((path / mark).exists() for mark in _ZARR_MARKS)


def open_one(path: Path, settings: SourceConfig) -> Containers | None:
    if is_zarr(path):
        return ArraySource(path.absolute().parent, [path.absolute().name], settings)
    return open_among(path.parent, [path.name], settings) if path.is_file() else None


def open_pattern(pattern: str, settings: SourceConfig) -> Containers | None:
    whole = Path(pattern)
    root = next(one for one in whole.parents if not glob.has_magic(str(one)))
    if not glob.has_magic(pattern) or is_shard(pattern):
        return None
    names = glob.glob(str(whole.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (it follows links)
    return open_among(root, names, settings)


def open_among(root: Path, names: Sequence[str], settings: SourceConfig) -> Containers | None:
    """The kind that most of these files are, unless more are plain images or tars."""
    found: defaultdict[type[Containers] | None, set[str]] = defaultdict(set)
    tiffs = sorted(name for name in names if name.lower().endswith(_TIFFS))
    of_tiffs = _kind_of_tiffs([root / tiffs[place] for place in spread(len(tiffs), _FILES_JUDGED)], settings)
    for name in names:
        if ".zarr/" in name:
            name = name.partition(".zarr/")[0] + ".zarr"
        lowered = name.lower()
        kind = of_tiffs if lowered.endswith(_TIFFS) else None
        if lowered.endswith(_ALL_SUFFIXES):
            kind = next(kind for kind, suffixes in _KINDS.items() if lowered.endswith(suffixes))
        # The datasets library leaves the results of `map` beside its files.
        if (kind or is_image(name) or is_shard(name)) and not (kind is ArrowSource and "/cache-" in f"/{name}"):
            found[kind].add(name)
    found[ArraySource] -= {name.removesuffix("_x.h5") + "_y.h5" for name in found[ArraySource]}  # their labels
    bare = [name for name in names if not _SUFFIX.search(name) and ".zarr/" not in name]
    if len(bare) > len(found[None]) and any(
        _is_dicom(root / bare[place]) for place in spread(len(bare), _FILES_JUDGED)
    ):
        found[Dicoms] |= {name for name in bare if _is_dicom(root / name)}  # scanners write them without a suffix
    kind = max((None, *found), key=lambda kind: (len(found[kind]), kind is None, kind is not ArrowSource))
    if kind is None:
        return None
    try:
        source = kind(root, sorted(found.pop(kind)), settings)
    except UserError:
        if found[None] and kind in (ArrowSource, ArraySource):  # they only say something about the images
            return None
        raise
    if others := sorted(name for own in found.values() for name in own):
        source.notices.append(f"{root} leaves out {len(others):,} files of other kinds, such as {others[0]}")
    return source


def _is_dicom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132).endswith(b"DICM")


def _kind_of_tiffs(paths: list[Path], settings: SourceConfig) -> type[Containers] | None:
    """They are cut up only if a tile size is set, and they are not tiles already."""
    for path in paths if settings.tiles.size else ():
        import tifffile

        try:
            with tifffile.TiffFile(path) as file:
                page = file.pages.first
                if max(page.imagelength, page.imagewidth) >= 2 * (settings.tiles.size or 0):
                    is_slide = (
                        page.is_tiled and not page.is_geotiff and (page.samplesperpixel, page.bitspersample) == (3, 8)
                    )
                    return Slides if is_slide else Scenes
        except (OSError, ValueError, IndexError):  # reading it will name it
            continue
    return None
