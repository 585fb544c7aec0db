"""DICOM frames, and the window that gives a scan grey values from 0 to 1."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import check_pixels
from dinotrain.data.sources.base import Column
from dinotrain.data.sources.fields.containers import Containers, library
from dinotrain.errors import UserError

_SMALL_FILE_BYTES = 64 << 20
_DAMAGE = (EOFError, ValueError, struct.error, AttributeError, NotImplementedError)  # from a header


def windowed(values: np.ndarray, window: Sequence[float] | None, function: str = "LINEAR") -> np.ndarray:
    """`window` is a centre and a width, as in DICOM's part 3, C.11.2.1. None takes the image's own range."""
    may_be_infinite = values.dtype.kind not in "iub"
    values = values.astype(np.float64)  # a copy, which the rest changes in place
    if may_be_infinite and not (is_finite := np.isfinite(values)).all():
        values[~is_finite] = 0
    if window is None:
        lowest, highest = values.min(), values.max()
        values -= lowest
        values /= (highest - lowest) or 1
        return values
    centre, width = window
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, width - 1
    values -= centre
    values /= max(width, 1e-9)
    values += 0.5
    return values.clip(0, 1, out=values)


def check_window(settings: SourceConfig) -> None:
    if settings.scans.window and settings.scans.window[1] <= 0:
        raise UserError("data.scans.window is [centre,width], and the width must be above 0")


class Dicoms(Containers):
    """Any tag of the header, such as `Modality`, is a column."""

    SECTION, group_column = "scans", "patient"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pydicom", "dicom")
        check_window(settings)
        if settings.scans.plane:
            raise UserError("data.scans.plane is for NIfTI; DICOM frames are read as they lie")
        self._patients: list[str] = []
        super().__init__(root, names, settings)
        if (others := np.flatnonzero(np.diff(self.starts) == 0)).size:
            self.notices.append(f"{len(others)} files of {root} hold no image, such as {names[others[0]]}")

    def open(self, path: Path) -> Any:
        return library("pydicom", "dicom").dcmread(path, stop_before_pixels=True)

    def survey(self, number: int) -> int:
        from pydicom.errors import InvalidDicomError
        from pydicom.pixels import get_decoder

        self._patients.append(self.names[number])
        with suppress(InvalidDicomError, *_DAMAGE):
            header = self.handle(number)
            self._patients[-1] = str(header.get("PatientID") or header.get("StudyInstanceUID") or self.names[number])
            if "Rows" not in header:
                return 0
            if not (decoder := get_decoder(header.file_meta.TransferSyntaxUID)).is_available:
                raise UserError(
                    f"{self.path(number)} is compressed, and needs {' or '.join(decoder.missing_dependencies)}"
                )
            return int(header.get("NumberOfFrames") or 1)
        return 1  # which reading names as unreadable

    def read(self, number: int, item: int) -> np.ndarray:
        from pydicom import pixels

        header, values = self._frame(number, item)
        if header.PhotometricInterpretation == "PALETTE COLOR":
            return pixels.apply_color_lut(values, header)
        if values.ndim == 3:
            return values
        values = pixels.apply_modality_lut(values, _of_frame(header, item, "PixelValueTransformationSequence"))
        shown = _of_frame(header, item, "FrameVOILUTSequence")
        if self.settings.scans.window:
            values = windowed(values, self.settings.scans.window)
        elif shown.get("WindowCenter") is not None and shown.get("WindowWidth"):
            window = [float(np.ravel(shown.get(name))[0]) for name in ("WindowCenter", "WindowWidth")]
            values = windowed(values, window, shown.get("VOILUTFunction") or "LINEAR")
        elif shown.get("VOILUTSequence"):
            table = shown.VOILUTSequence[0]
            values = pixels.apply_voi(values.round().astype(np.int32), header) / (2 ** table.LUTDescriptor[2] - 1)
        else:
            values = windowed(values, None)
        return (1 - values if header.PhotometricInterpretation == "MONOCHROME1" else values).astype(np.float32)

    def _frame(self, number: int, item: int) -> tuple[Any, np.ndarray]:
        """With its file's header. A small file of one frame is parsed once, since that takes longer than its pixels."""
        from pydicom import dcmread, pixels

        path = self.path(number)
        is_single = self.starts[number + 1] - self.starts[number] == 1
        is_small = is_single and path.stat().st_size <= _SMALL_FILE_BYTES
        header = dcmread(path) if is_small else self.handle(number)
        check_pixels(header.Rows, header.Columns, 1, self.settings.max_pixels)
        if is_small:
            return header, pixels.pixel_array(header, index=item)
        is_whole = is_single or header.file_meta.TransferSyntaxUID.is_deflated
        return header, pixels.pixel_array(dcmread(path) if is_whole else path, index=item)

    def column_names(self) -> list[str]:
        return ["patient", *super().column_names()]

    def column(self, name: str) -> Column:
        from pydicom.datadict import tag_for_keyword
        from pydicom.errors import InvalidDicomError

        def value(number: int) -> str:
            with suppress(InvalidDicomError, *_DAMAGE):
                return "" if (found := self.handle(number).get(name)) is None else str(found)
            return ""

        if name == "patient":
            return self.by_file(self._patients)
        return self.by_file(map(value, range(len(self.names)))) if tag_for_keyword(name) else super().column(name)


def _of_frame(header: Any, frame: int, sequence: str) -> Any:
    """An enhanced file keeps rescale and window for each frame, or once for all."""
    of_frames = header.get("PerFrameFunctionalGroupsSequence", [])
    groups = [of_frames[frame]] if frame < len(of_frames) else []
    groups += header.get("SharedFunctionalGroupsSequence", [])
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), header)
