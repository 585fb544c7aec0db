"""How the images lie in an HDF5 or Zarr array: its axes, and its chunks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import ArraysConfig
from dinotrain.data.errors import UnclearData
from dinotrain.data.formats.blocks import MEMORY_BYTES
from dinotrain.data.formats.disk_cache import Block
from dinotrain.errors import UserError

SPECTRAL_NAMES = ("ch", "wavelength", "wavelengths")
_NAMES = {
    "C": ("c", "channel", "channels", "band", "bands", *SPECTRAL_NAMES),
    "H": ("y", "height", "lat", "latitude"),
    "W": ("x", "width", "lon", "longitude"),
    "Z": ("z", "depth", "slice", "slices", "plane", "planes"),
    "T": ("t", "time", "frame", "frames"),
}
_LETTERS = {name: letter for letter, names in _NAMES.items() for name in names}
_COUNTED = "NZT"  # separate images, and the planes of a volume or of a time series
_USUAL_AXES = {3: ("NHW", "HWC", "CHW"), 4: ("NHWC", "NCHW")}  # by their number
_MOST_PLAIN_CHANNELS, _MOST_BANDS = 4, 1024
_LEAST_KEPT_IMAGES, _LEAST_KEPT_BYTES = 4, 256 << 10  # a smaller block is not worth a file on the disk


class Layout(NamedTuple):
    """Of an array of images."""

    name: str
    axes: str
    image_shape: tuple[int, int, int]  # height, width, channels
    counts: list[int]  # along each counted axis
    block: list[int]  # how many images are decoded together along each of those
    order: list[int]  # of an image's axes, to put its channels last
    dtype: np.dtype
    chunk: tuple[int, ...]  # what is stored or missing as a whole, along every axis
    fill: Any  # the value that a missing chunk reads as

    @property
    def images(self) -> int:
        return math.prod(self.counts)

    @property
    def stack_count(self) -> int:
        return math.prod(self._stack_shape())

    def places(self, item: int) -> list[int]:
        """Of an image, along each counted axis."""
        places: list[int] = []
        for count in reversed(self.counts):
            item, place = divmod(item, count)
            places.insert(0, place)
        return places

    def selection(self, places: Sequence[int | slice]) -> tuple[int | slice, ...]:
        """From a place along each counted axis."""
        remaining = iter(places)
        return tuple(next(remaining) if axis in _COUNTED else slice(None) for axis in self.axes.rstrip("HWC"))

    def image(self, array: Any, places: Sequence[int]) -> np.ndarray:
        return array[self.selection(places)].transpose(self.order)

    def block_number(self, places: Sequence[int]) -> int:
        number = 0
        for place, side, count in zip(places, self.block, self.counts, strict=True):
            number = number * math.ceil(count / side) + place // side
        return number

    def block_sides(self, firsts: Sequence[int]) -> list[int]:
        """Of the block that starts at these places. The last along an axis may be shorter."""
        return [min(side, count - first) for side, count, first in zip(self.block, self.counts, firsts, strict=True)]

    def blocks_to_keep(self) -> list[Block]:
        """In row-major order."""
        image_bytes = math.prod(self.image_shape) * self.dtype.itemsize
        images = math.prod(self.block)
        if images < _LEAST_KEPT_IMAGES or images * image_bytes < _LEAST_KEPT_BYTES or self.dtype.hasobject:
            return []
        starts = (range(0, count, side) for count, side in zip(self.counts, self.block, strict=True))
        counts = (math.prod(self.block_sides(firsts)) for firsts in itertools.product(*starts))
        return [Block(count, count * image_bytes) for count in counts]

    def stacks(self) -> np.ndarray:
        """For each image, the number of its volume or time series."""
        numbers = np.arange(self.stack_count).reshape(self._stack_shape())
        return np.broadcast_to(numbers, self.counts).ravel()

    def _stack_shape(self) -> list[int]:
        """The first axis N counts the stacks."""
        apart = "".join(axis for axis in self.axes if axis in _COUNTED).find("N")
        return [count if place == apart else 1 for place, count in enumerate(self.counts)]

    def chunks_of(self, places: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """The numbers, along every axis, of the chunks that an image lies in."""
        sides = self._chunk_sides()
        counts = [math.ceil(length / side) for length, side in zip(self.image_shape, sides, strict=False)]
        return (self.chunk_numbers(places, numbers) for numbers in np.ndindex(*counts))

    def blank_chunks(self, image: np.ndarray, places: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Those in which `image` has only the fill value. One pixel of each rules out most."""
        sides = self._chunk_sides()
        is_candidate = self.is_fill(image[tuple(slice(None, None, side) for side in sides)])
        if not is_candidate.any():
            return
        for numbers in np.argwhere(is_candidate).tolist():
            chunk = self.chunk_numbers(places, numbers)
            if self.is_fill(image[self.region(chunk)]).all():
                yield chunk

    def within_image(self, chunk: Sequence[int]) -> list[int]:
        """Of a value for every axis, those for the height, the width and the channels."""
        return [chunk[self.axes.index(axis)] for axis in "HWC"[: len(self.order)]]

    def region(self, chunk: Sequence[int]) -> tuple[slice, ...]:
        """The part of an image that lies in this chunk."""
        pairs = zip(self.within_image(chunk), self._chunk_sides(), strict=True)
        return tuple(slice(number * side, (number + 1) * side) for number, side in pairs)

    def _chunk_sides(self) -> list[int]:
        return self.within_image(self.chunk)

    def chunk_numbers(self, places: Sequence[int], within_image: Sequence[int]) -> tuple[int, ...]:
        remaining = iter(places)
        return tuple(
            next(remaining) // side if axis in _COUNTED else within_image["HWC".index(axis)]
            for axis, side in zip(self.axes, self.chunk, strict=True)
        )

    def is_fill(self, values: np.ndarray) -> np.ndarray:
        is_nan = self.dtype.kind == "f" and math.isnan(self.fill)
        return np.isnan(values) if is_nan else values == self.fill


