"""Applies what a TIFF's header says about its values: scale, no-data, alpha, palette and bit depth.

Whole images and the tiles of scenes both get their pixels from `interpret`.
"""

import math
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from dinotrain.data.decode.pixels import Stored
from dinotrain.errors import UnreadableImage

# An item of GDAL's metadata. It marks a tile that must be decoded even if it holds only no-data.
KEEP_EMPTY = "DINOTRAIN_KEEP_EMPTY"

# Numbers of TIFF tags.
GDAL_METADATA = 42112
GDAL_NODATA = 42113
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, GDAL_METADATA)  # pixel scale, tie points, transformation, keys

# Values of the tag PhotometricInterpretation.
_WHITE_IS_0 = 0
_PALETTE = 3
_COLOUR_SPACES = (2, 3, 5, 6, 8)  # RGB, palette, CMYK, YCbCr, CIELAB

_ASSOCIATED_ALPHA = 1  # the value of the tag ExtraSamples for premultiplied alpha
_HUGE = 1e30


class Bands(NamedTuple):
    """What a header states about an image's bands."""

    scales: tuple[float, ...]  # for each band, or one for all
    offsets: tuple[float, ...]
    nodata: float | None
    is_geotiff: bool = True  # in any other TIFF, neither alpha nor no-data changes an 8-bit picture
    is_grey: bool = True
    is_inverted: bool = False
    bits: int = 8
    palette: np.ndarray | None = None  # [values, 4]
    alpha: int | None = None  # the alpha band's index, from 0
    is_premultiplied: bool = False
    may_be_empty: bool = False  # whether an image with only no-data is still readable

    @property
    def is_scaled(self) -> bool:
        return any(scale != 1 for scale in self.scales) or any(self.offsets)


def is_grey(page: Any) -> bool:
    return page.photometric not in _COLOUR_SPACES


def holds_plain_pixels(page: Any) -> bool:
    """Return whether the page's stored values are already its pixels, so that there is nothing to interpret."""
    if page.photometric in (_WHITE_IS_0, _PALETTE) or page.bitspersample not in (8, 16, 32, 64):
        return False
    return not (any(page.extrasamples) or GDAL_METADATA in page.tags or GDAL_NODATA in page.tags)


def bands_of(page: Any) -> Bands:
    """Read the header of a tifffile page."""
    count = page.samplesperpixel
    items = _gdal_items(page)
    sample_kinds = [0] * (count - len(page.extrasamples)) + list(page.extrasamples)
    alpha = _alpha_band(sample_kinds, _texts_by_band(items, "colorinterp", count))
    scales = _texts_by_band(items, "scale", count)
    offsets = _texts_by_band(items, "offset", count)
    return Bands(
        is_geotiff=any(tag in page.tags for tag in _GEOTIFF_TAGS),
        is_grey=is_grey(page),
        is_inverted=page.photometric == _WHITE_IS_0,
        bits=page.bitspersample if isinstance(page.bitspersample, int) else 8,
        palette=_palette(page),
        alpha=alpha,
        is_premultiplied=alpha is not None and sample_kinds[alpha] == _ASSOCIATED_ALPHA,
        nodata=_nodata(page),
        scales=tuple(float(scales.get(band, 1)) for band in range(count)),
        offsets=tuple(float(offsets.get(band, 0)) for band in range(count)),
        may_be_empty=any(item.get("name") == KEEP_EMPTY for item in items),
    )


def interpret(values: np.ndarray, bands: Bands, channels: int, mask: np.ndarray | None = None) -> Stored:
    """Turn stored `values` [H, W, C] into pixels. The file's `mask`, [H, W] or [H, W, C], is 0 where data is missing.

    GDAL calls the fourth of four 8-bit bands alpha, even if it is near infrared. So for a network that has as many
    `channels` as the file has bands, alpha is a band like any other.
    """
    count = values.shape[2]
    alpha = bands.alpha
    if channels == count and alpha != count - 1:
        alpha = None
    is_missing = _find_missing(values, bands, mask, hiding_band=None if channels == count else alpha)
    if bands.palette is not None:
        colours = bands.palette[values[..., 0].astype(np.uint16, copy=False)]
        if is_missing is not None:
            colours[..., :3] = _fill_missing(colours[..., :3], is_missing[..., :1], bands, None)
        return Stored(colours, ".tif", ends_in_alpha=True)

    if bands.is_scaled:
        values = _apply_scale(values, bands)
    elif bands.bits < 8:
        values = (values * (255 / (2**bands.bits - 1))).round().astype(np.uint8)
    if bands.is_premultiplied and alpha == count - 1 and _is_picture(values, bands):
        values = _unpremultiply(values)
    if is_missing is not None:
        values = _fill_missing(values, is_missing, bands, alpha)
    if bands.is_inverted and values.dtype.kind == "u":
        values = ~values
    if alpha is not None and alpha != count - 1:
        alpha_last = [*range(alpha), *range(alpha + 1, count), alpha]
        values = values[..., alpha_last]
    return Stored(values, ".tif", ends_in_alpha=alpha is not None, starts_with_rgb=not bands.is_grey)


