"""The source for NIfTI volumes, in which each slice is an image: grey from 0 to 1, or colour."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.file_types import check_pixels
from dinotrain.data.formats.containers import Containers, library
from dinotrain.data.formats.disk_cache import CacheBlock, DiskCache
from dinotrain.data.formats.memory_cache import MEMORY_BYTES, in_memory
from dinotrain.data.formats.scans.display import (
    apply_window,
    check_window,
    resize_array,
    square_shape,
)
from dinotrain.data.formats.scans.nifti_datasets import subjects
from dinotrain.data.metadata.columns import Column
from dinotrain.errors import UserError

_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
_READ_BYTES = 4 << 20
_COLOUR_INTENTS = (2003, 2004)  # RGB and RGBA, with the channels along the fifth axis


class _Volume:
    """Reads a file's slices along one axis, unscaled and in the file's order. Its first axis varies fastest."""

    def __init__(self, path: Path, plane: str | None) -> None:
        image = _load_volume(path)
        self.path = path
        spatial_shape = (*image.shape, 1)[:3]
        self.shape = (*spatial_shape, math.prod(image.shape[3:]))  # all further axes count as time
        self.has_colour_axis = image.header["intent_code"] in _COLOUR_INTENTS and image.shape[4:] in ((3,), (4,))
        self.times = image.shape[3] if self.has_colour_axis else self.shape[3]
        self.dtype = image.dataobj.dtype
        self.offset = image.dataobj.offset
        self.scaling: tuple[Any, Any] = np.asarray(image.dataobj.slope), np.asarray(image.dataobj.inter)

        # For each axis of the file, its anatomical axis as in `_PLANES`, and its direction, which is 1 or -1.
        self.orientation = library("nibabel", "nifti").io_orientation(image.affine).astype(int).tolist()
        self._asked_axis = [direction for direction, _ in self.orientation].index(_PLANES[plane or "axial"])
        self.axis = self._axis_of_slices(plane)
        self.slices = self.shape[self.axis]  # at each time
        self.slice_shape = [side for axis, side in enumerate(self.shape[:3]) if axis != self.axis][::-1]
        spacing = [step for axis, step in enumerate(_voxel_size(image)) if axis != self.axis][::-1]
        self.display_shape = square_shape((self.slice_shape[0], self.slice_shape[1]), spacing)

        self.slice_bytes = math.prod(self.slice_shape) * self.dtype.itemsize
        self.is_direct = self.axis > 0 and path.suffix.lower() != ".gz"  # whether a slice is cheap to read alone
        # A slab is a run of slices. Along the first two axes, any slab costs a read of the whole volume.
        slab_bytes = _READ_BYTES if self.axis == 2 else MEMORY_BYTES
        self.slab_slices = max(slab_bytes // max(self.slice_bytes, 1), 1)

    def _axis_of_slices(self, plane: str | None) -> int:
        """A file with a single slice is read in that plane, because the other planes would give only lines."""
        if self.shape[:3].count(1) != 1:
            return self._asked_axis
        axis = self.shape.index(1)
        if plane and axis != self._asked_axis:
            actual = list(_PLANES)[self.orientation[axis][0]]
            raise UserError(f"{self.path} is one {actual} slice; set data.scans.plane to {actual} or null")
        return axis

    def corrections(self) -> Iterator[str]:
        """Say how earlier releases misread this volume."""
        if list(self.display_shape) != self.slice_shape:
            yield "its NIfTI voxel size was ignored"
        if self.axis != self._asked_axis:
            yield "its single NIfTI slices were cut into lines"
        if self.dtype.names:
            yield "its NIfTI colour was not read"
        if self.dtype.kind == "c":
            yield "the real part of its complex NIfTI values stood for their magnitude"

    def voxels(self, keep_open: bool) -> Any:
        """Return a proxy that reads unscaled voxels from the file when it is indexed."""
        from nibabel.arrayproxy import ArrayProxy

        spec = self.shape, self.dtype, self.offset
        return ArrayProxy(str(self.path), spec, mmap=False, keep_file_open=keep_open)

    def read_slice(self, time: int, index: int) -> np.ndarray:
        selection: list[int | slice] = [slice(None), slice(None), slice(None), time]
        selection[self.axis] = index
        return self.voxels(keep_open=False)[tuple(selection)].T

    def read_slab(self, voxels: Any, time: int, first: int) -> np.ndarray:
        """Read up to `slab_slices` slices from the slice `first` on, as [slices, *slice_shape]."""
        stop = min(first + self.slab_slices, self.slices)
        if self.axis == 2:
            return voxels[:, :, first:stop, time].T
        slab = np.empty((stop - first, *self.slice_shape), self.dtype)
        step = max(_READ_BYTES // (self.slices * self.slice_shape[1] * self.dtype.itemsize), 1)
        for depth in range(0, self.shape[2], step):
            layers = voxels[:, :, depth : depth + step, time].T
            slab[:, depth : depth + step] = np.moveaxis(layers, 2 - self.axis, 0)[first:stop]
        return slab

    def turn_upright(self, values: np.ndarray) -> np.ndarray:
        """Flip and transpose a slice so that the front or the top is above, and the patient's right on the right."""
        across, down = (entry for axis, entry in enumerate(self.orientation) if axis != self.axis)
        across_axis, across_direction = across
        down_axis, down_direction = down
        values = values[::down_direction, ::across_direction]
        if across_axis > down_axis:
            values = values.swapaxes(0, 1)
        return values[::-1]

    def all_slices(self) -> Iterator[bytes]:
        voxels = self.voxels(keep_open=True)
        for time in range(self.shape[3]):
            for first in range(0, self.slices, self.slab_slices):
                for values in self.read_slab(voxels, time, first):
                    yield values.tobytes()


