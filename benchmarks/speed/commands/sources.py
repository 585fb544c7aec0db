"""A case for each data source. Both sides open the data, and read every image once into an array.

Training reads in a shuffled order, and `embed` in the stored one. A format has a case for each where that matters.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed.commands import plain_sources as plain
from benchmarks.speed.commands import source_inputs as inputs
from benchmarks.speed.commands.case import Case, Workload
from benchmarks.speed.commands.internals import private_module

Reader = Callable[[Path, bool], plain.Images]


def read_ours(name: str, shuffled: bool, settings: dict[str, Any], workload: Workload) -> None:
    source = _open_source(workload.inputs / name, settings)
    assert len(source) == workload.size
    channels = 1 if name in ("scans", "volume.nii.gz") else 3
    decoding = private_module("data.decode.pixels").Decoding(channels=channels)
    reader = private_module("data.read_ahead").ReadAhead(source)
    for image in reader.images(plain.order(len(source), shuffled), decoding):
        if isinstance(image, Exception):
            raise image


def read_plain(reader: Reader, name: str, shuffled: bool, workload: Workload) -> None:
    count = sum(1 for _ in reader(workload.inputs / name, shuffled))
    assert count == workload.size


def join_ours(workload: Workload) -> None:
    source = _open_source(workload.inputs / "images", {"table": str(workload.inputs / "table.csv")})
    assert source.labels(range(workload.size)).min() == 0


def join_plain(workload: Workload) -> None:
    plain.labels_from_table(workload.inputs / "images", workload.inputs / "table.csv")


def _open_source(path: Path, settings: dict[str, Any]) -> Any:
    schema = private_module("config.schema.data").SourceConfig
    config = private_module("config.fields").from_dict(schema, settings)
    return private_module("data.sources.opening").open_source(str(path), "data.path", config)


def reading(
    title: str,
    size: int,
    make: Callable[[Path, int], None],
    name: str,
    reader: Reader,
    peer: str,
    shuffled: bool = True,
    **settings: Any,
) -> Case:
    """`name` is the file or folder that `make` writes, and `settings` are those of `data`."""
    ours = partial(read_ours, name, shuffled, settings)
    theirs = partial(read_plain, reader, name, shuffled)
    return Case(f"read {title}" if shuffled else f"read {title}, in order", size, "images", make, ours, theirs, peer)


_parquet = partial(
    reading, size=200, make=inputs.make_arrow, name="images.parquet", reader=plain.parquet, peer="pyarrow"
)
_nifti = partial(
    reading,
    size=16,
    make=inputs.make_nifti,
    name="volume.nii.gz",
    reader=plain.sagittal_slices,
    peer="nibabel",
    scans={"plane": "sagittal"},
)
_scene = partial(
    reading, size=40, make=inputs.make_scene, name="scene.tif", reader=plain.scene, peer="rasterio", tiles={"size": 256}
)

CASES = [
    reading("folder", 200, inputs.make_folder, "images", plain.folder, "Pillow"),
    reading("list", 200, inputs.make_folder, "list.txt", plain.listed, "Pillow"),
    reading("shards", 200, inputs.make_shards, "shards", plain.shards, "tarfile"),
    reading("npy", 100, inputs.make_npy, "images", plain.npy, "NumPy"),
    reading("Arrow", 200, inputs.make_arrow, "images.arrow", plain.arrow, "pyarrow"),
    _parquet("Parquet"),
    _parquet("Parquet beyond the cache", cache_gib=0),
    _parquet("Parquet beyond the cache", shuffled=False, cache_gib=0),
    _parquet("Parquet beyond the cache and the memory", make=inputs.make_large_parquet, cache_gib=0),
    reading("HDF5", 200, inputs.make_hdf5, "images.h5", plain.hdf5, "h5py"),
    reading("compressed HDF5", 20, inputs.make_compressed_hdf5, "images.h5", plain.whole_hdf5, "h5py"),
    reading("compressed HDF5", 20, inputs.make_compressed_hdf5, "images.h5", plain.whole_hdf5, "h5py", shuffled=False),
    reading("Zarr", 50, inputs.make_zarr, "images.zarr", plain.whole_zarr, "zarr"),
    reading("Zarr with a chunk for each image", 50, inputs.make_zarr_by_image, "images.zarr", plain.zarr_array, "zarr"),
    _scene("GeoTIFF tiles"),
    _scene("GeoTIFF tiles", shuffled=False),
    reading("slide tiles", 40, inputs.make_slide, "slide.svs", plain.slide, "OpenSlide"),
    reading("DICOM", 40, inputs.make_dicom, "scans", plain.dicom, "pydicom"),
    _nifti("sagittal NIfTI slices"),
    _nifti("sagittal NIfTI slices beyond the cache", shuffled=False, cache_gib=0),
    Case("join a table", 5000, "rows", inputs.make_table, join_ours, join_plain, "csv"),
]
