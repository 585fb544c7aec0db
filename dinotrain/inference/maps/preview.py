"""Draws the first band of a map with one pixel for each tile as a PNG, with a legend below it."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dinotrain.inference.maps.layer import MapLayer
from dinotrain.utils.files import replacing

_SIDE = 512  # a smaller map is enlarged by a whole factor, to at most this many pixels
_LEGEND_WIDTH = 256
_LINE_HEIGHT = 16
_MAX_LEGEND_CLASSES = 20
_GOLDEN_ANGLE = 137.5  # hues that are this many degrees apart stay distinct for many classes
_HEAT_COLOURS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])

_Legend = list[tuple[np.ndarray, str]]  # colours with their meanings


def write_preview(path: Path, values: np.ndarray, layer: MapLayer) -> None:
    """`values` is [rows, columns]. The picture is transparent where they are NaN."""
    is_predicted = np.isfinite(values)
    predicted = values[is_predicted]
    pixels = np.zeros((*values.shape, 4), np.uint8)
    legend: _Legend = []
    if len(predicted):
        if layer.classes:
            colours, legend = _class_colours(predicted.astype(int), layer.classes)
        else:
            colours, legend = _heat_colours(predicted, layer.bands[0])
        pixels[is_predicted, :3] = colours
        pixels[is_predicted, 3] = 255
    zoom = max(_SIDE // max(values.shape), 1)
    picture = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    with replacing(path) as file:
        _with_legend(picture, legend).save(file, "PNG")


def _class_colours(labels: np.ndarray, classes: Sequence[str]) -> tuple[np.ndarray, _Legend]:
    """A class has the same colour on every map. The legend lists the commonest classes of this one."""
    hues = np.arange(len(classes)) * _GOLDEN_ANGLE % 360 / 360
    palette = (255 * np.array([colorsys.hls_to_rgb(hue, 0.5, 0.7) for hue in hues])).astype(np.uint8)
    present, counts = np.unique(labels, return_counts=True)
    commonest = present[np.argsort(-counts, kind="stable")[:_MAX_LEGEND_CLASSES]]
    return palette[labels], [(palette[label], classes[label]) for label in commonest]


def _heat_colours(values: np.ndarray, band: str) -> tuple[np.ndarray, _Legend]:
    """The colours span this map's own range."""
    low = values.min()
    high = values.max()
    stops = np.linspace(low, high, len(_HEAT_COLOURS))
    colours = np.stack([np.interp(values, stops, channel) for channel in _HEAT_COLOURS.T], axis=1)
    legend = [(colour, f"{band} = {stop:.4g}") for colour, stop in zip(_HEAT_COLOURS, stops, strict=True)]
    return colours, legend if low < high else legend[-1:]


def _with_legend(picture: Image.Image, legend: _Legend) -> Image.Image:
    page = Image.new("RGBA", (max(picture.width, _LEGEND_WIDTH), picture.height + len(legend) * _LINE_HEIGHT))
    page.paste(picture)
    draw = ImageDraw.Draw(page)
    for line, (colour, meaning) in enumerate(legend):
        top = picture.height + line * _LINE_HEIGHT
        draw.rectangle((0, top, page.width, top + _LINE_HEIGHT), "white")
        draw.rectangle((3, top + 3, _LINE_HEIGHT - 3, top + _LINE_HEIGHT - 3), tuple(colour.tolist()))
        text = ascii(meaning)[1:-1]  # Pillow's own font has little more than ASCII
        draw.text((_LINE_HEIGHT + 2, top + 2), text, "black")
    return page