def _load_volume(path: Path) -> Any:
    nibabel = library("nibabel", "nifti")
    image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise UserError(f"{path} is a CIFTI matrix, and no volume; leave it out")
    if len(image.shape) < 2:
        raise UserError(f"{path} has the shape {list(image.shape)}; it needs at least 2 axes")
    return image


def _voxel_size(image: Any) -> list[float]:
    """Some writers leave the affine at the identity, and state the size in `pixdim` alone."""
    steps = np.linalg.norm(image.affine[:3, :3], axis=0)
    if (steps == 1).all():
        steps = image.header["pixdim"][1:4]
    return steps.tolist()


class NiftiSource(Containers):
    """Reading one slice decompresses most of its volume, so slices are cached on the disk once read."""

    SECTION = "scans"
    group_column = "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        check_window(settings)
        self._subjects = subjects(names)
        if self._subjects != list(names):
            self.group_column = "subject"
        self._cache = DiskCache("slices", root, settings.cache_gib)
        self._volumes: list[_Volume] = []
        self._damaged: set[int] = set()
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()
        self.corrections += sorted(set().union(*(volume.corrections() for volume in self._volumes)))

    def column_names(self) -> list[str]:
        return ["subject", *super().column_names()] if self.group_column == "subject" else super().column_names()

    def column(self, name: str) -> Column:
        if name == "subject" and self.group_column == "subject":
            return self.by_file(self._subjects)
        return super().column(name)

    def open(self, path: Path) -> Any:
        """Open a volume that the disk cache has no room for. The open stream keeps an index for seeking."""
        return _Volume(path, self.settings.scans.plane).voxels(keep_open=True)

    def inspect_file(self, file_index: int) -> int:
        volume = _Volume(self.path(file_index), self.settings.scans.plane)
        self._volumes.append(volume)
        count = volume.slices * volume.shape[3]
        blocks = [] if volume.is_direct else [CacheBlock(count, count * volume.slice_bytes)]
        plane = volume.orientation[volume.axis][0]
        self._cache.add_file(self.names[file_index], [volume.path], str(plane), blocks)
        return volume.slices * volume.times

    def read(self, file_index: int, item: int) -> np.ndarray:
        volume = self._volumes[file_index]
        check_pixels(volume.display_shape[1], volume.display_shape[0], 1, self.settings.max_pixels)
        time, index = divmod(item, volume.slices)
        if volume.orientation[volume.axis][1] < 0:
            index = volume.slices - 1 - index
        values = resize_array(self._render(file_index, time, index), volume.display_shape, Image.Resampling.BILINEAR)
        return volume.turn_upright(values)

    def _render(self, file_index: int, time: int, index: int) -> np.ndarray:
        from nibabel.volumeutils import apply_read_scaling

        volume = self._volumes[file_index]
        if volume.has_colour_axis:
            channels = [self._slice(file_index, time + channel * volume.times, index) for channel in range(3)]
            values = np.stack(channels, axis=2)
        else:
            values = self._slice(file_index, time, index)
        if values.dtype.names:
            return np.stack([values[channel] for channel in "RGB"], axis=2)
        values = apply_read_scaling(values, *volume.scaling)
        if volume.has_colour_axis and values.dtype == np.uint8:
            return values
        if values.dtype.kind == "c":
            values = np.abs(values)
        return apply_window(values, self.settings.scans.window, "LINEAR_EXACT").astype(np.float32)

    def _slice(self, file_index: int, time: int, index: int) -> np.ndarray:
        volume = self._volumes[file_index]
        if not volume.is_direct and file_index not in self._damaged:
            try:
                return self._cached_slice(file_index, time, index)
            except MemoryError:
                raise
            except Exception:  # slices before the damage can still be read one by one, and the others will report it
                self._damaged.add(file_index)
        return volume.read_slice(time, index)

    def _cached_slice(self, file_index: int, time: int, index: int) -> np.ndarray:
        volume = self._volumes[file_index]
        if data := self._cache.item(file_index, 0, time * volume.slices + index, volume.all_slices):
            return np.frombuffer(data, volume.dtype).reshape(volume.slice_shape)
        first = index - index % volume.slab_slices
        slab = in_memory(
            (self, file_index, time, first), lambda: volume.read_slab(self.handle(file_index), time, first)
        )
        return slab[index - first]
