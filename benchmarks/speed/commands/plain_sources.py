"""The plainest programs that read each format. Each yields every image once, as an array."""

import csv
import io
import os
import random
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.commands.source_inputs import TILE

Images = Iterator[np.ndarray]


def order(count: int, shuffled: bool) -> list[int]:
    indices = list(range(count))
    if shuffled:
        random.Random(0).shuffle(indices)
    return indices


def _decoded(file: Path | io.BytesIO) -> np.ndarray:
    return np.asarray(Image.open(file).convert("RGB"))


def _corners(width: int, height: int, shuffled: bool) -> list[tuple[int, int]]:
    corners = [(left, top) for top in range(0, height, TILE) for left in range(0, width, TILE)]
    return [corners[index] for index in order(len(corners), shuffled)]


def folder(path: Path, shuffled: bool) -> Images:
    files = sorted(path.rglob("*.jpg"))
    for index in order(len(files), shuffled):
        yield _decoded(files[index])


def listed(path: Path, shuffled: bool) -> Images:
    names = [line.split()[0] for line in path.read_text().splitlines()]
    for index in order(len(names), shuffled):
        yield _decoded(path.parent / names[index])


def shards(path: Path, shuffled: bool) -> Images:
    with tarfile.open(path / "0.tar") as tar:
        members = tar.getmembers()
        for index in order(len(members), shuffled):
            file = tar.extractfile(members[index])
            assert file
            yield _decoded(io.BytesIO(file.read()))


def npy(path: Path, shuffled: bool) -> Images:
    files = sorted(path.glob("*.npy"))
    for index in order(len(files), shuffled):
        yield np.load(files[index])


def parquet(path: Path, shuffled: bool) -> Images:
    import pyarrow.parquet as pq

    cells = pq.read_table(path).column("image")
    for index in order(len(cells), shuffled):
        yield _decoded(io.BytesIO(cells[index]["bytes"].as_py()))


def arrow(path: Path, shuffled: bool) -> Images:
    import pyarrow as pa

    cells = pa.ipc.open_stream(pa.memory_map(str(path))).read_all().column("image")
    for index in order(len(cells), shuffled):
        yield _decoded(io.BytesIO(cells[index]["bytes"].as_py()))


def hdf5(path: Path, shuffled: bool) -> Images:
    import h5py

    with h5py.File(path) as file:
        images = file["images"]
        for index in order(len(images), shuffled):
            yield images[index]


def whole_hdf5(path: Path, shuffled: bool) -> Images:
    import h5py

    with h5py.File(path) as file:
        images = file["images"][:]
    for index in order(len(images), shuffled):
        yield images[index]


def zarr_array(path: Path, shuffled: bool) -> Images:
    import zarr

    images = zarr.open_array(path, mode="r")
    for index in order(images.shape[0], shuffled):
        yield np.asarray(images[index])


def whole_zarr(path: Path, shuffled: bool) -> Images:
    import zarr

    images = np.asarray(zarr.open_array(path, mode="r")[:])
    for index in order(len(images), shuffled):
        yield images[index]


def scene(path: Path, shuffled: bool) -> Images:
    import rasterio

    with rasterio.open(path) as file:
        for left, top in _corners(file.width, file.height, shuffled):
            bands = file.read(window=((top, top + TILE), (left, left + TILE)))
            yield np.ascontiguousarray(bands.transpose(1, 2, 0)) / np.float32(65535)


def slide(path: Path, shuffled: bool) -> Images:
    import openslide

    with openslide.OpenSlide(path) as file:
        width, height = file.dimensions
        for corner in _corners(width, height, shuffled):
            yield np.asarray(file.read_region(corner, 0, (TILE, TILE)).convert("RGB"))


def dicom(path: Path, shuffled: bool) -> Images:
    import pydicom

    files = sorted(path.glob("*.dcm"))
    for index in order(len(files), shuffled):
        scan = pydicom.dcmread(files[index])
        values = pydicom.pixels.apply_modality_lut(scan.pixel_array, scan)
        yield ((values - (scan.WindowCenter - 0.5)) / (scan.WindowWidth - 1) + 0.5).clip(0, 1).astype(np.float32)


def sagittal_slices(path: Path, shuffled: bool) -> Images:
    import nibabel

    volume = np.asarray(nibabel.Nifti1Image.from_filename(path).dataobj)
    for index in order(len(volume), shuffled):
        values = np.rot90(volume[index]).astype(np.float32)
        yield (values - values.min()) / np.ptp(values)


def labels_from_table(images: Path, table: Path) -> list[str]:
    with table.open(newline="") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    names = sorted(name for _, _, files in os.walk(images) for name in files)
    return [rows[name.removesuffix(".jpg")]["label"] for name in names]
