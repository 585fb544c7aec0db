"""DICOM files, with each frame of a scan as an image."""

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
from dinotrain.data.formats.scans.dicom_files import Header, check_decoder, damage, holds_frames, read_dataset
from dinotrain.data.formats.scans.dicom_pixels import Frame
from dinotrain.data.formats.scans.dicom_studies import Origin
from dinotrain.data.formats.scans.display import check_window, resized
from dinotrain.data.metadata.columns import Column
from dinotrain.errors import DataOutage, UnreadableImage, UserError

_SMALL_FILE_BYTES = 64 << 20


class _File(NamedTuple):
    origin: Origin
    frames: int = 1  # a damaged file counts as one image, which reading names as unreadable
    other_object: str | None = None  # what it is, if it has pixels and is no scan
    false_count: int | None = None  # the frames that it claims, if it cannot hold them
    corrections: tuple[str, ...] = ()


class Dicoms(Containers):
    """Any tag of the header, such as `Modality`, is a column."""

    SECTION, group_column = "scans", "patient"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        library("pydicom", "dicom")
        check_window(settings)
        if settings.scans.plane:
            raise UserError("data.scans.plane is for NIfTI; DICOM frames are read as they lie")
        files = [_inspected(root, name, settings.scans.window) for name in names]
        others = _other_objects(files)
        files = [file for file in files if file.origin.name not in others]
        example = "{}, which is {}".format(*next(iter(others.items()))) if others else ""
        if others and not any(file.frames for file in files):
            raise UserError(f"{root} holds no scans, only files such as {example}")
        self._counts = np.array([file.frames for file in files])
        self._false_counts = {number: file.false_count for number, file in enumerate(files) if file.false_count}
        self._patients = dicom_studies.patients([file.origin for file in files])
        super().__init__(root, [file.origin.name for file in files], settings)

        if (empty := np.flatnonzero(self._counts == 0)).size:
            self.notices.append(f"{len(empty)} files of {root} hold no image, such as {self.names[empty[0]]}")
        if others:
            self.notices.append(f"{root} leaves out {len(others):,} files that are no scans, such as {example}")
            self.corrections.append("its DICOM segmentations, doses or screen captures were taken for scans")
        self.corrections += sorted({correction for file in files for correction in file.corrections})
        if _were_grouped_otherwise(files, self._patients):
            self.corrections.append("its anonymised DICOM files were not grouped by their study and series")

    def open(self, path: Path) -> Any:
        return Header(read_dataset(path))

    def survey(self, number: int) -> int:
        return int(self._counts[number])

    def read(self, number: int, item: int) -> np.ndarray:
        """A small file of one frame is parsed once, since that takes longer than its pixels."""
        from pydicom.pixels import pixel_array

        if number in self._false_counts:
            raise UnreadableImage(f"it is too short for its NumberOfFrames, {self._false_counts[number]:,}")
        path = self.path(number)
        is_single = self._counts[number] == 1
        is_small = is_single and path.stat().st_size <= _SMALL_FILE_BYTES
        header = Header(read_dataset(path, with_pixels=True)) if is_small else self.handle(number)
        frame = Frame(header, item, self.settings.scans.window)
        shape = frame.shown_shape()
        check_pixels(*shape, 1, self.settings.max_pixels)

        syntax = header.dataset.file_meta.TransferSyntaxUID
        if is_small:
            stored = pixel_array(header.dataset, index=item, raw=frame.is_deep_ybr())
        elif is_single or syntax.is_deflated:
            stored = pixel_array(read_dataset(path, with_pixels=True), index=item, raw=frame.is_deep_ybr())
        else:
            stored = pixel_array(path, index=item, raw=frame.is_deep_ybr(), transfer_syntax_uid=syntax)
        return resized(frame.shown(stored), shape, Image.Resampling.BILINEAR)

    def column_names(self) -> list[str]:
        return ["patient", *super().column_names()]

    def column(self, name: str) -> Column:
        from pydicom.datadict import tag_for_keyword

        def value(number: int) -> str:
            with suppress(*damage()):
                return "" if (found := self.handle(number).get(name)) is None else str(found)
            return ""

        if name == "patient":
            return self.by_file(self._patients)
        return self.by_file(map(value, range(len(self.names)))) if tag_for_keyword(name) else super().column(name)


def _inspected(root: Path, name: str, window: Sequence[float] | None) -> _File:
    path = root / name
    origin = Origin(name)
    try:
        header = Header(read_dataset(path))
        origin = dicom_studies.origin_of(header, name)
        return _described(header, path, origin, window)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # on a damaged header, pydicom raises almost any type
        if isinstance(error, OSError) and error.errno:
            raise DataOutage(f"cannot read {path}; when it is back, run the same command") from error
        return _File(origin)


def _described(header: Header, path: Path, origin: Origin, window: Sequence[float] | None) -> _File:
    if header.get("SOPClassUID") == dicom_studies.SLIDE_CLASS:
        raise UserError(f"{path} is part of a whole slide, among scans; give a folder or pattern of one kind")
    if not header.has("Rows"):
        return _File(origin, frames=0)
    if other_object := dicom_studies.other_object(header):
        return _File(origin, frames=0, other_object=other_object)
    check_decoder(header, path)
    count = int(header.get("NumberOfFrames") or 1)
    if count < 1 or (count > 1 and not holds_frames(header, path, count)):
        return _File(origin, false_count=count, corrections=("frames that its DICOM files lack were counted",))
    corrections = []
    if header.dataset.is_bare:
        corrections.append("its DICOM files without a preamble were not read")
    with suppress(*damage()):  # reading names the damage, frame by frame
        corrections += Frame(header, 0, window).corrections()
    return _File(origin, count, corrections=tuple(corrections))


def _other_objects(files: Sequence[_File]) -> dict[str, str]:
    """What each file is that has pixels and is no scan."""
    others = {file.origin.name: file.other_object for file in files if file.other_object}
    captures = dicom_studies.captures_beside_scans([file.origin for file in files if file.frames])
    return others | dict.fromkeys(sorted(captures), "a secondary capture")


def _were_grouped_otherwise(files: Sequence[_File], patients: Sequence[str]) -> bool:
    """The releases before this one took the patient's id as it stood, or else the study, or else the file."""
    former = [file.origin.patient or file.origin.study or file.origin.name for file in files]
    pairs = set(zip(former, patients, strict=True))
    return len(pairs) != len(set(former)) or len(pairs) != len(set(patients))
