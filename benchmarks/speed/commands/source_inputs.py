"""The inputs of the sources' cases, each written by its format's own library, with its defaults unless stated."""

import csv
import io
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 224  # of photographs and arrays
TILE = 256  # of tiles and scans
CLASSES = 10
_DISTINCT = 16


def picture(seed: int, side: int) -> np.ndarray:
    """Smooth colours with some noise, which compress about as a photograph does."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(40, 180, (side // 16, side // 16, 3), dtype=np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))
    return smooth + rng.integers(0, 12, (side, side, 1), dtype=np.uint8)


def pictures(count: int, side: int = SIDE) -> np.ndarray:
    distinct = np.stack([picture(seed, side) for seed in range(_DISTINCT)])
    return distinct[np.arange(count) % _DISTINCT]


def jpegs(count: int, side: int = SIDE) -> Iterator[bytes]:
    """A comment makes each file differ, or Parquet would store it once."""
    files = []
    for pixels in pictures(_DISTINCT, side):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=90, comment=b"number..")
        files.append(file.getvalue())
    for number in range(count):
        yield files[number % _DISTINCT].replace(b"number..", b"%08d" % number)


def _mosaic(tiles: int) -> np.ndarray:
    """Four rows of tiles."""
    grid = pictures(tiles, TILE).reshape(4, tiles // 4, TILE, TILE, 3)
    return grid.swapaxes(1, 2).reshape(4 * TILE, -1, 3)


def make_folder(folder: Path, count: int) -> None:
    """With a list of its files."""
    lines = []
    for number, data in enumerate(jpegs(count)):
        name = f"images/{number % CLASSES}/{number:06d}.jpg"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        lines.append(f"{name} {number % CLASSES}\n")
    (folder / "list.txt").write_text("".join(lines))


def make_shards(folder: Path, count: int) -> None:
    (folder / "shards").mkdir()
    with tarfile.open(folder / "shards/0.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, data in enumerate(jpegs(count)):
            member = tarfile.TarInfo(f"{number:06d}.jpg")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def make_npy(folder: Path, count: int) -> None:
    (folder / "images").mkdir()
    for number, pixels in enumerate(pictures(count)):
        np.save(folder / f"images/{number:06d}.npy", pixels)


def make_arrow(folder: Path, count: int) -> None:
    """Cells as the datasets library has them. The Parquet file has one row group."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    cells = [{"bytes": data, "path": f"{number}.jpg"} for number, data in enumerate(jpegs(count))]
    table = pa.table({"image": cells, "label": np.arange(count) % CLASSES})
    pq.write_table(table, folder / "images.parquet")
    with pa.ipc.new_stream(str(folder / "images.arrow"), table.schema) as file:
        file.write_table(table, 100)


def make_large_parquet(folder: Path, count: int) -> None:
    """Photographs of about 100 KB, in row groups of 100 as the datasets library writes images."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"image": [{"bytes": data, "path": None} for data in jpegs(count, 576)]})
    pq.write_table(table, folder / "images.parquet", row_group_size=100)


def make_hdf5(folder: Path, count: int) -> None:
    import h5py

    with h5py.File(folder / "images.h5", "w") as file:
        file["images"] = pictures(count)


def make_compressed_hdf5(folder: Path, count: int) -> None:
    """h5py chooses chunks that span many images."""
    import h5py

    with h5py.File(folder / "images.h5", "w") as file:
        file.create_dataset("images", data=pictures(count), compression="gzip", compression_opts=1)


def make_zarr(folder: Path, count: int) -> None:
    """zarr chooses chunks that span many images."""
    import zarr

    zarr.create_array(folder / "images.zarr", data=pictures(count))


def make_zarr_by_image(folder: Path, count: int) -> None:
    """With one image in each chunk."""
    import zarr

    zarr.create_array(folder / "images.zarr", data=pictures(count), chunks=(1, SIDE, SIDE, 3))


def make_scene(folder: Path, tiles: int) -> None:
    """In strips, as GDAL writes by default."""
    import rasterio

    bands = np.moveaxis(_mosaic(tiles), 2, 0).astype(np.uint16) * 16
    count, height, width = bands.shape
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    with rasterio.open(folder / "scene.tif", "w", "GTiff", width, height, count, dtype="uint16", **place) as file:
        file.write(bands)


def make_slide(folder: Path, tiles: int) -> None:
    """Aperio's layout, with JPEG tiles and three levels."""
    import tifffile

    whole = Image.fromarray(_mosaic(tiles))
    about = "Aperio Image Library\n|AppMag = 20|MPP = 0.5"
    with tifffile.TiffWriter(folder / "slide.svs") as file:
        for factor in (1, 4, 16):
            level = np.asarray(whole.reduce(factor))
            file.write(level, tile=(TILE, TILE), compression="jpeg", description=about, metadata=None)


def make_dicom(folder: Path, count: int) -> None:
    import pydicom
    from pydicom.uid import CTImageStorage, generate_uid

    (folder / "scans").mkdir()
    for number, pixels in enumerate(pictures(count, 2 * TILE)):
        scan = pydicom.Dataset()
        scan.SOPClassUID = CTImageStorage
        scan.SOPInstanceUID = generate_uid()
        scan.set_pixel_data(pixels[..., 0].astype(np.int16) * 8, "MONOCHROME2", 16)
        scan.update({"PatientID": str(number % CLASSES), "RescaleSlope": 1, "RescaleIntercept": -1024})
        scan.update({"WindowCenter": 40, "WindowWidth": 400})
        scan.save_as(folder / f"scans/{number:06d}.dcm", enforce_file_format=True)


def make_nifti(folder: Path, slices: int) -> None:
    """One volume, with so many sagittal slices."""
    import nibabel

    volume = pictures(slices, TILE)[..., 0].astype(np.int16) * 8
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / "volume.nii.gz")


def make_table(folder: Path, rows: int) -> None:
    """A row for each file of a folder, by its name without the suffix.

    The join reads no image, so the files are empty.
    """
    names = [f"{number % CLASSES}/{number:06d}.jpg" for number in range(rows)]
    for number in range(CLASSES):
        (folder / f"images/{number}").mkdir(parents=True)
    for name in names:
        (folder / "images" / name).touch()
    with (folder / "table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "label", "patient", "age"])
        for number in np.random.default_rng(0).permutation(rows).tolist():
            writer.writerow([f"{number:06d}", f"grade{number % 3}", f"p{number // 20}", number % 90])
