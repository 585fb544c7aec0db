"""The source for DICOM scans, in which each frame is an image."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.file_types import check_pixels
from dinotrain.data.formats.containers import Containers, library
from dinotrain.data.formats.scans import dicom_studies
from dinotrain.data.formats.scans.dicom_files import (
    Header,
    check_decoder,
    damage_errors,
    holds_frames,
    read_dataset,
)
from dinotrain.data.formats.scans.dicom_pixels import FrameDisplay
from dinotrain.data.formats.scans.dicom_studies import DicomOrigin
from dinotrain.data.formats.scans.display import check_window, resize_array
from dinotrain.data.metadata.columns import Column
from dinotrain.errors import DataOutage, UnreadableImage, UserError

_SMALL_FILE_BYTES = 64 << 20


class _FileInfo(NamedTuple):
    origin: DicomOrigin
    frames: int = 1  # a damaged file counts as one image, which is reported as unreadable when it is read
    other_object: str | None = None  # what the file is, if it has pixels but is not a scan
    stated_frames: int | None = None  # its NumberOfFrames, if the file is too short for that many
    corrections: tuple[str, ...] = ()


class DicomSource(Containers):
    """Any tag of the header, such as `Modality`, is a column."""

    SECTION = "scans"
    group_column = "patient"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pydicom", "dicom")
        check_window(settings)
        if settings.scans.plane:
            raise UserError("data.scans.plane is for NIfTI; DICOM frames are read as they lie")
        files = [_inspect(root, name, settings.scans.window) for name in names]
        others = _other_objects(files)
        files = [file for file in files if file.origin.name not in others]
        if others and not any(file.frames for file in files):
            raise UserError(f"{root} holds no scans, only files such as {_first_example(others)}")
        self._counts = np.array([file.frames for file in files])
        self._overstated_frames = {index: file.stated_frames for index, file in enumerate(files) if file.stated_frames}
        self._patients = dicom_studies.patients([file.origin for file in files])
        super().__init__(root, [file.origin.name for file in files], settings)
        self._add_notices_and_corrections(files, others)

    def _add_notices_and_corrections(self, files: Sequence[_FileInfo], others: dict[str, str]) -> None:
        empty = np.flatnonzero(self._counts == 0)
        if len(empty):
            self.notices.append(f"{len(empty)} files of {self.root} hold no image, such as {self.names[empty[0]]}")
        if others:
            example = _first_example(others)
            self.notices.append(f"{self.root} leaves out {len(others):,} files that are no scans, such as {example}")
            self.corrections.append("its DICOM segmentations, doses or screen captures were taken for scans")
        self.corrections += sorted(set().union(*(file.corrections for file in files)))
        if _were_grouped_otherwise(files, self._patients):
            self.corrections.append("its anonymised DICOM files were not grouped by their study and series")

    def open(self, path: Path) -> Any:
        return Header(read_dataset(path))

    def inspect_file(self, file_index: int) -> int:
        return int(self._counts[file_index])

    def read(self, file_index: int, item: int) -> np.ndarray:
        from pydicom.pixels import pixel_array

        if file_index in self._overstated_frames:
            raise UnreadableImage(f"it is too short for its NumberOfFrames, {self._overstated_frames[file_index]:,}")
        path = self.path(file_index)
        is_single = self._counts[file_index] == 1
        # A small file is parsed together with its pixels, because parsing takes longer than decoding.
        is_small = is_single and path.stat().st_size <= _SMALL_FILE_BYTES
        header = Header(read_dataset(path, with_pixels=True)) if is_small else self.handle(file_index)
        frame = FrameDisplay(header, item, self.settings.scans.window)
        shape = frame.display_shape()
        check_pixels(*shape, 1, self.settings.max_pixels)

        syntax = header.dataset.file_meta.TransferSyntaxUID
        if is_small:
            stored = pixel_array(header.dataset, index=item, raw=frame.is_deep_ybr())
        elif is_single or syntax.is_deflated:
            stored = pixel_array(read_dataset(path, with_pixels=True), index=item, raw=frame.is_deep_ybr())
        else:
            stored = pixel_array(path, index=item, raw=frame.is_deep_ybr(), transfer_syntax_uid=syntax)
        return resize_array(frame.render(stored), shape, Image.Resampling.BILINEAR)

    def column_names(self) -> list[str]:
        return ["patient", *super().column_names()]

    def column(self, name: str) -> Column:
        from pydicom.datadict import tag_for_keyword

        if name == "patient":
            return self.by_file(self._patients)
        if tag_for_keyword(name):
            return self.by_file(self._tag_text(file_index, name) for file_index in range(len(self.names)))
        return super().column(name)

    def _tag_text(self, file_index: int, keyword: str) -> str:
        """Return an element's value as text, which is empty if the element is absent or the header damaged."""
        try:
            value = self.handle(file_index).get(keyword)
            return "" if value is None else str(value)
        except damage_errors():
            return ""


def _inspect(root: Path, name: str, window: Sequence[float] | None) -> _FileInfo:
    path = root / name
    origin = DicomOrigin(name)
    try:
        header = Header(read_dataset(path))
        origin = dicom_studies.origin_of(header, name)
        return _inspect_header(header, path, origin, window)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # on a damaged header, pydicom raises almost any type
        if isinstance(error, OSError) and error.errno:
            raise DataOutage(f"cannot read {path}; when it is back, run the same command") from error
        return _FileInfo(origin)


def _inspect_header(header: Header, path: Path, origin: DicomOrigin, window: Sequence[float] | None) -> _FileInfo:
    if header.get("SOPClassUID") == dicom_studies.SLIDE_CLASS:
        raise UserError(f"{path} is part of a whole slide, among scans; give a folder or pattern of one kind")
    if not header.has("Rows"):
        return _FileInfo(origin, frames=0)
    if other_object := dicom_studies.other_object(header):
        return _FileInfo(origin, frames=0, other_object=other_object)
    check_decoder(header, path)
    count = int(header.get("NumberOfFrames") or 1)
    if count < 1 or (count > 1 and not holds_frames(header, path, count)):
        return _FileInfo(origin, stated_frames=count, corrections=("frames that its DICOM files lack were counted",))
    corrections = []
    if header.dataset.is_bare:
        corrections.append("its DICOM files without a preamble were not read")
    with suppress(*damage_errors()):  # damage is reported when each frame is read
        corrections += FrameDisplay(header, 0, window).corrections()
    return _FileInfo(origin, count, corrections=tuple(corrections))


def _other_objects(files: Sequence[_FileInfo]) -> dict[str, str]:
    """Return a description of each file that has pixels but is not a scan, by the file's name."""
    others = {file.origin.name: file.other_object for file in files if file.other_object}
    captures = dicom_studies.captures_beside_scans([file.origin for file in files if file.frames])
    return others | dict.fromkeys(sorted(captures), "a secondary capture")


def _first_example(others: dict[str, str]) -> str:
    name, description = next(iter(others.items()))
    return f"{name}, which is {description}"


def _were_grouped_otherwise(files: Sequence[_FileInfo], patients: Sequence[str]) -> bool:
    """Earlier releases grouped files by the patient id as it stood, or else by the study, or else by the file."""
    former = [file.origin.patient or file.origin.study or file.origin.name for file in files]
    pairs = set(zip(former, patients, strict=True))
    return len(pairs) != len(set(former)) or len(pairs) != len(set(patients))
