"""DICOM frames and the slices of NIfTI volumes, as grey values from 0 to 1."""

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

_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
_DAMAGE = (EOFError, ValueError, struct.error, AttributeError, NotImplementedError)  # from a header


def windowed(values: np.ndarray, window: Sequence[float] | None, function: str = "LINEAR") -> np.ndarray:
    """`window` is a centre and a width, as in DICOM's part 3, C.11.2.1. None takes the image's own range."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    if window is None:
        return (values - values.min()) / (np.ptp(values) or 1)
    centre, width = window
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, width - 1
    return ((values - centre) / max(width, 1e-9) + 0.5).clip(0, 1)


def _check_window(settings: SourceConfig) -> None:
    if settings.scans.window and settings.scans.window[1] <= 0:
        raise UserError("data.scans.window is [centre,width], and the width must be above 0")


class Dicoms(Containers):
    """Any tag of the header, such as `Modality`, is a column."""

    SECTION, group_column = "scans", "patient"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pydicom", "dicom")
        _check_window(settings)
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
        from pydicom import dcmread, pixels

        header = self.handle(number)
        check_pixels(header.Rows, header.Columns, 1, self.settings.max_pixels)
        is_whole = header.file_meta.TransferSyntaxUID.is_deflated or int(header.get("NumberOfFrames") or 1) == 1
        values = pixels.pixel_array(dcmread(self.path(number)) if is_whole else self.path(number), index=item)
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
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[frame:][:1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), header)


class Volumes(Containers):
    """However a volume is stored, its slices have the front or the top above, and the patient's right on the right."""

    SECTION, group_column = "scans", "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        _check_window(settings)
        self._plane = _PLANES[settings.scans.plane or "axial"]
        super().__init__(root, names, settings)

    def open(self, path: Path) -> tuple[Any, np.ndarray]:
        nibabel = library("nibabel", "nifti")
        volume = nibabel.load(path, mmap=False, keep_file_open=True)
        if len(volume.shape) not in (2, 3, 4):
            raise UserError(f"{path} has the shape {list(volume.shape)}; it needs 2 to 4 axes")
        return volume.dataobj.reshape((*volume.shape, 1, 1)[:4]), nibabel.io_orientation(volume.affine).astype(int)

    def survey(self, number: int) -> int:
        values, orientation = self.handle(number)
        return values.shape[orientation[:, 0].tolist().index(self._plane)] * values.shape[3]

    def read(self, number: int, item: int) -> np.ndarray:
        values, orientation = self.handle(number)
        axis = orientation[:, 0].tolist().index(self._plane)
        time, place = divmod(item, values.shape[axis])
        others = np.delete(orientation, axis, 0)
        check_pixels(*np.delete(values.shape[:3], axis).tolist(), 1, self.settings.max_pixels)  # type: ignore[call-arg]
        index = place if orientation[axis, 1] > 0 else values.shape[axis] - 1 - place
        plane = values[(*[slice(None)] * axis, index, *[slice(None)] * (2 - axis), time)][
            :: others[0, 1], :: others[1, 1]
        ]
        plane = plane.T if others[0, 0] < others[1, 0] else plane
        return windowed(plane[::-1], self.settings.scans.window, "LINEAR_EXACT").astype(np.float32)
