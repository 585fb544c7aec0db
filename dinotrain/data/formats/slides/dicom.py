"""A DICOM slide is a series of files: its levels, and pictures of its label and of the whole glass."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.data.formats.containers import library
from dinotrain.data.formats.scans.dicom_files import Header, damage
from dinotrain.data.formats.scans.dicom_studies import Origin, origin_of
from dinotrain.data.formats.signatures import is_dicom_slide
from dinotrain.errors import UserError

_LAST_TAG = 0x0048_0007  # Total Pixel Matrix Rows; the position of every tile may follow


class DicomSlide(NamedTuple):
    origin: Origin  # named after its finest level among the files that were given
    files: list[Path]


class _Part(NamedTuple):
    path: Path
    origin: Origin
    width: int  # 0 unless it is a level


def dicom_slides(root: Path, names: Sequence[str]) -> dict[str, DicomSlide]:
    """By name. Given any one file, OpenSlide opens those of the same series in its folder."""
    given = {root / name: name for name in names}
    slides = {}
    for folder in dict.fromkeys(path.parent for path in given):
        for parts in _series_in(folder):
            levels = [part for part in parts if part.width and part.path in given]
            if levels:
                finest = max(levels, key=lambda part: part.width)
                name = given[finest.path]
                slides[name] = DicomSlide(finest.origin._replace(name=name), [part.path for part in parts])
    return slides


def _series_in(folder: Path) -> list[list[_Part]]:
    series = defaultdict(list)
    for path in filter(is_dicom_slide, sorted(folder.iterdir())):
        part = _part(path)
        series[part.origin.series].append(part)
    return list(series.values())


def _part(path: Path) -> _Part:
    def is_beyond(tag: int, *_: Any) -> bool:
        return tag > _LAST_TAG

    filereader = library("pydicom.filereader", "dicom")
    failures: tuple[type[Exception], ...] = (OSError, *damage())
    try:
        with path.open("rb") as file:
            header = Header(filereader.read_partial(file, is_beyond))
        is_level = "VOLUME" in (header.get("ImageType") or ())
        width = int(header.get("TotalPixelMatrixColumns")) if is_level else 0
        if not header.has("SeriesInstanceUID"):
            raise ValueError("it names no series")
        return _Part(path, origin_of(header, path.name), width)
    except failures as error:
        raise UserError(f"cannot read {path}: {error}") from error
