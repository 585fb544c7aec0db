"""The slices of NIfTI volumes, as grey values from 0 to 1."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import check_pixels
from dinotrain.data.sources.fields.blocks import MEMORY_BYTES, in_memory
from dinotrain.data.sources.fields.containers import Containers, library
from dinotrain.data.sources.fields.disk_cache import Block, DiskCache
from dinotrain.data.sources.fields.scans import check_window, windowed
from dinotrain.errors import UserError

_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
_READ_BYTES = 4 << 20


class _Volume:
    """A file's slices along one of its axes, unscaled and in its own order. Its first axis varies fastest."""

    def __init__(self, path: Path, plane: int) -> None:
        nibabel = library("nibabel", "nifti")
        image = nibabel.load(path, mmap=False)
        if len(image.shape) not in (2, 3, 4):
            raise UserError(f"{path} has the shape {list(image.shape)}; it needs 2 to 4 axes")
        self.path = path
        self.shape = (*image.shape, 1, 1)[:4]
        self.dtype, self.offset = image.dataobj.dtype, image.dataobj.offset
        self.scaling: tuple[Any, Any] = np.asarray(image.dataobj.slope), np.asarray(image.dataobj.inter)
        self.orientation = nibabel.io_orientation(image.affine).astype(int).tolist()
        self.axis = [direction for direction, _ in self.orientation].index(plane)
        self.slices = self.shape[self.axis]  # at each time
        self.slice_shape = [side for axis, side in enumerate(self.shape[:3]) if axis != self.axis][::-1]
        self.slice_bytes = math.prod(self.slice_shape) * self.dtype.itemsize
        self.is_direct = self.axis > 0 and path.suffix.lower() != ".gz"  # whether a slice is cheap to read alone
        slab_bytes = _READ_BYTES if self.axis == 2 else MEMORY_BYTES  # along another axis, a slab reads the volume
        self.slab_slices = max(slab_bytes // max(self.slice_bytes, 1), 1)

    def voxels(self, keep_open: bool) -> Any:
        from nibabel.arrayproxy import ArrayProxy

        spec = self.shape, self.dtype, self.offset
        return ArrayProxy(str(self.path), spec, mmap=False, keep_file_open=keep_open)

    def one_slice(self, time: int, place: int) -> np.ndarray:
        selection: list[int | slice] = [slice(None), slice(None), slice(None), time]
        selection[self.axis] = place
        return self.voxels(keep_open=False)[tuple(selection)].T

    def slab(self, voxels: Any, time: int, first: int) -> np.ndarray:
        """[slices, *slice_shape], from the slice `first` on."""
        stop = min(first + self.slab_slices, self.slices)
        if self.axis == 2:
            return voxels[:, :, first:stop, time].T
        slab = np.empty((stop - first, *self.slice_shape), self.dtype)
        step = max(_READ_BYTES // (self.slices * self.slice_shape[1] * self.dtype.itemsize), 1)
        for depth in range(0, self.shape[2], step):
            layers = voxels[:, :, depth : depth + step, time].T
            slab[:, depth : depth + step] = np.moveaxis(layers, 2 - self.axis, 0)[first:stop]
        return slab

    def every_slice(self) -> Iterator[bytes]:
        voxels = self.voxels(keep_open=True)
        for time in range(self.shape[3]):
            for first in range(0, self.slices, self.slab_slices):
                for values in self.slab(voxels, time, first):
                    yield values.tobytes()


class Volumes(Containers):
    """However a volume is stored, its slices have the front or the top above, and the patient's right on the right.

    One slice of a compressed volume costs as much as most of it, so its slices are kept on the disk once read.
    """

    SECTION, group_column = "scans", "file"

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        check_window(settings)
        self._plane = _PLANES[settings.scans.plane or "axial"]
        self._cache = DiskCache("slices", root, settings.cache_gib)
        self._volumes: list[_Volume] = []
        self._damaged: set[int] = set()
        super().__init__(root, names, settings)
        self._cache.tidy()
        self.notices += self._cache.notices()

    def open(self, path: Path) -> Any:
        """For a volume beyond the cache. An open stream has an index, so a slab is not decompressed from the start."""
        return _Volume(path, self._plane).voxels(keep_open=True)

    def survey(self, number: int) -> int:
        volume = _Volume(self.path(number), self._plane)
        self._volumes.append(volume)
        count = volume.slices * volume.shape[3]
        blocks = [] if volume.is_direct else [Block(count, count * volume.slice_bytes)]
        self._cache.add_file(self.names[number], [volume.path], str(self._plane), blocks)
        return count

    def read(self, number: int, item: int) -> np.ndarray:
        from nibabel.volumeutils import apply_read_scaling

        volume = self._volumes[number]
        check_pixels(volume.slice_shape[1], volume.slice_shape[0], 1, self.settings.max_pixels)
        time, place = divmod(item, volume.slices)
        if volume.orientation[volume.axis][1] < 0:
            place = volume.slices - 1 - place
        values = apply_read_scaling(self._slice(number, time, place), *volume.scaling)
        across, down = (turn for axis, turn in enumerate(volume.orientation) if axis != volume.axis)
        values = values[:: down[1], :: across[1]]
        if across[0] > down[0]:
            values = values.T
        return windowed(values[::-1], self.settings.scans.window, "LINEAR_EXACT").astype(np.float32)

    def _slice(self, number: int, time: int, place: int) -> np.ndarray:
        volume = self._volumes[number]
        if not volume.is_direct and number not in self._damaged:
            try:
                return self._kept_slice(number, time, place)
            except MemoryError:
                raise
            except Exception:  # the slices before the damage can still be read, and the others name it
                self._damaged.add(number)
        return volume.one_slice(time, place)

    def _kept_slice(self, number: int, time: int, place: int) -> np.ndarray:
        volume = self._volumes[number]
        if data := self._cache.item(number, 0, time * volume.slices + place, volume.every_slice):
            return np.frombuffer(data, volume.dtype).reshape(volume.slice_shape)
        first = place - place % volume.slab_slices
        slab = in_memory((self, number, time, first), lambda: volume.slab(self.handle(number), time, first))
        return slab[place - first]