def layout_of(array: Any, name: str, axes: str) -> Layout:
    sizes = dict(zip(axes, array.shape, strict=True))
    image_shape = sizes["H"], sizes["W"], sizes.get("C", 1)
    counted = [place for place, axis in enumerate(axes) if axis in _COUNTED]
    # HDF5 reads a part of an uncompressed chunk by itself. Zarr always reads whole chunks.
    reads_whole_chunks = array.chunks and getattr(array, "compression", True)
    room = MEMORY_BYTES // 2 // max(math.prod(image_shape) * array.dtype.itemsize, 1)
    block: list[int] = []
    for place in reversed(counted):
        block.insert(0, max(min(array.chunks[place], room), 1) if reads_whole_chunks else 1)
        room //= block[0]
    image_axes = [axis for axis in axes if axis not in _COUNTED]
    order = [image_axes.index(axis) for axis in "HWC" if axis in axes]
    chunk = getattr(array, "shards", None) or array.chunks or array.shape
    fill = array.fillvalue if hasattr(array, "fillvalue") else array.fill_value
    counts = [array.shape[place] for place in counted]
    return Layout(name, axes, image_shape, counts, block, order, array.dtype, chunk, 0 if fill is None else fill)


def axis_names(array: Any) -> list[str]:
    """As xarray, HDF5 and Zarr 3 store them. Empty if the array has none."""
    names = array.attrs.get("_ARRAY_DIMENSIONS", array.attrs.get("DIMENSION_LABELS"))
    if names is None:
        names = getattr(getattr(array, "metadata", None), "dimension_names", None)
    return [] if names is None else [str(name).lower() for name in names]


def given_axes(given: str, shape: Sequence[int], where: str) -> str:
    axes = given.upper()
    image_axes = sorted(axis for axis in axes if axis not in _COUNTED)
    if len(axes) != len(shape) or image_axes not in (list("HW"), list("CHW")):
        raise UserError(
            f"data.arrays.axes={given} needs {len(shape)} letters for {where}: H, W, perhaps C, and for the rest N "
            "(separate images), Z (a volume's planes) or T (time)"
        )
    return axes


def stated_axes(shape: Sequence[int], names: Sequence[str], has_rows: bool, where: str, settings: ArraysConfig) -> str:
    """As the file names them, or else if the shape leaves no doubt.

    `has_rows` says that the file has a label or the like for each place along the first axis.
    """
    stated = [_LETTERS.get(name, "N") for name in names] if len(names) == len(shape) else ["N"] * len(shape)
    if {"H", "W"} <= set(stated):
        return "".join(stated)
    counted = stated[0] if stated[0] in ("Z", "T") else "N"
    fitting = []
    if "C" in stated:
        orders = {3: ["CHW", "HWC"], 4: [f"{counted}CHW", f"{counted}HWC"]}.get(len(shape), [])
        fitting = [axes for axes in orders if axes.index("C") == stated.index("C")]
    elif len(shape) == 3:
        first, height, width = shape
        cannot_be_bands = first == 1 or (first > _MOST_BANDS and height == width)
        if (counted != "N" or has_rows or cannot_be_bands) and width > _MOST_PLAIN_CHANNELS:
            fitting = [f"{counted}HW"]
    elif len(shape) == 4 and stated[1] in ("Z", "T"):
        fitting = [f"{counted}{stated[1]}HW"]
    elif len(shape) == 4:
        _, first, middle, last = shape
        channels_first = f"{counted}CHW"
        channels_last = f"{counted}HWC"
        ends = ((channels_first, first), (channels_last, last))
        fitting = [axes for axes, end in ends if end <= _MOST_PLAIN_CHANNELS]
        fitting = fitting or [axes for axes, end in ((channels_first, last), (channels_last, first)) if end == middle]
    if len(fitting) != 1:
        examples = {3: "NHW for separate images, ZHW for a volume, or CHW or HWC for bands", 4: "NCHW or NHWC"}
        example = examples.get(len(shape), "NCZHW, TCZHW or the like")
        raise UnclearData(
            f"the axis order of {where}, {list(shape)}, is ambiguous; give data.arrays.axes={example}",
            "arrays",
            [replace(settings, axes=axes) for axes in _USUAL_AXES.get(len(shape), ())],
        )
    return fitting[0]
