"""Checks that a source's GeoTIFFs, whether whole images or scenes, can be read together."""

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
from dinotrain.data.formats.kinds import TIFF_SUFFIXES
from dinotrain.data.local_files import opened
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.errors import UserError

SCALE_IGNORED = "their GeoTIFF scale and offset were ignored"
_NO_DIGITS = str.maketrans("", "", "0123456789")
_FILES_SAMPLED = 8  # to find out whether a source has GeoTIFFs at all
_FILES_COMPARED = 2048
_FILES_SAMPLED_OF_MANY = 256


class GeoTiffHeader(NamedTuple):
    bands: Bands
    dtype: np.dtype
    has_mask: bool
    needs_conversion: bool

    @property
    def unit(self) -> str:
        """Name the scale of the decoded values. Only small integers are divided by their type's maximum."""
        if self.bands.palette is not None or self.needs_conversion or self.bands.bits < 8:
            return "uint8"
        if self.bands.is_scaled or self.dtype.kind == "f" or self.dtype.itemsize > 2:
            return "floats or scaled values"
        return self.dtype.name


def read_header(file: Path | BinaryIO) -> GeoTiffHeader:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        return GeoTiffHeader(
            bands_of(page), np.dtype(page.dtype), find_mask_page(tiff) is not None, needs_conversion(page)
        )


def refuse_mixed_types(examples: Mapping[str, str]) -> None:
    """Refuse files whose values are on different scales. `examples` has one file for each `GeoTiffHeader.unit`."""
    if len(examples) > 1:
        (first_unit, first), (second_unit, second), *_ = examples.items()
        raise UserError(
            f"{first} holds {first_unit} and {second} holds {second_unit}, so the same number would give different "
            "pixels. State each file's scale, as with `gdal_edit -scale 0.0001`, or name files of one type in data.path"
        )


def check_whole_geotiffs(source: Source) -> None:
    """Check a folder, a list or shards whose images are read whole.

    For TIFFs that are not GeoTIFFs this costs a few headers, and for other formats nothing.
    """
    sample = evenly_spaced(len(source), _FILES_SAMPLED)
    if not any(header.bands.is_geotiff or header.has_mask for _, header in _headers(source, sample)):
        return
    examples: dict[str, str] = {}
    corrections: set[str] = set()
    for index, header in _headers(source, _files_to_compare(source) if source.has_files else sample):
        if header.bands.is_geotiff:
            examples.setdefault(header.unit, source.locate(index))
        if path := source.file(index):
            _refuse_sidecars(path, header.bands)
        corrections.update(_corrections(header))
    refuse_mixed_types(examples)
    source.corrections = [*source.corrections, *sorted(corrections)]


def _files_to_compare(source: Source) -> list[int]:
    """Return all files, or if there are many, an even sample plus one file of each naming pattern.

    Files of another product lie in another folder or have other letters in their names.
    """
    if len(source) <= _FILES_COMPARED:
        return list(range(len(source)))
    by_pattern = {key.translate(_NO_DIGITS): index for index, key in enumerate(source.keys())}
    examples = list(by_pattern.values())
    chosen = {examples[index] for index in evenly_spaced(len(examples), _FILES_COMPARED)}
    chosen.update(evenly_spaced(len(source), _FILES_SAMPLED_OF_MANY))
    return sorted(chosen)


def _headers(source: Source, indices: list[int]) -> Iterator[tuple[int, GeoTiffHeader]]:
    if not source.has_files and not source.key(0).lower().endswith(TIFF_SUFFIXES):  # in shards, each key costs a read
        return
    for index in indices:
        if not source.key(index).lower().endswith(TIFF_SUFFIXES):
            continue
        try:
            with _open_image(source, index) as file:
                header = read_header(file)
        except Exception:  # damage raises almost any type, and is reported when the image is read
            continue
        yield index, header


@contextmanager
def _open_image(source: Source, index: int) -> Iterator[BinaryIO]:
    path = source.file(index)
    if path is None:
        yield io.BytesIO(source.fetch(index))
        return
    with opened(path), Path(path).open("rb") as file:  # `opened` refuses a FIFO, on which `open` would block
        yield file


def _corrections(header: GeoTiffHeader) -> Iterator[str]:
    """Say how earlier releases misread a file with this header."""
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
    """Refuse a GeoTIFF whose pixels depend on a sidecar, because a whole image is decoded from one file."""
    mask = Path(f"{path}.msk")
    sidecar = Path(f"{path}.aux.xml")
    if mask.exists():
        problem = f"{mask} holds the mask"
    elif sidecar.exists() and _states_more(sidecar, bands):
        problem = f"{sidecar} holds the scale, offset or no-data value"
    else:
        return
    raise UserError(
        f"{problem} of the image beside it, and is read only for tiles. Set data.tiles.size, or copy each image with "
        "`gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES`, which puts that into the file"
    )


def _states_more(sidecar: Path, bands: Bands) -> bool:
    """Return whether a GDAL sidecar changes the scale, offset or no-data value. Most hold only statistics."""
    try:
        elements = ElementTree.parse(sidecar).iter("PAMRasterBand")
        for element, scale, offset in zip(elements, bands.scales, bands.offsets, strict=False):
            for name, in_tiff in (("Scale", scale), ("Offset", offset), ("NoDataValue", bands.nodata)):
                stated = float(element.findtext(name, "nan"))
                if not math.isnan(stated) and (in_tiff is None or not math.isclose(stated, in_tiff, rel_tol=1e-5)):
                    return True
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"cannot read {sidecar}: {error}") from error
    return False
