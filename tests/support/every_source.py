"""The same images as every kind of source. Each writer returns the overrides that name its source."""

import io
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import write_selection
from tests.support import field_files as files
from tests.support.field_files import noise
from tests.support.paths import ROOT
from tests.support.plugged import write_plugin

COUNT, SIDE = 40, 16
STACK = """
@dinotrain.register("stack")
@dataclass
class Stack(dinotrain.Dataset):
    file: Path

    def __post_init__(self):
        self.images = np.load(self.file)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]
"""
MODEL = f"model={ROOT / 'tests/stored/run_format_1'}"
IMAGES = noise((COUNT, SIDE, SIDE, 3))


def folder(root, images):
    """Of PPM files, whose size says nothing of their pixels."""
    (root / "images").mkdir()
    for number, image in enumerate(images):
        (root / f"images/{number:02}.ppm").write_bytes(b"P6 %d %d 255\n" % (SIDE, SIDE) + image.tobytes())
    return [f"data.path={root / 'images'}"]


def listed(root, images):
    folder(root, images)
    (root / "list.txt").write_text("".join(f"images/{number:02}.ppm\n" for number in range(len(images))))
    return [f"data.path={root / 'list.txt'}"]


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


def shards(root, images):
    for number, part in enumerate(np.split(images, 2)):
        members = {f"{number}_{place}.png": files.png(image) for place, image in enumerate(part)}
        write_tar(root / f"shards/{number}.tar", members)
    return [f"data.path={root / 'shards'}"]


def parquet(root, images):
    return [f"data.path={files.write_parquet(root / 'images.parquet', images)}"]


def arrow(root, images):
    return [f"data.path={files.write_arrow(root / 'images.arrow', images)}"]


def table_of_paths(count):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.table({"image": pa.array([{"path": f"images/{number:02}.ppm"} for number in range(count)], kind)})


def parquet_of_paths(root, images):
    folder(root, images)
    pq.write_table(table_of_paths(len(images)), root / "paths.parquet", row_group_size=7)
    return [f"data.path={root / 'paths.parquet'}"]


def hdf5(root, images):
    return [f"data.path={files.write_hdf5(root / 'images.h5', x=images)}", "data.arrays.axes=NHWC"]


def hdf5_of_links(root, images):
    files.write_hdf5(root / "pixels.h5", x=images)
    with h5py.File(root / "links.h5", "w") as file:
        file["x"] = h5py.ExternalLink("pixels.h5", "x")
    return [f"data.path={root / 'links.h5'}", "data.arrays.axes=NHWC"]


def zarr(root, images):
    return [f"data.path={files.write_zarr(root / 'images.zarr', images)}", "data.arrays.axes=NHWC"]


def nifti(root, images):
    (root / "volumes").mkdir()
    for number, part in enumerate(np.split(images[..., 0].astype(np.int16), 2)):
        files.write_nifti(root / f"volumes/{number}.nii", part.transpose(1, 2, 0))
    return [f"data.path={root / 'volumes'}"]


def dicom(root, images):
    for number, frames in enumerate(np.split(images[..., 0].astype(np.int16), 4)):
        tags = {"PatientID": f"patient{number}", "SOPInstanceUID": f"1.2.{number}"}
        files.write_dicom(root / f"scans/{number}.dcm", frames, **tags)
    return [f"data.path={root / 'scans'}"]


def mosaics(images):
    """Two pictures of 4 × 5 images."""
    return images.reshape(2, 4, 5, SIDE, SIDE, 3).swapaxes(2, 3).reshape(2, 4 * SIDE, 5 * SIDE, 3)


def slides(root, images):
    for number, pixels in enumerate(mosaics(images)):
        files.write_slide(root / f"slides/{number}.svs", pixels)
    return [f"data.path={root / 'slides'}", f"data.tiles.size={SIDE}"]


def scenes(root, images):
    for number, pixels in enumerate(mosaics(images)):
        files.write_scene(root / f"scenes/{number}.tif", pixels.transpose(2, 0, 1))
    return [f"data.path={root / 'scenes'}", f"data.tiles.size={SIDE}"]


def mixture(root, images):
    first, second = np.split(images, 2)
    folder(root, first)
    parquet(root, second)
    (root / "mix.yaml").write_text("sources: {loose: {path: images}, rows: {path: images.parquet}}")
    return [f"data.path={root / 'mix.yaml'}"]


def selection(root, images):
    """It names its pool by an absolute path, so a copy of it reads the same pool."""
    parquet(root, np.concatenate([images, images[:2] // 2]))
    pool = str(root / "images.parquet")
    write_selection(root / "chosen", pool, open_source(pool, "data.path"), np.arange(len(images)))
    return [f"data.path={root / 'chosen'}"]


def dataset(root, images):
    np.save(root / "stack.npy", images)
    return [write_plugin(root, STACK), "data.path=ext:stack", f"ext.stack.file={root / 'stack.npy'}"]


WRITERS = [
    *(folder, listed, shards, parquet, parquet_of_paths, arrow, hdf5, hdf5_of_links, zarr),
    *(nifti, dicom, slides, scenes, mixture, selection, dataset),
]
