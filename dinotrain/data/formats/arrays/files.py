"""Gives HDF5 files and Zarr stores one interface."""

import importlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.decode.bands import Bands
from dinotrain.data.formats.containers import library
from dinotrain.errors import UserError

_CHUNK_CACHE_BYTES = 1 << 20  # for each open HDF5 array
_MAX_DEPTH = 8  # links may loop


class ArrayFile:
    """An open file or store. It keeps its arrays open, because looking one up takes longer than reading an image."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_zarr = path.is_dir()
        if self.is_zarr:
            self.root = library("zarr", "zarr").open(path, mode="r")
        else:
            self.root = library("h5py", "hdf5").File(path, rdcc_nbytes=_CHUNK_CACHE_BYTES)
        self._arrays: dict[str, Any] = {}

    def array(self, name: str) -> Any:
        """Return an array by its path, with the plug-ins loaded that its compression needs."""
        if name not in self._arrays:
            array = self.root[name] if name else self.root
            if not self.is_zarr:
                self._load_filters(array)
            self._arrays[name] = array
        return self._arrays[name]

    def arrays(self) -> dict[str, Any]:
        """Return all arrays by their paths."""
        return dict(_arrays_in(self.root, ""))

    def files_of(self, name: str) -> list[Path]:
        """Return an array's files. Zarr has one for each chunk, and an HDF5 array may be a link into another file."""
        if not self.is_zarr:
            return [Path(self.array(name).file.filename)]
        paths: list[Path] = []
        for folder, _, files in os.walk(self.path / name, followlinks=True):
            paths += [Path(folder, file) for file in files]
        return sorted(paths)

    def has_chunk(self, name: str, numbers: tuple[int, ...]) -> bool:
        """Return whether the chunk with these `numbers` along each axis is stored.

        For an array without chunks, the answer is meaningful only where the array reads as blank.
        """
        array = self.array(name)
        if self.is_zarr:
            return (self.path / name / array.metadata.encode_chunk_key(numbers)).exists()
        if not array.chunks:  # a virtual array, which reads as blank where its source is missing, has no storage
            return array.id.get_storage_size() > 0
        corner = tuple(number * side for number, side in zip(numbers, array.chunks, strict=True))
        return array.id.get_chunk_info_by_coord(corner).byte_offset is not None

    def _load_filters(self, array: Any) -> None:
        import h5py

        properties = array.id.get_create_plist()
        for position in range(properties.get_nfilters()):
            number, _, _, name = properties.get_filter(position)
            if h5py.h5z.filter_avail(number):
                continue
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # which registers Blosc, LZ4, Zstandard and others
            if not h5py.h5z.filter_avail(number):
                known_as = f" ({name.decode(errors='replace')})" if name else ""
                raise UserError(
                    f"{array.name} in {self.path} is compressed with the HDF5 filter {number}{known_as}, which is not "
                    "installed. `pip install hdf5plugin` has the usual ones; for another, set HDF5_PLUGIN_PATH"
                )


def packing_of(array: Any) -> Bands | None:
    """Return the scale, offset and no-data value that an array's CF attributes state, or None if it has none.

    xarray and netCDF write these attributes.
    """
    numbers = {}
    for name in ("scale_factor", "add_offset", "missing_value", "_FillValue"):
        value = np.asarray(array.attrs.get(name, ""))
        if value.size == 1 and value.dtype.kind in "iuf" and np.isfinite(value).all():
            numbers[name] = float(value.item())
    nodata = numbers.get("_FillValue", numbers.get("missing_value"))
    bands = Bands((numbers.get("scale_factor", 1.0),), (numbers.get("add_offset", 0.0),), nodata)
    return bands if bands.is_scaled or nodata is not None else None


def _arrays_in(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if hasattr(node, "shape"):
        yield prefix.rstrip("/"), node
    elif hasattr(node, "keys") and prefix.count("/") < _MAX_DEPTH:
        for name in sorted(node.keys()):
            yield from _arrays_in(node[name], f"{prefix}{name}/")
