"""Inspects a file's pixels, to tell a mask from a photograph."""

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
from dinotrain.data.local_files import read_file
from dinotrain.errors import UnreadableImage

_LARGE_FORMATS = (".tif", ".tiff", ".h5", ".hdf5", ".zarr")
_MAX_PIXELS = 30_000_000
_MAX_LABEL_VALUES = 32
_MIN_FLAT_SHARE = 0.9  # of a label map's pixels equal their left neighbour
_MIN_PIXELS_PER_VALUE = 4
_NEARLY_GREY = 8  # JPEG leaves the channels of a grey pixel this far apart


class Content(Enum):
    LABELS = auto()  # flat, or of a few values
    GREY = auto()  # an image, a depth map, or a mask with soft edges
    COLOUR = auto()  # a picture
    UNKNOWN = auto()  # a container, or a scene that is too large to look at
    UNREADABLE = auto()  # damaged, or a DICOM file that is no scan; its reader reports that


class Appearance(NamedTuple):
    content: Content
    size: tuple[int, ...] | None = None


def inspect_file(path: Path) -> Appearance:
    if path.suffix.lower() in (".svs", ".ndpi", ".mrxs"):
        return Appearance(Content.COLOUR)
    values = _read_values(path)
    if values is None:
        return Appearance(Content.UNKNOWN if path.suffix.lower() in _LARGE_FORMATS else Content.UNREADABLE)
    size = values.shape[:2]
    if _is_flat(values) or _has_few_values(values):
        return Appearance(Content.LABELS, size)
    is_colour = values.shape[2] in (3, 4) and np.ptp(values[..., :3], axis=2).max() > _NEARLY_GREY
    return Appearance(Content.COLOUR if is_colour else Content.GREY, size)


def _read_values(path: Path) -> np.ndarray | None:
    """The [H, W, C] values of a plain image or of a scan's first frame. None if they cannot be read."""
    if is_image(path.name):
        try:
            return read_stored(read_file(str(path)), Decoding(max_pixels=_MAX_PIXELS)).values
        except UnreadableImage:
            return None
    if not is_dicom(path):
        return None
    try:
        from pydicom.pixels import pixel_array

        if other_object(Header(read_dataset(path))):
            return None
        return np.atleast_3d(pixel_array(read_dataset(path, with_pixels=True), index=0))
    except Exception:  # pydicom raises almost any type; the scan reader reports the error
        return None


def _is_flat(values: np.ndarray) -> bool:
    is_like_neighbour = (values[:, 1:] == values[:, :-1]).all(axis=-1)
    return bool(is_like_neighbour.sum() > _MIN_FLAT_SHARE * is_like_neighbour.size)


def _has_few_values(values: np.ndarray) -> bool:
    few = min(_MAX_LABEL_VALUES, values.size // _MIN_PIXELS_PER_VALUE)
    middle_row = values[len(values) // 2]  # this is checked first, because it rules out most images quickly
    return len(np.unique(middle_row)) <= few and len(np.unique(values)) <= few
