"""What a file's header says that it is. These checks read no pixels, and need none of the extras."""

import re
import struct
from pathlib import Path

_PREAMBLE_BYTES = 128
_META_BYTES = 512  # the SOP class is the third element of the file meta information
_SLIDE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.77\.1\.6(?![\d.])")
_ELEMENT = struct.Struct("<HHI")  # group, element and length, in implicit VR
_FIRST_VRS = (b"UL", b"OB", b"CS", b"UI", b"DA")
_LAST_FIRST_ELEMENT = 0x0018  # every object has a SOP Instance UID, (0008,0018), and elements are in order
_LONGEST_FIRST_VALUE = 256


def is_dicom(path: Path) -> bool:
    """A file without the preamble starts with an element of group 2 or 8."""
    start = _start(path, _PREAMBLE_BYTES + 4)
    if start[_PREAMBLE_BYTES:] == b"DICM":
        return True
    if len(start) < _ELEMENT.size:
        return False
    if start.startswith(b"\0\x08\0"):  # big-endian, which always names its VRs
        return start[4:6] in _FIRST_VRS
    group, element, length = _ELEMENT.unpack_from(start)
    if group not in (2, 8) or element > _LAST_FIRST_ELEMENT:
        return False
    return start[4:6] in _FIRST_VRS or (0 < length <= _LONGEST_FIRST_VALUE and length % 2 == 0)


def is_dicom_slide(path: Path) -> bool:
    """Any file of a whole slide: one of its levels, its label or its overview."""
    return _SLIDE_CLASS.search(_start(path, _META_BYTES)) is not None


def is_slide_tiff(path: Path) -> bool:
    """A scanner's TIFF, an OME-TIFF, or tiled RGB without coordinates. Its size is not looked at."""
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
    except (OSError, ValueError, IndexError, struct.error):  # reading it will name it
        return False


def _start(path: Path, count: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)
