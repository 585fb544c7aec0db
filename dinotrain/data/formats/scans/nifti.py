"""The slices of NIfTI volumes, as grey values from 0 to 1 or as colour."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.file_types import check_pixels
from dinotrain.data.formats.blocks import MEMORY_BYTES, in_memory
from dinotrain.data.formats.containers import Containers, library
from dinotrain.data.formats.disk_cache import Block, DiskCache
from dinotrain.data.formats.scans.display import check_window, resized, square_shape, windowed
from dinotrain.data.formats.scans.nifti_sets import subjects
from dinotrain.data.metadata.columns import Column
from dinotrain.errors import UserError

_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
_READ_BYTES = 4 << 20
_COLOUR_INTENTS = (2003, 2004)  # RGB and RGBA, with the channels along the fifth axis


class _Volume:
    """A file's slices along one of its axes, unscaled and in its own order. Its first axis varies fastest."""

    def __init__(self, path: Path, plane: str | None) -> None:
        nibabel = library("nibabel", "nifti")
        image = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Pair):
            raise UserError(f"{path} is a CIFTI matrix, and no volume; leave it out")
        if len(image.shape) < 2:
            raise UserError(f"{path} has the shape {list(image.shape)}; it needs at least 2 axes")
        self.path = path
        self.shape = (*(*image.shape, 1)[:3], math.prod(image.shape[3:]))  # all further axes count as time
        self.has_colour_axis = image.header["intent_code"] in _COLOUR_INTENTS and image.shape[4:] in ((3,), (4,))
        self.times = image.shape[3] if self.has_colour_axis else self.shape[3]
        self.dtype, self.offset = image.dataobj.dtype, image.dataobj.offset
        self.scaling: tuple[Any, Any] = np.asarray(image.dataobj.slope), np.asarray(image.dataobj.inter)
        self.orientation = nibabel.io_orientation(image.affine).astype(int).tolist()
        self._asked_axis = [direction for direction, _ in self.orientation].index(_PLANES[plane or "axial"])
        self.axis = self._axis_of_slices(plane)
        self.slices = self.shape[self.axis]  # at each time
        self.slice_shape = [side for axis, side in enumerate(self.shape[:3]) if axis != self.axis][::-1]
        spacing = [step for axis, step in enumerate(_voxel_size(image)) if axis != self.axis][::-1]
        self.shown_shape = square_shape((self.slice_shape[0], self.slice_shape[1]), spacing)
        self.slice_bytes = math.prod(self.slice_shape) * self.dtype.itemsize
        self.is_direct = self.axis > 0 and path.suffix.lower() != ".gz"  # whether a slice is cheap to read alone
        slab_bytes = _READ_BYTES if self.axis == 2 else MEMORY_BYTES  # along another axis, a slab reads the volume
        self.slab_slices = max(slab_bytes // max(self.slice_bytes, 1), 1)

    def _axis_of_slices(self, plane: str | None) -> int:
        """A file of one slice has one plane, and across it there are only lines."""
        if self.shape[:3].count(1) != 1:
            return self._asked_axis
        axis = self.shape.index(1)
        if plane and axis != self._asked_axis:
            own = list(_PLANES)[self.orientation[axis][0]]
            raise UserError(f"{self.path} is one {own} slice; set data.scans.plane to {own} or null")
        return axis

    def corrections(self) -> Iterator[str]:
        if list(self.shown_shape) != self.slice_shape:
            yield "its NIfTI voxel size was ignored"
        if self.axis != self._asked_axis:
            yield "its single NIfTI slices were cut into lines"
        if self.dtype.names:
            yield "its NIfTI colour was not read"
        if self.dtype.kind == "c":
            yield "the real part of its complex NIfTI values stood for their magnitude"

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


def _voxel_size(image: Any) -> list[float]:
    """Some writers leave the affine at the identity, and state the size in `pixdim` alone."""
    steps = np.linalg.norm(image.affine[:3, :3], axis=0)
    if (steps == 1).all():
        steps = image.header["pixdim"][1:4]
    return steps.tolist()


class Volumes(Containers):
    """However a volume is stored, its slices have the front or the top above, and the patient's right on the right.

    One slice of a compressed volume costs as much as most of it, so its slices are kept on the disk once read.
    """

    SECTION, group_column = "scans", "file"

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
        self.corrections += sorted({correction for volume in self._volumes for correction in volume.corrections()})

    def column_names(self) -> list[str]:
        return ["subject", *super().column_names()] if self.group_column == "subject" else super().column_names()

    def column(self, name: str) -> Column:
        return self.by_file(self._subjects) if name == self.group_column == "subject" else super().column(name)

    def open(self, path: Path) -> Any:
        """For a volume beyond the cache. An open stream has an index, so a slab is not decompressed from the start."""
        return _Volume(path, self.settings.scans.plane).voxels(keep_open=True)

    def survey(self, number: int) -> int:
        volume = _Volume(self.path(number), self.settings.scans.plane)
        self._volumes.append(volume)
        count = volume.slices * volume.shape[3]
        blocks = [] if volume.is_direct else [Block(count, count * volume.slice_bytes)]
        plane = volume.orientation[volume.axis][0]
        self._cache.add_file(self.names[number], [volume.path], str(plane), blocks)
        return volume.slices * volume.times

    def read(self, number: int, item: int) -> np.ndarray:
        volume = self._volumes[number]
        check_pixels(volume.shown_shape[1], volume.shown_shape[0], 1, self.settings.max_pixels)
        time, place = divmod(item, volume.slices)
        if volume.orientation[volume.axis][1] < 0:
            place = volume.slices - 1 - place
        values = resized(self._shown(number, time, place), volume.shown_shape, Image.Resampling.BILINEAR)
        across, down = (turn for axis, turn in enumerate(volume.orientation) if axis != volume.axis)
        values = values[:: down[1], :: across[1]]
        if across[0] > down[0]:
            values = values.swapaxes(0, 1)
        return values[::-1]

    def _shown(self, number: int, time: int, place: int) -> np.ndarray:
        from nibabel.volumeutils import apply_read_scaling

        volume = self._volumes[number]
        if volume.has_colour_axis:
            channels = [self._slice(number, time + channel * volume.times, place) for channel in range(3)]
            values = np.stack(channels, axis=2)
        else:
            values = self._slice(number, time, place)
        if values.dtype.names:
            return np.stack([values[channel] for channel in "RGB"], axis=2)
        values = apply_read_scaling(values, *volume.scaling)
        if volume.has_colour_axis and values.dtype == np.uint8:
            return values
        if values.dtype.kind == "c":
            values = np.abs(values)
        return windowed(values, self.settings.scans.window, "LINEAR_EXACT").astype(np.float32)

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