def as_target(values: np.ndarray, bands: Bands) -> Stored:
    """Interpret a map of classes or depths. A mean or a palette's colour would be a wrong label, so neither is used."""
    is_missing = is_nodata(values, bands.nodata)
    if bands.is_scaled:
        values = _apply_scale(values, bands)
    if is_missing is not None and values.dtype.kind == "f":
        values = np.where(is_missing, np.nan, values)
    return Stored(values, ".tif", ends_in_alpha=bands.alpha == values.shape[2] - 1)


def is_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray | None:
    """Return where `values` equal the no-data value, or None if there is no such value."""
    if nodata is None:
        return None
    if math.isnan(nodata):
        return np.isnan(values)
    if _HUGE < abs(nodata) < math.inf:  # this is a type's extreme value, which the tag's text has often rounded
        return np.isclose(values, np.float64(nodata), rtol=1e-5, atol=0)
    if values.dtype.kind in "iu" and nodata.is_integer():
        return values == int(nodata)
    return values == nodata


def _find_missing(
    values: np.ndarray, bands: Bands, mask: np.ndarray | None, hiding_band: int | None
) -> np.ndarray | None:
    """Combine no-data, the mask and transparency. `hiding_band` is the alpha band, unless it counts as data."""
    is_missing = None
    is_picture = bands.palette is not None or _is_picture(values, bands)
    if bands.is_geotiff or not is_picture:
        is_missing = is_nodata(values, bands.nodata)
    if mask is not None:
        is_missing = _either(is_missing, np.atleast_3d(mask) == 0)
    if hiding_band is not None and bands.is_geotiff:
        is_missing = _either(is_missing, values[..., hiding_band, None] == 0)
        is_missing = is_missing & (np.arange(values.shape[2]) != hiding_band)
    return is_missing


def _is_picture(values: np.ndarray, bands: Bands) -> bool:
    """Return whether this is an ordinary 8-bit grey or RGB picture, with or without alpha."""
    colours = values.shape[2] - (bands.alpha is not None)
    return values.dtype in (np.uint8, bool) and colours == (1 if bands.is_grey else 3)


def _either(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else first | second


def _apply_scale(values: np.ndarray, bands: Bands) -> np.ndarray:
    with np.errstate(over="ignore"):  # no-data values may overflow
        scaled = values.astype(np.float32)
        scaled *= np.array(bands.scales, np.float32)
        scaled += np.array(bands.offsets, np.float32)
    return scaled


def _unpremultiply(values: np.ndarray) -> np.ndarray:
    mode = "La" if values.shape[2] == 2 else "RGBa"
    values = np.array(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert(mode.upper()))
    values[values[..., -1] == 0] = 0
    return values


def _fill_missing(values: np.ndarray, is_missing: np.ndarray, bands: Bands, alpha: int | None) -> np.ndarray:
    """Fill gaps with each band's mean, since values such as -9999 would swamp the rest. An empty band becomes 0."""
    if not is_missing.any():
        return values
    planes = np.ascontiguousarray(values.transpose(2, 0, 1))
    is_missing = np.broadcast_to(is_missing, values.shape).transpose(2, 0, 1)
    if planes.dtype.kind == "f":
        is_missing = is_missing | ~np.isfinite(planes)
    is_empty = all(plane.all() for band, plane in enumerate(is_missing) if band != alpha)
    if is_empty and not bands.may_be_empty:
        raise UnreadableImage("it holds no value, only no-data")
    means = np.ma.array(planes, mask=is_missing).mean((1, 2), keepdims=True).filled(0)
    return np.where(is_missing, means.astype(planes.dtype), planes).transpose(1, 2, 0)


def _gdal_items(page: Any) -> list[ElementTree.Element]:
    """Return the items of GDAL's default metadata domain. Other domains hold users' notes."""
    text = page.tags.valueof(GDAL_METADATA)
    if not text or not ("role=" in text or KEEP_EMPTY in text):  # most hold only statistics
        return []
    return [item for item in ElementTree.fromstring(text).iter("Item") if not item.get("domain")]


def _texts_by_band(items: list[ElementTree.Element], role: str, count: int) -> dict[int, str]:
    """Return what GDAL's metadata states in one role, such as "scale", for each of `count` bands that has it."""
    texts = {}
    for item in items:
        band = int(item.get("sample", count))
        if band < count and item.text and item.get("role") == role:
            texts[band] = item.text
    return texts


def _alpha_band(sample_kinds: list[int], colour_roles: dict[int, str]) -> int | None:
    """Return the last alpha band. A band's role in GDAL's metadata overrides its kind in the tag ExtraSamples."""
    if len(sample_kinds) == 1:
        return None
    for band in reversed(range(len(sample_kinds))):
        is_alpha = colour_roles[band].lower() == "alpha" if band in colour_roles else sample_kinds[band] != 0
        if is_alpha:
            return band
    return None


def _palette(page: Any) -> np.ndarray | None:
    if page.photometric != _PALETTE:
        return None
    rgb = (page.colormap.T >> 8).astype(np.uint8)
    return np.pad(rgb, ((0, 0), (0, 1)), constant_values=255)  # add an opaque alpha


def _nodata(page: Any) -> float | None:
    """Parse GDAL's no-data tag, whose text may not be a number at all."""
    try:
        return float(page.tags.valueof(GDAL_NODATA, "").replace(",", "."))
    except (ValueError, AttributeError):
        return None
