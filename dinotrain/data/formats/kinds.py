"""Tells what kind of images a file holds, by its suffix and its header. No pixels are read."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.file_types import SUFFIXES
from dinotrain.data.formats.linked_files import labels_file_name
from dinotrain.data.formats.tables.schema import open_arrow
from dinotrain.data.formats.tiles import USUAL_SIZE

IMAGES = "images"
SHARDS = "shards"
OTHERS = "others"
# Files have these two kinds only until their headers have been read.
_TIFF = "tiff"
_NO_SUFFIX = "no suffix"

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
_SUFFIXES = {  # where two kinds list a suffix, the later kind gets it
    IMAGES: SUFFIXES,
    _TIFF: TIFF_SUFFIXES,
    SHARDS: (".tar",),
    "parquet": (".parquet", ".arrow", ".feather"),
    "arrays": (".h5", ".hdf5", ".hdf", ".zarr"),
    "slides": (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".qptiff"),
    "dicom": (".dcm", ".dicom", ".ima"),
    "nifti": (".nii",),
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_LARGEST_TIFFS = 256  # if none of these is large enough to be cut up, the smaller files are not opened

_DICOM_PREAMBLE_BYTES = 128
_DICOM_META_BYTES = 512  # enough for the SOP class, which is the third element of the file meta information
_DICOM_SLIDE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.77\.1\.6(?![\d.])")
# What the first element of a DICOM file without a preamble can look like.
_ELEMENT = struct.Struct("<HHI")  # group, element and length, in implicit VR
_FIRST_VRS = (b"UL", b"OB", b"CS", b"UI", b"DA")
_MAX_FIRST_ELEMENT = 0x0018  # every object has a SOP Instance UID, (0008,0018), and elements are sorted
_MAX_FIRST_LENGTH = 256

Kinds = defaultdict[str, list[str]]  # the names of each kind's files


def sort_by_kind(root: Path, names: Iterable[str], settings: SourceConfig) -> Kinds:
    """Group file names by kind. The files inside a Zarr store are replaced by the store's name."""
    kinds: Kinds = defaultdict(list)
    zarr_stores = set()
    for name in names:
        if ".zarr/" in name:
            zarr_stores.add(name.partition(".zarr/")[0] + ".zarr")
            continue
        kind = _KIND_OF_SUFFIX.get(name[name.rfind(".") :].lower()) or _kind_without_known_suffix(name)
        kinds[kind].append(name)

    arrays = zarr_stores.union(kinds["arrays"])
    label_files = {labels_file_name(name) for name in arrays}
    kinds["arrays"] = list(arrays - label_files)
    # The datasets library leaves the results of `map` beside its files.
    kinds["parquet"] = [name for name in kinds["parquet"] if "/cache-" not in f"/{name}"]
    _sort_dicoms(root, kinds)
    _sort_tiffs(root, kinds, settings)
    return kinds


def _kind_without_known_suffix(name: str) -> str:
    if name.lower().endswith(".nii.gz"):
        return "nifti"
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return OTHERS if dot and suffix[:1].isalpha() else _NO_SUFFIX  # a UID such as 1.2.840.7 has no suffix


def _sort_dicoms(root: Path, kinds: Kinds) -> None:
    """Sort DICOM files into scans and slides. Scanners often write them without a suffix."""
    dicoms = kinds.pop("dicom", [])
    for name in kinds.pop(_NO_SUFFIX, []):
        if is_dicom(root / name):
            dicoms.append(name)
        else:
            kinds[OTHERS].append(name)
    for name in dicoms:
        kind = "slides" if is_dicom_slide(root / name) else "dicom"
        kinds[kind].append(name)


def _sort_tiffs(root: Path, kinds: Kinds, settings: SourceConfig) -> None:
    """Sort TIFFs into plain images, slides and scenes. They are tiled only on request, and only if they are large."""
    tiffs = kinds.pop(_TIFF, [])
    asked_kind = settings.folder.kind
    if asked_kind in (IMAGES, "scenes"):
        kinds[asked_kind] += tiffs
        return
    tiles = settings.tiles
    tile_size = tiles.size or USUAL_SIZE
    wants_tiles = tiles.size or tiles.microns or tiles.magnification or kinds["slides"] or asked_kind == "slides"
    if wants_tiles and _any_spans_two_tiles(root, tiffs, tile_size):
        _sort_tiffs_for_tiling(root, tiffs, kinds, tile_size)
    else:
        kinds[IMAGES] += tiffs


