"""What a TIFF's numbers mean. Whole images and the tiles of scenes both get their pixels from `interpret`."""

import math
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from dinotrain.data.decode.pixels import Stored
from dinotrain.errors import UnreadableImage

GDAL_METADATA, GDAL_NODATA = 42112, 42113
KEEP_EMPTY = "DINOTRAIN_KEEP_EMPTY"  # an item of GDAL's metadata, in tiles that were asked for whatever they hold
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, GDAL_METADATA)  # pixel scale, tie points, transformation, keys
_WHITE_IS_0, _PALETTE = 0, 3
_COLOUR_SPACES = (2, 3, 5, 6, 8)  # RGB, palette, CMYK, YCbCr, CIELAB
_ASSOCIATED_ALPHA = 1
_HUGE = 1e30


class Bands(NamedTuple):
    """What a header states. A band's place counts from 0."""

    scales: tuple[float, ...]  # for each band, or one for all
    offsets: tuple[float, ...]
    nodata: float | None
    is_geotiff: bool = True  # in any other TIFF, neither alpha nor no-data changes an 8-bit picture
    is_grey: bool = True
    is_inverted: bool = False
    bits: int = 8
    palette: np.ndarray | None = None  # [values, 4]
    alpha: int | None = None
    is_premultiplied: bool = False
    may_be_empty: bool = False

    @property
    def is_scaled(self) -> bool:
        return any(scale != 1 for scale in self.scales) or any(self.offsets)


def is_grey(page: Any) -> bool:
    return page.photometric not in _COLOUR_SPACES


def is_plain(page: Any) -> bool:
    """Whether its numbers are its pixels, so that there is nothing to interpret."""
    if page.photometric in (_WHITE_IS_0, _PALETTE) or page.bitspersample not in (8, 16, 32, 64):
        return False
    return not (any(page.extrasamples) or GDAL_METADATA in page.tags or GDAL_NODATA in page.tags)


def bands_of(page: Any) -> Bands:
    """From tifffile's page."""
    count = page.samplesperpixel
    scales = [1.0] * count
    offsets = [0.0] * count
    kinds = [0] * (count - len(page.extrasamples)) + list(page.extrasamples)
    alphas = {band for band, kind in enumerate(kinds) if kind}
    may_be_empty = False
    for item in _gdal_items(page):
        may_be_empty |= item.get("name") == KEEP_EMPTY
        band = int(item.get("sample", count))
        if band >= count or not item.text:
            continue
        role = item.get("role")
        if role == "scale":
            scales[band] = float(item.text)
        elif role == "offset":
            offsets[band] = float(item.text)
        elif role == "colorinterp" and item.text.lower() == "alpha":
            alphas.add(band)
        elif role == "colorinterp":
            alphas.discard(band)
    alpha = max(alphas) if alphas and count > 1 else None
    return Bands(
        is_geotiff=any(tag in page.tags for tag in _GEOTIFF_TAGS),
        is_grey=is_grey(page),
        is_inverted=page.photometric == _WHITE_IS_0,
        bits=page.bitspersample if isinstance(page.bitspersample, int) else 8,
        palette=_palette(page),
        alpha=alpha,
        is_premultiplied=alpha is not None and kinds[alpha] == _ASSOCIATED_ALPHA,
        nodata=_nodata(page),
        scales=tuple(scales),
        offsets=tuple(offsets),
        may_be_empty=may_be_empty,
    )


