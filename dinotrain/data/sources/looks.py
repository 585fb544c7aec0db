"""Whether a file's pixels can be those of a mask."""

from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.file_types import is_image
from dinotrain.data.formats.kinds import is_dicom
from dinotrain.data.formats.scans.dicom_files import Header, read_dataset
from dinotrain.data.formats.scans.dicom_studies import other_object
from dinotrain.data.reach import read_file
from dinotrain.errors import UnreadableImage

_LARGE_FILES = (".tif", ".tiff", ".h5", ".hdf5", ".zarr")
_MOST_PIXELS = 30_000_000
_FEW_VALUES, _FLAT_SHARE = 32, 0.9  # of a label map
_LEAST_PIXELS_PER_VALUE = 4
_NEARLY_GREY = 8  # as JPEG leaves it


class Pixels(Enum):
    LABELS = auto()  # flat, or of a few values
    GREY = auto()  # an image, a depth map, or a mask with soft edges
    COLOUR = auto()  # a picture
    UNKNOWN = auto()  # a container, or a scene that is too large to look at
    NONE = auto()  # it is damaged or says that it is no scan, which its reader reports


class Look(NamedTuple):
    pixels: Pixels
    size: tuple[int, ...] | None = None


def look_at(path: Path) -> Look:
    if path.suffix.lower() in (".svs", ".ndpi", ".mrxs"):
        return Look(Pixels.COLOUR)
    values = _values(path)
    if values is None:
        return Look(Pixels.UNKNOWN if path.suffix.lower() in _LARGE_FILES else Pixels.NONE)
    size = values.shape[:2]
    if _is_flat(values) or _has_few_values(values):
        return Look(Pixels.LABELS, size)
    is_colour = values.shape[2] in (3, 4) and np.ptp(values[..., :3], axis=2).max() > _NEARLY_GREY
    return Look(Pixels.COLOUR if is_colour else Pixels.GREY, size)


def _values(path: Path) -> np.ndarray | None:
    """[H, W, C], of a plain image or of a scan's first frame."""
    if is_image(path.name):
        try:
            return read_stored(read_file(str(path)), Decoding(max_pixels=_MOST_PIXELS)).values
        except UnreadableImage:
            return None
    if not is_dicom(path):
        return None
    try:
        from pydicom.pixels import pixel_array

        if other_object(Header(read_dataset(path))):
            return None
        return np.atleast_3d(pixel_array(read_dataset(path, with_pixels=True), index=0))
    except Exception:  # of almost any type; its reader names it
        return None


def _is_flat(values: np.ndarray) -> bool:
    is_like_neighbour = (values[:, 1:] == values[:, :-1]).all(axis=-1)
    return bool(is_like_neighbour.sum() > _FLAT_SHARE * is_like_neighbour.size)


def _has_few_values(values: np.ndarray) -> bool:
    few = min(_FEW_VALUES, values.size // _LEAST_PIXELS_PER_VALUE)
    middle_row = values[len(values) // 2]
    return len(np.unique(middle_row)) <= few and len(np.unique(values)) <= few