def _any_spans_two_tiles(root: Path, tiffs: list[str], tile_size: int) -> bool:
    return any(max(_tiff_shape(root / name)) >= 2 * tile_size for name in _largest_files(root, tiffs))


def _sort_tiffs_for_tiling(root: Path, tiffs: list[str], kinds: Kinds, tile_size: int) -> None:
    unreadable = []
    for name in tiffs:
        shape = _tiff_shape(root / name)
        if not any(shape):
            unreadable.append(name)
        elif min(shape) < tile_size:
            kinds[IMAGES].append(name)
        elif is_slide_tiff(root / name):
            kinds["slides"].append(name)
        else:
            kinds["scenes"].append(name)
    # Unreadable files go with the large ones, whose reader will report them.
    tiled_kind = "slides" if kinds["slides"] else "scenes"
    kinds[tiled_kind] += unreadable


def _largest_files(root: Path, names: list[str]) -> list[str]:
    def file_bytes(name: str) -> int:
        with suppress(OSError):
            return os.stat(f"{root}/{name}").st_size  # noqa: PTH116 (there may be millions)
        return 0

    if len(names) <= _LARGEST_TIFFS:
        return names
    return sorted(names, key=file_bytes)[-_LARGEST_TIFFS:]


def _tiff_shape(path: Path) -> tuple[int, int]:
    """Return the height and width, or zeros if the TIFF cannot be read."""
    import tifffile

    with suppress(OSError, ValueError, IndexError, struct.error):
        if path.is_file():
            with tifffile.TiffFile(path) as file:
                return file.pages.first.imagelength, file.pages.first.imagewidth
    return 0, 0


def may_hold_images(path: Path) -> bool:
    """Return False for a Parquet, Arrow or HDF5 file that holds only metadata, such as labels."""
    with suppress(ImportError, OSError, ValueError):
        if path.suffix.lower() in _SUFFIXES["parquet"]:
            return _has_binary_column(path)
        if path.is_file():
            return _has_image_array(path)
    return True


def _has_binary_column(path: Path) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    is_parquet = path.suffix.lower() == ".parquet"
    schema = pq.read_schema(path) if is_parquet else open_arrow(pa.memory_map(str(path))).schema
    return any("binary" in str(field.type) or "bytes:" in str(field.type) for field in schema)


def _has_image_array(path: Path) -> bool:
    import h5py

    def name_if_images(name: str, node: object) -> str | None:
        shape = getattr(node, "shape", None) or ()
        return name if len(shape) >= 3 and max(shape[1:]) > 1 else None

    with h5py.File(path) as file:
        return file.visititems(name_if_images) is not None


def is_dicom(path: Path) -> bool:
    """Recognise a DICOM file by its preamble. A file without the preamble starts with an element of group 2 or 8."""
    start = _first_bytes(path, _DICOM_PREAMBLE_BYTES + 4)
    if start[_DICOM_PREAMBLE_BYTES:] == b"DICM":
        return True
    if len(start) < _ELEMENT.size:
        return False
    if start.startswith(b"\0\x08\0"):  # big-endian, which always names its VRs
        return start[4:6] in _FIRST_VRS
    group, element, length = _ELEMENT.unpack_from(start)
    if group not in (2, 8) or element > _MAX_FIRST_ELEMENT:
        return False
    return start[4:6] in _FIRST_VRS or (0 < length <= _MAX_FIRST_LENGTH and length % 2 == 0)


def is_dicom_slide(path: Path) -> bool:
    """Recognise any file of a DICOM whole slide: one of its levels, its label or its overview."""
    return _DICOM_SLIDE_CLASS.search(_first_bytes(path, _DICOM_META_BYTES)) is not None


def is_slide_tiff(path: Path) -> bool:
    """Recognise a slide scanner's TIFF, an OME-TIFF, or tiled RGB without map coordinates, whatever its size."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            if page.is_geotiff:
                return False
            if page.is_ome and (page.is_tiled or file.pages.is_multipage or "PhysicalSizeX" in page.description):
                return True
            is_from_scanner = page.is_svs or page.is_scn or page.is_bif or page.is_philips or page.is_qpi
            is_rgb = (page.samplesperpixel, page.bitspersample) == (3, 8)
            return bool(page.is_ndpi or (page.is_tiled and (is_from_scanner or is_rgb)))
    except (OSError, ValueError, IndexError, struct.error):  # the file's reader will report the damage
        return False


def _first_bytes(path: Path, count: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)
