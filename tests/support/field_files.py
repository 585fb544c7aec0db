"""Small files of each field, written by the field's own library."""

import io
import json

import h5py
import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import rasterio
import tifffile
import zarr
from PIL import Image
from pydicom.uid import CTImageStorage, generate_uid


def noise(shape, dtype=np.uint8, seed=0, top=200):
    return np.random.default_rng(seed).integers(40, top, shape).astype(dtype)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def image_table(images):
    """As the datasets library lays it out."""
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["zebra", "ant"]}}
    columns = {
        "image": [{"bytes": png(image), "path": f"{n}.png"} for n, image in enumerate(images)],
        "label": [n % 2 for n in range(len(images))],
        "site": [f"site{n // 4}" for n in range(len(images))],
    }
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def write_parquet(path, images):
    pq.write_table(image_table(images), path, row_group_size=5)
    return path


def write_arrow(path, images, writer=pa.ipc.new_stream):
    with writer(str(path), (table := image_table(images)).schema) as file:
        file.write_table(table, 5)
    return path


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    return path


def write_zarr(path, array, **options):
    zarr.create_array(path, data=array, chunks=(2, *array.shape[1:]), **options)
    return path


def write_slide(path, pixels, microns=0.25):
    """Aperio's layout, with a second level at a quarter of the size."""
    path.parent.mkdir(exist_ok=True, parents=True)
    about = f"Aperio Image Library\n|AppMag = {10 / microns:g}|MPP = {microns}" if microns else "Aperio Image Library"
    with tifffile.TiffWriter(path) as file:
        for level in (pixels, np.asarray(Image.fromarray(pixels).reduce(4))):
            file.write(level, tile=(64, 64), compression="zlib", description=about, metadata=None, photometric="rgb")
    return path


def write_scene(path, bands, nodata=None):
    path.parent.mkdir(exist_ok=True, parents=True)
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6), "nodata": nodata}
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], dtype=bands.dtype, compress="deflate", **place) as file:
        file.write(bands)
    return path


def write_dicom(path, frames, kind="MONOCHROME2", **tags):
    path.parent.mkdir(exist_ok=True, parents=True)
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = CTImageStorage, generate_uid()
    scan.set_pixel_data(frames, kind, 8 * frames.itemsize)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)
    return path


def write_nifti(path, volume, affine=None):
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4) if affine is None else affine), path)
    return path


def every_kind(folder):
    """A path of each kind, with 24 images that a network for RGB can take."""
    images = noise((24, 20, 24, 3))
    for number in range(2):
        write_slide(folder / f"slides/{number}.svs", noise((96, 128, 3), seed=number))
        write_scene(folder / f"scenes/{number}.tif", noise((3, 96, 128), np.uint16, number, 60_000))
        write_dicom(folder / f"dicom/{number}.dcm", noise((12, 20, 24), np.int16, number), PatientID=str(number))
    return {
        "parquet": write_parquet(folder / "images.parquet", images),
        "arrow": write_arrow(folder / "images.arrow", images),
        "hdf5": write_hdf5(folder / "images.h5", x=images),
        "zarr": write_zarr(folder / "images.zarr", images.transpose(0, 3, 1, 2)),
        "nifti": write_nifti(folder / "head.nii.gz", noise((20, 22, 24), np.int16)),
        **{name: folder / name for name in ("slides", "scenes", "dicom")},
    }
