"""Sorts the files of a folder by what they are."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.file_types import SUFFIXES
from dinotrain.data.formats.signatures import is_dicom, is_dicom_slide, is_slide_tiff
from dinotrain.data.formats.tiles import USUAL_SIZE

IMAGES, SHARDS, OTHERS = "images", "shards", "others"
_TIFF, _NO_SUFFIX = "tiff", "no suffix"  # until their headers have been read
_SUFFIXES = {  # a later kind takes a suffix from an earlier one
    IMAGES: SUFFIXES,
    _TIFF: (".tif", ".tiff", ".btf", ".tf8"),
    SHARDS: (".tar",),
    "parquet": (".parquet", ".arrow", ".feather"),
    "arrays": (".h5", ".hdf5", ".hdf", ".zarr"),
    "slides": (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".qptiff"),
    "dicom": (".dcm", ".dicom", ".ima"),
    "nifti": (".nii",),
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_LARGEST_TIFFS = 256  # if none of these is large enough to be cut up, the smaller files are not opened

Kinds = defaultdict[str, list[str]]  # the names of each kind's files


def sort_by_kind(root: Path, names: Iterable[str], settings: SourceConfig) -> Kinds:
    found: Kinds = defaultdict(list)
    zarr_stores = set()
    for name in names:
        if ".zarr/" in name:
            zarr_stores.add(name.partition(".zarr/")[0] + ".zarr")
            continue
        kind = _KIND_OF_SUFFIX.get(name[name.rfind(".") :].lower()) or _kind_without_known_suffix(name)
        found[kind].append(name)

    arrays = zarr_stores.union(found["arrays"])
    label_files = {name.removesuffix("_x.h5") + "_y.h5" for name in arrays}  # as PatchCamelyon keeps them
    found["arrays"] = list(arrays - label_files)
    # The datasets library leaves the results of `map` beside its files.
    found["parquet"] = [name for name in found["parquet"] if "/cache-" not in f"/{name}"]
    _sort_dicoms(root, found)
    _sort_tiffs(root, found, settings)
    return found


def _kind_without_known_suffix(name: str) -> str:
    if name.lower().endswith(".nii.gz"):
        return "nifti"
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return OTHERS if dot and suffix[:1].isalpha() else _NO_SUFFIX  # 1.2.840.7 has none


def _sort_dicoms(root: Path, found: Kinds) -> None:
    """Scanners write them without a suffix."""
    dicoms = found.pop("dicom", [])
    for name in found.pop(_NO_SUFFIX, []):
        if is_dicom(root / name):
            dicoms.append(name)
        else:
            found[OTHERS].append(name)
    for name in dicoms:
        found["slides" if is_dicom_slide(root / name) else "dicom"].append(name)


def _sort_tiffs(root: Path, found: Kinds, settings: SourceConfig) -> None:
    """They are cut up only if tiles are asked for, and they are not tiles already."""
    tiffs = found.pop(_TIFF, [])
    tiles, asked = settings.tiles, settings.folder.kind
    if asked in (IMAGES, "scenes"):
        found[asked] += tiffs
        return
    size = tiles.size or USUAL_SIZE
    wants_tiles = tiles.size or tiles.microns or tiles.magnification or found["slides"] or asked == "slides"
    if not wants_tiles or not any(max(_sides(root / name)) >= 2 * size for name in _largest(root, tiffs)):
        found[IMAGES] += tiffs
        return

    unreadable = []
    for name in tiffs:
        sides = _sides(root / name)
        if not any(sides):
            unreadable.append(name)
        elif min(sides) < size:
            found[IMAGES].append(name)
        elif is_slide_tiff(root / name):
            found["slides"].append(name)
        else:
            found["scenes"].append(name)
    found["slides" if found["slides"] else "scenes"] += unreadable  # whose reader names them


def _largest(root: Path, names: list[str]) -> list[str]:
    def file_bytes(name: str) -> int:
        with suppress(OSError):
            return os.stat(f"{root}/{name}").st_size  # noqa: PTH116 (there may be millions)
        return 0

    if len(names) <= _LARGEST_TIFFS:
        return names
    return sorted(names, key=file_bytes)[-_LARGEST_TIFFS:]


def _sides(path: Path) -> tuple[int, int]:
    """Zeros if the TIFF cannot be read."""
    import tifffile

    with suppress(OSError, ValueError, IndexError, struct.error):
        if path.is_file():
            with tifffile.TiffFile(path) as file:
                return file.pages.first.imagelength, file.pages.first.imagewidth
    return 0, 0


def may_hold_images(path: Path) -> bool:
    """False for a Parquet, Arrow or HDF5 file that only says something about images, such as their labels."""
    with suppress(ImportError, OSError, ValueError):
        if path.suffix.lower() in _SUFFIXES["parquet"]:
            return _has_binary_column(path)
        if path.is_file():
            return _has_image_array(path)
    return True


def _has_binary_column(path: Path) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix.lower() == ".parquet":
        schema = pq.read_schema(path)
    else:
        file = pa.memory_map(str(path))
        open_reader = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        schema = open_reader(file).schema
    return any("binary" in str(field.type) or "bytes:" in str(field.type) for field in schema)


def _has_image_array(path: Path) -> bool:
    import h5py

    def if_images(name: str, node: object) -> str | None:
        shape = getattr(node, "shape", None) or ()
        return name if len(shape) >= 3 and max(shape[1:]) > 1 else None

    with h5py.File(path) as file:
        return file.visititems(if_images) is not None
