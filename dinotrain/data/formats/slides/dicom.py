"""Groups DICOM files into slides. A slide is a series of files: its levels, its label and its overview."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.data.formats.containers import library
from dinotrain.data.formats.kinds import is_dicom_slide
from dinotrain.data.formats.scans.dicom_files import Header, damage_errors
from dinotrain.data.formats.scans.dicom_studies import DicomOrigin, origin_of
from dinotrain.errors import UserError

_LAST_TAG = 0x0048_0007  # Total Pixel Matrix Rows; the position of every tile may follow


class DicomSlide(NamedTuple):
    origin: DicomOrigin  # its name is that of the finest level among the given files
    files: list[Path]


class _SlideFile(NamedTuple):
    path: Path
    origin: DicomOrigin
    width: int  # 0 unless the file is a level


def dicom_slides(root: Path, names: Sequence[str]) -> dict[str, DicomSlide]:
    """Return the slides by name. Given any one file, OpenSlide opens all files of that series in the same folder."""
    given = {root / name: name for name in names}
    slides = {}
    for folder in dict.fromkeys(path.parent for path in given):
        for members in _series_in(folder):
            levels = [member for member in members if member.width and member.path in given]
            if levels:
                finest = max(levels, key=lambda member: member.width)
                name = given[finest.path]
                slides[name] = DicomSlide(finest.origin._replace(name=name), [member.path for member in members])
    return slides


def _series_in(folder: Path) -> list[list[_SlideFile]]:
    series = defaultdict(list)
    for path in filter(is_dicom_slide, sorted(folder.iterdir())):
        member = _read_header(path)
        series[member.origin.series].append(member)
    return list(series.values())


def _read_header(path: Path) -> _SlideFile:
    def is_beyond(tag: int, *_: Any) -> bool:
        return tag > _LAST_TAG

    filereader = library("pydicom.filereader", "dicom")
    failures: tuple[type[Exception], ...] = (OSError, *damage_errors())
    try:
        with path.open("rb") as file:
            header = Header(filereader.read_partial(file, is_beyond))
        is_level = "VOLUME" in (header.get("ImageType") or ())
        width = int(header.get("TotalPixelMatrixColumns")) if is_level else 0
        if not header.has("SeriesInstanceUID"):
            raise ValueError("it names no series")
        return _SlideFile(path, origin_of(header, path.name), width)
    except failures as error:
        raise UserError(f"cannot read {path}: {error}") from error
