"""Describes how images lie in an HDF5 or Zarr array: which axes they span, and how they are chunked.

An axis is named by a letter. H, W and C lie within an image. N, Z and T are the counted axes, which run over
separate images, a volume's planes and time. An image's `position` is its index along each counted axis.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.schema.data import ArraysConfig
from dinotrain.data.errors import UnclearData
from dinotrain.data.formats.disk_cache import CacheBlock
from dinotrain.data.formats.memory_cache import MEMORY_BYTES
from dinotrain.errors import UserError

SPECTRAL_NAMES = ("ch", "wavelength", "wavelengths")
_AXIS_NAMES = {
    "C": ("c", "channel", "channels", "band", "bands", *SPECTRAL_NAMES),
    "H": ("y", "height", "lat", "latitude"),
    "W": ("x", "width", "lon", "longitude"),
    "Z": ("z", "depth", "slice", "slices", "plane", "planes"),
    "T": ("t", "time", "frame", "frames"),
}
_LETTERS = {name: letter for letter, names in _AXIS_NAMES.items() for name in names}
_COUNTED = "NZT"
_USUAL_AXES = {3: ("NHW", "HWC", "CHW"), 4: ("NHWC", "NCHW")}  # by the number of axes
_AXES_HINTS = {3: "NHW for separate images, ZHW for a volume, or CHW or HWC for bands", 4: "NCHW or NHWC"}
_MAX_PLAIN_CHANNELS = 4
_MAX_BANDS = 1024
# A smaller block than this is not worth a file in the disk cache.
_MIN_CACHED_IMAGES = 4
_MIN_CACHED_BYTES = 256 << 10


class ArrayLayout(NamedTuple):
    """The axes and chunks of one array of images."""

    name: str
    axes: str
    image_shape: tuple[int, int, int]  # height, width, channels
    counts: list[int]  # the length of each counted axis
    block: list[int]  # how many images are decoded together along each counted axis
    order: list[int]  # the permutation that turns an image's axes into H, W, C
    dtype: np.dtype
    chunk: tuple[int, ...]  # the shape of the unit that is either stored or missing
    fill: Any  # the value that a missing chunk reads as

    @property
    def images(self) -> int:
        return math.prod(self.counts)

    @property
    def stack_count(self) -> int:
        return math.prod(self._stack_shape())

    def position(self, item: int) -> list[int]:
        """Return the position of the array's image number `item`."""
        position: list[int] = []
        for count in reversed(self.counts):
            item, index = divmod(item, count)
            position.insert(0, index)
        return position

    def selection(self, position: Sequence[int | slice]) -> tuple[int | slice, ...]:
        """Return the array index that selects the image at `position`. Slices in `position` select several images."""
        remaining = iter(position)
        return tuple(next(remaining) if axis in _COUNTED else slice(None) for axis in self.axes.rstrip("HWC"))

    def image(self, array: Any, position: Sequence[int]) -> np.ndarray:
        return array[self.selection(position)].transpose(self.order)

    def block_number(self, position: Sequence[int]) -> int:
        number = 0
        for index, side, count in zip(position, self.block, self.counts, strict=True):
            number = number * math.ceil(count / side) + index // side
        return number

    def block_sides(self, block_start: Sequence[int]) -> list[int]:
        """Return the shape of the block at `block_start`. The last block along an axis may be shorter."""
        return [
            min(side, count - first) for side, count, first in zip(self.block, self.counts, block_start, strict=True)
        ]

    def blocks_to_cache(self) -> list[CacheBlock]:
        """Return the array's blocks in row-major order, or none if they are not worth caching on the disk."""
        image_bytes = math.prod(self.image_shape) * self.dtype.itemsize
        images = math.prod(self.block)
        if images < _MIN_CACHED_IMAGES or images * image_bytes < _MIN_CACHED_BYTES or self.dtype.hasobject:
            return []
        starts = (range(0, count, side) for count, side in zip(self.counts, self.block, strict=True))
        counts = (math.prod(self.block_sides(block_start)) for block_start in itertools.product(*starts))
        return [CacheBlock(count, count * image_bytes) for count in counts]

    def stacks(self) -> np.ndarray:
        """Return, for each image, the number of the volume or time series that it belongs to."""
        numbers = np.arange(self.stack_count).reshape(self._stack_shape())
        return np.broadcast_to(numbers, self.counts).ravel()

    def _stack_shape(self) -> list[int]:
        """The first axis N counts the stacks."""
        stack_axis = "".join(axis for axis in self.axes if axis in _COUNTED).find("N")
        return [count if index == stack_axis else 1 for index, count in enumerate(self.counts)]

    def chunks_of(self, position: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Yield the chunks that an image lies in. A chunk is given by its number along every axis."""
        sides = self._chunk_sides()
        counts = [math.ceil(length / side) for length, side in zip(self.image_shape, sides, strict=False)]
        return (self.chunk_numbers(position, numbers) for numbers in np.ndindex(*counts))

    def blank_chunks(self, image: np.ndarray, position: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Yield the chunks in which `image` has only the fill value. One pixel of each is tested first."""
        sides = self._chunk_sides()
        is_candidate = self.is_fill(image[tuple(slice(None, None, side) for side in sides)])
        if not is_candidate.any():
            return
        for numbers in np.argwhere(is_candidate).tolist():
            chunk = self.chunk_numbers(position, numbers)
            if self.is_fill(image[self.region(chunk)]).all():
                yield chunk

    def within_image(self, chunk: Sequence[int]) -> list[int]:
        """From one value for every axis, pick those for the height, the width and the channels."""
        return [chunk[self.axes.index(axis)] for axis in "HWC"[: len(self.order)]]

    def region(self, chunk: Sequence[int]) -> tuple[slice, ...]:
        """Return the part of an image that lies in `chunk`."""
        pairs = zip(self.within_image(chunk), self._chunk_sides(), strict=True)
        return tuple(slice(number * side, (number + 1) * side) for number, side in pairs)

    def _chunk_sides(self) -> list[int]:
        return self.within_image(self.chunk)

    def chunk_numbers(self, position: Sequence[int], within_image: Sequence[int]) -> tuple[int, ...]:
        """Combine an image's position with a chunk's numbers within that image into its numbers along every axis."""
        remaining = iter(position)
        return tuple(
            next(remaining) // side if axis in _COUNTED else within_image["HWC".index(axis)]
            for axis, side in zip(self.axes, self.chunk, strict=True)
        )

    def is_fill(self, values: np.ndarray) -> np.ndarray:
        is_nan = self.dtype.kind == "f" and math.isnan(self.fill)
        return np.isnan(values) if is_nan else values == self.fill


def layout_of(array: Any, name: str, axes: str) -> ArrayLayout:
    sizes = dict(zip(axes, array.shape, strict=True))
    image_shape = sizes["H"], sizes["W"], sizes.get("C", 1)
    counted_axes = [index for index, axis in enumerate(axes) if axis in _COUNTED]
    image_axes = [axis for axis in axes if axis not in _COUNTED]
    fill = array.fillvalue if hasattr(array, "fillvalue") else array.fill_value
    return ArrayLayout(
        name=name,
        axes=axes,
        image_shape=image_shape,
        counts=[array.shape[axis] for axis in counted_axes],
        block=_block_shape(array, counted_axes, image_bytes=math.prod(image_shape) * array.dtype.itemsize),
        order=[image_axes.index(axis) for axis in "HWC" if axis in axes],
        dtype=array.dtype,
        chunk=getattr(array, "shards", None) or array.chunks or array.shape,
        fill=0 if fill is None else fill,
    )


def _block_shape(array: Any, counted_axes: list[int], image_bytes: int) -> list[int]:
    """A block spans the images of one chunk, as far as they fit into half of the memory cache."""
    # HDF5 can read a part of an uncompressed chunk. Zarr always reads whole chunks.
    reads_whole_chunks = array.chunks and getattr(array, "compression", True)
    if not reads_whole_chunks:
        return [1] * len(counted_axes)
    max_images = MEMORY_BYTES // 2 // max(image_bytes, 1)
    block: list[int] = []
    for axis in reversed(counted_axes):
        side = max(min(array.chunks[axis], max_images), 1)
        block.insert(0, side)
        max_images //= side
    return block


def axis_names(array: Any) -> list[str]:
    """Return the names of an array's axes as xarray, HDF5 or Zarr 3 store them, or an empty list."""
    names = array.attrs.get("_ARRAY_DIMENSIONS", array.attrs.get("DIMENSION_LABELS"))
    if names is None:
        names = getattr(getattr(array, "metadata", None), "dimension_names", None)
    return [] if names is None else [str(name).lower() for name in names]


def given_axes(given: str, shape: Sequence[int], where: str) -> str:
    """Check the setting `data.arrays.axes` against an array's shape, and return its letters in upper case."""
    axes = given.upper()
    image_axes = sorted(axis for axis in axes if axis not in _COUNTED)
    if len(axes) != len(shape) or image_axes not in (list("HW"), list("CHW")):
        raise UserError(
            f"data.arrays.axes={given} needs {len(shape)} letters for {where}: H, W, perhaps C, and for the rest N "
            "(separate images), Z (a volume's planes) or T (time)"
        )
    return axes


def stated_axes(shape: Sequence[int], names: Sequence[str], has_rows: bool, where: str, settings: ArraysConfig) -> str:
    """Return the axes' letters, from their names or from a shape that leaves no doubt. Otherwise ask the user.

    `has_rows` says that the file has a label or a similar value for each index along the first axis.
    """
    letters = ["N"] * len(shape)
    if len(names) == len(shape):
        letters = [_LETTERS.get(name, "N") for name in names]
    if "H" in letters and "W" in letters:
        return "".join(letters)

    first_axis = letters[0] if letters[0] in ("Z", "T") else "N"
    candidates = []
    if len(shape) == 3:
        candidates = _possible_axes_of_3(shape, letters, first_axis, has_rows)
    elif len(shape) == 4:
        candidates = [first_axis + rest for rest in _possible_last_3_of_4(shape, letters)]
    if len(candidates) != 1:
        hint = _AXES_HINTS.get(len(shape), "NCZHW, TCZHW or the like")
        raise UnclearData(
            f"the axis order of {where}, {list(shape)}, is ambiguous; give data.arrays.axes={hint}",
            "arrays",
            [replace(settings, axes=axes) for axes in _USUAL_AXES.get(len(shape), ())],
        )
    return candidates[0]


def _possible_axes_of_3(shape: Sequence[int], letters: list[str], first_axis: str, has_rows: bool) -> list[str]:
    """Three axes are one image with bands, or a series of grey images."""
    if "C" in letters:
        return [axes for axes in ("CHW", "HWC") if axes.index("C") == letters.index("C")]
    length, height, width = shape
    cannot_be_bands = length == 1 or (length > _MAX_BANDS and height == width)
    is_series = first_axis != "N" or has_rows or cannot_be_bands
    if is_series and width > _MAX_PLAIN_CHANNELS:
        return [first_axis + "HW"]
    return []


def _possible_last_3_of_4(shape: Sequence[int], letters: list[str]) -> list[str]:
    """Four axes are a series of images with channels, unless the second is named as depth or time."""
    if "C" in letters:
        return [axes for axes in ("CHW", "HWC") if 1 + axes.index("C") == letters.index("C")]
    if letters[1] in ("Z", "T"):
        return [letters[1] + "HW"]
    _, first, middle, last = shape
    # The channels are an end that is short. If neither end is short, they are the end beside a square.
    short_ends = [axes for axes, channels in (("CHW", first), ("HWC", last)) if channels <= _MAX_PLAIN_CHANNELS]
    beside_square = [axes for axes, side in (("CHW", last), ("HWC", first)) if side == middle]
    return short_ends or beside_square
