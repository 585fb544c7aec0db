"""Parses DICOM files, and checks that their frames are complete and can be decoded."""

import struct
from pathlib import Path
from typing import Any

from dinotrain.data.formats.containers import library
from dinotrain.data.formats.kinds import is_dicom
from dinotrain.errors import UserError

_PIXEL_ELEMENT_BYTES = 12  # its tag, VR and length, in explicit VR


class Header:
    """Looks up a dataset's elements by keyword.

    This is faster than pydicom, which takes longer to find that an element is absent than to read a small image.
    """

    def __init__(self, dataset: Any) -> None:
        from pydicom.datadict import keyword_dict

        self.dataset = dataset
        self._tags = keyword_dict
        self._present = set(map(int, dataset.keys()))

    def has(self, keyword: str) -> bool:
        return self._tags[keyword] in self._present

    def get(self, keyword: str) -> Any:
        return self.dataset[self._tags[keyword]].value if self.has(keyword) else None

    def text(self, keyword: str) -> str:
        return str(self.get(keyword) or "")

    def of_frame(self, frame: int, sequence: str) -> "Header":
        """Return the header that holds a frame's rescale, window or spacing.

        An enhanced file keeps those in `sequence`, for each frame or once for all. Other files keep them at the top.
        """
        per_frame = (self.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
        shared = self.get("SharedFunctionalGroupsSequence") or []
        for group in (*per_frame, *shared):
            if items := group.get(sequence):
                return Header(items[0])
        return self


def damage_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions that pydicom raises on a damaged header."""
    errors = library("pydicom.errors", "dicom")
    pydicom_errors = errors.InvalidDicomError, errors.BytesLengthException
    return *pydicom_errors, EOFError, ValueError, TypeError, struct.error, AttributeError, NotImplementedError


def read_dataset(path: Path, with_pixels: bool = False) -> Any:
    """Parse a file, even one without the preamble or the transfer syntax, which is marked by `is_bare`.

    If the pixels are not read, `pixels_start` is their offset in the file.
    """
    from pydicom import dcmread, uid
    from pydicom.errors import InvalidDicomError

    with path.open("rb") as file:
        try:
            dataset = dcmread(file, stop_before_pixels=not with_pixels)
        except InvalidDicomError:
            if not is_dicom(path):
                raise InvalidDicomError("it is no DICOM file") from None
            file.seek(0)
            dataset = dcmread(file, stop_before_pixels=not with_pixels, force=True)
        dataset.pixels_start = file.tell()
    dataset.is_bare = dataset.preamble is None
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
        dataset.is_bare = True
    return dataset


def check_decoder(header: Header, path: Path) -> None:
    """Refuse a compressed file for which no decoder is installed.

    Pillow is always installed, and pydicom offers it even for bit depths that it cannot decode.
    """
    from pydicom import uid
    from pydicom.pixels import get_decoder

    syntax = header.dataset.file_meta.TransferSyntaxUID
    decoder = get_decoder(syntax)
    if decoder.is_native:
        return
    plugins = set(decoder.available_plugins)
    bits = header.get("BitsStored")
    if syntax in uid.JPEG2000TransferSyntaxes:
        pillow_bits = 16 if header.get("SamplesPerPixel") == 1 else 8
    elif syntax == uid.JPEGExtended12Bit:
        pillow_bits = 8
    else:
        pillow_bits = bits
    if bits > pillow_bits:
        plugins.discard("pillow")
    if not plugins:
        raise UserError(f"{path} is compressed, and needs {' or '.join(decoder.missing_dependencies)}")


def holds_frames(header: Header, path: Path, count: int) -> bool:
    """Return whether the file is large enough for `count` frames."""
    from pydicom.encaps import parse_fragments

    syntax = header.dataset.file_meta.TransferSyntaxUID
    if syntax.is_encapsulated:
        with path.open("rb") as file:
            file.seek(header.dataset.pixels_start + _PIXEL_ELEMENT_BYTES)
            items, _ = parse_fragments(file)
        return count < items  # the first item is the table of offsets
    samples = 2 if header.get("PhotometricInterpretation") == "YBR_FULL_422" else header.get("SamplesPerPixel")
    frame_bits = header.get("Rows") * header.get("Columns") * samples * header.get("BitsAllocated")
    room = len(read_dataset(path, with_pixels=True).PixelData) if syntax.is_deflated else path.stat().st_size
    return 0 < count * frame_bits <= 8 * room
