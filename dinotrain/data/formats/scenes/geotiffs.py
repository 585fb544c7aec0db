"""Checks the headers of a source's GeoTIFFs against each other, for whole images and for scenes alike."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dinotrain.data.decode.bands import Bands, bands_of
from dinotrain.data.decode.tiff import find_mask_page, needs_conversion
from dinotrain.data.reach import opened
from dinotrain.data.sources.base import Source, spread
from dinotrain.errors import UserError

SCALE_IGNORED = "their GeoTIFF scale and offset were ignored"
_NO_DIGITS = str.maketrans("", "", "0123456789")
_TIFFS = (".tif", ".tiff", ".btf", ".tf8")
_FIRST_LOOK, _FILES_COMPARED, _SPREAD_AMONG_MANY = 8, 2048, 256


class Header(NamedTuple):
    bands: Bands
    dtype: np.dtype
    has_mask: bool
    needs_conversion: bool

    @property
    def unit(self) -> str:
        """Small integers are divided by their type's largest value. All other numbers stay as they are."""
        if self.bands.palette is not None or self.needs_conversion or self.bands.bits < 8:
            return "uint8"
        if self.bands.is_scaled or self.dtype.kind == "f" or self.dtype.itemsize > 2:
            return "floats or scaled values"
        return self.dtype.name


def read_header(file: Path | BinaryIO) -> Header:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        return Header(bands_of(page), np.dtype(page.dtype), find_mask_page(tiff) is not None, needs_conversion(page))


def refuse_mixed_types(examples: Mapping[str, str]) -> None:
    """`examples` has a file for each `Header.unit`."""
    if len(examples) > 1:
        (first_unit, first), (second_unit, second), *_ = examples.items()
        raise UserError(
            f"{first} holds {first_unit} and {second} holds {second_unit}, so the same number would give different "
            "pixels. State each file's scale, as with `gdal_edit -scale 0.0001`, or name files of one type in data.path"
        )


def check_whole_geotiffs(source: Source) -> None:
    """Of a folder, a list or shards. Other TIFFs cost a few headers, and other formats none."""
    first_look = spread(len(source), _FIRST_LOOK)
    if not any(header.bands.is_geotiff or header.has_mask for _, header in _headers(source, first_look)):
        return
    examples: dict[str, str] = {}
    corrections: set[str] = set()
    for index, header in _headers(source, _to_compare(source) if source.has_files else first_look):
        if header.bands.is_geotiff:
            examples.setdefault(header.unit, source.locate(index))
        if path := source.file(index):
            _refuse_sidecars(path, header.bands)
        corrections.update(_corrections(header))
    refuse_mixed_types(examples)
    source.corrections = [*source.corrections, *sorted(corrections)]


def _to_compare(source: Source) -> list[int]:
    """All, or of many files some, and one of each sort. Another product has another folder or other letters."""
    if len(source) <= _FILES_COMPARED:
        return list(range(len(source)))
    by_sort = {key.translate(_NO_DIGITS): index for index, key in enumerate(source.keys())}
    sorts = list(by_sort.values())
    some = [sorts[place] for place in spread(len(sorts), _FILES_COMPARED)]
    return sorted({*some, *spread(len(source), _SPREAD_AMONG_MANY)})


def _headers(source: Source, indices: list[int]) -> Iterator[tuple[int, Header]]:
    if not source.has_files and not source.key(0).lower().endswith(_TIFFS):  # in shards, each key costs a read
        return
    for index in indices:
        if not source.key(index).lower().endswith(_TIFFS):
            continue
        try:
            with _file_of(source, index) as file:
                header = read_header(file)
        except Exception:  # of almost any type; reading the image will name it
            continue
        yield index, header


@contextmanager
def _file_of(source: Source, index: int) -> Iterator[BinaryIO]:
    path = source.file(index)
    if path is None:
        yield io.BytesIO(source.fetch(index))
        return
    with opened(path), Path(path).open("rb") as file:  # the first refuses a FIFO
        yield file


def _corrections(header: Header) -> Iterator[str]:
    bands = header.bands
    if bands.is_scaled:
        yield SCALE_IGNORED
    if header.has_mask:
        yield "the masks within their TIFFs were ignored"
    if bands.is_geotiff and bands.alpha is not None:
        yield "their GeoTIFF alpha band hid no pixels"
    is_picture = header.unit == "uint8" and len(bands.scales) == (1 if bands.is_grey else 3)
    if bands.is_geotiff and bands.nodata is not None and (is_picture or bands.palette is not None):
        yield "the no-data value of their 8-bit GeoTIFFs was ignored"


def _refuse_sidecars(path: str, bands: Bands) -> None:
    """A whole image is the bytes of one file, in a pack too."""
    mask = Path(f"{path}.msk")
    notes = Path(f"{path}.aux.xml")
    if mask.exists():
        problem = f"{mask} holds the mask"
    elif notes.exists() and _states_more(notes, bands):
        problem = f"{notes} holds the scale, offset or no-data value"
    else:
        return
    raise UserError(
        f"{problem} of the image beside it, and is read only for tiles. Set data.tiles.size, or copy each image with "
        "`gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES`, which puts that into the file"
    )


def _states_more(notes: Path, bands: Bands) -> bool:
    """Most of GDAL's sidecars hold only statistics."""
    try:
        elements = ElementTree.parse(notes).iter("PAMRasterBand")
        for element, scale, offset in zip(elements, bands.scales, bands.offsets, strict=False):
            for name, own in (("Scale", scale), ("Offset", offset), ("NoDataValue", bands.nodata)):
                stated = float(element.findtext(name, "nan"))
                if not math.isnan(stated) and (own is None or not math.isclose(stated, own, rel_tol=1e-5)):
                    return True
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"cannot read {notes}: {error}") from error
    return False