def interpret(values: np.ndarray, bands: Bands, channels: int, mask: np.ndarray | None = None) -> Stored:
    """`values` are [H, W, C] as stored, and the file's `mask` is [H, W] or [H, W, C], with 0 where there is no data.

    GDAL calls the fourth of four 8-bit bands alpha, even if it is near infrared. So for a network that has as many
    `channels` as the file has bands, alpha is a band like any other.
    """
    count = values.shape[2]
    alpha = bands.alpha
    if channels == count and alpha != count - 1:
        alpha = None
    is_picture = bands.palette is not None or _is_picture(values, bands)
    is_missing = None
    if bands.is_geotiff or not is_picture:
        is_missing = is_nodata(values, bands.nodata)
    if mask is not None:
        is_missing = _either(is_missing, np.atleast_3d(mask) == 0)
    if alpha is not None and channels != count and bands.is_geotiff:
        is_missing = _either(is_missing, values[..., alpha, None] == 0)
        is_missing = is_missing & (np.arange(count) != alpha)
    if bands.palette is not None:
        colours = bands.palette[values[..., 0].astype(np.uint16, copy=False)]
        if is_missing is not None:
            colours[..., :3] = _filled(colours[..., :3], is_missing[..., :1], bands, None)
        return Stored(colours, ".tif", ends_in_alpha=True)
    if bands.is_scaled:
        values = _scaled(values, bands)
    elif bands.bits < 8:
        values = (values * (255 / (2**bands.bits - 1))).round().astype(np.uint8)
    if bands.is_premultiplied and alpha == count - 1 and _is_picture(values, bands):
        values = _unmultiplied(values)
    if is_missing is not None:
        values = _filled(values, is_missing, bands, alpha)
    if bands.is_inverted and values.dtype.kind == "u":
        values = ~values
    if alpha is not None and alpha != count - 1:
        values = values[..., [*range(alpha), *range(alpha + 1, count), alpha]]
    return Stored(values, ".tif", alpha is not None, starts_with_rgb=not bands.is_grey)


def as_target(values: np.ndarray, bands: Bands) -> Stored:
    """Of a map of classes or depths, where a mean or a palette's colour would be a wrong answer."""
    is_missing = is_nodata(values, bands.nodata)
    if bands.is_scaled:
        values = _scaled(values, bands)
    if is_missing is not None and values.dtype.kind == "f":
        values = np.where(is_missing, np.nan, values)
    return Stored(values, ".tif", bands.alpha == values.shape[2] - 1)


def is_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray | None:
    if nodata is None:
        return None
    if math.isnan(nodata):
        return np.isnan(values)
    if _HUGE < abs(nodata) < math.inf:  # a type's extreme, which the tag's text has often rounded
        return np.isclose(values, np.float64(nodata), rtol=1e-5, atol=0)
    if values.dtype.kind in "iu" and nodata.is_integer():
        return values == int(nodata)
    return values == nodata


def _is_picture(values: np.ndarray, bands: Bands) -> bool:
    colours = values.shape[2] - (bands.alpha is not None)
    return values.dtype in (np.uint8, bool) and colours == (1 if bands.is_grey else 3)


def _either(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else first | second


def _scaled(values: np.ndarray, bands: Bands) -> np.ndarray:
    with np.errstate(over="ignore"):  # of no-data values
        scaled = values.astype(np.float32)
        scaled *= np.array(bands.scales, np.float32)
        scaled += np.array(bands.offsets, np.float32)
    return scaled


def _unmultiplied(values: np.ndarray) -> np.ndarray:
    mode = "La" if values.shape[2] == 2 else "RGBa"
    values = np.array(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert(mode.upper()))
    values[values[..., -1] == 0] = 0
    return values


def _filled(values: np.ndarray, is_missing: np.ndarray, bands: Bands, alpha: int | None) -> np.ndarray:
    """With each band's mean, since values such as -9999 would swamp the rest. A band without any value becomes 0."""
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
    """Items of other domains are users' notes."""
    text = page.tags.valueof(GDAL_METADATA)
    if not text or not ("role=" in text or KEEP_EMPTY in text):  # most hold only statistics
        return []
    return [item for item in ElementTree.fromstring(text).iter("Item") if not item.get("domain")]


def _palette(page: Any) -> np.ndarray | None:
    if page.photometric != _PALETTE:
        return None
    return np.pad((page.colormap.T >> 8).astype(np.uint8), ((0, 0), (0, 1)), constant_values=255)


def _nodata(page: Any) -> float | None:
    """The tag is text, which may be no number at all."""
    try:
        return float(page.tags.valueof(GDAL_NODATA, "").replace(",", "."))
    except (ValueError, AttributeError):
        return None
