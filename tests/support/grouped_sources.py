"""Every kind of source, filled with groups of look-alike images whose labels are noise.

Only the group tells an image's label, so a score above chance has seen the groups that it tests.
Each writer takes an empty folder and returns the overrides that name the data.
"""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from dinotrain.cli.entry import main
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import write_selection
from tests.support import field_files as files
from tests.support.plugged import write_plugin
from tests.support.toy import toy_overrides

GROUPS, EACH, CLASSES, SIDE = 24, 4, 4, 16
_rng = np.random.default_rng(0)
LABELS = _rng.permutation(GROUPS) % CLASSES
_LOOKS = _rng.integers(20, 200, (GROUPS, 1, 4, 4, 3)).repeat(4, 2).repeat(4, 3)
COPIES = _LOOKS.repeat(EACH, 1).astype(np.uint8)  # [groups, each, H, W, 3]
ALIKE = (COPIES + _rng.integers(0, 3, COPIES.shape)).astype(np.uint8)

PLUGIN = """
@dinotrain.register("visits")
@dataclass
class Visits(dinotrain.Dataset):
    file: str = ""
    classes = ("0", "1", "2", "3")

    def __post_init__(self):
        self.arrays = dict(np.load(self.file))

    def __len__(self):
        return len(self.arrays["x"])

    def __getitem__(self, index):
        metadata = {name: values[index] for name, values in self.arrays.items() if name not in ("x", "label")}
        return self.arrays["x"][index], self.arrays["label"][index], metadata
"""


def toy_model(run, photos, *overrides):
    overrides = f"data.path={photos}", f"run.dir={run}", "model.layer_scale=0.5", "run.steps=1", *overrides
    assert main(["train", *toy_overrides("dinov3_vits16", *overrides)]) == 0
    return run / "backbone"


def columns(images):
    """Copies need no column to show that they belong together."""
    patients = {"patient": np.arange(GROUPS).repeat(EACH)} if images is ALIKE else {}
    return {"label": LABELS.repeat(EACH), **patients}


def flat(images):
    return images.reshape(-1, SIDE, SIDE, 3)


def loose_files(images):
    names = [f"{LABELS[group]}/{group}_{number}.png" for group in range(GROUPS) for number in range(EACH)]
    return dict(zip(names, map(files.png, flat(images)), strict=True))


def folder(root, images=COPIES):
    for name, data in loose_files(images).items():
        (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "images" / name).write_bytes(data)
    return [f"train={root / 'images'}"]


def folder_and_table(root):
    rows = [f"{name},P{number // EACH}" for number, name in enumerate(loose_files(ALIKE))]
    (root / "table.csv").write_text("\n".join(["file,patient", *rows]))
    return [*folder(root, ALIKE), f"data.table={root / 'table.csv'}"]


def listed(root):
    folder(root)
    (root / "list.txt").write_text("".join(f"images/{name} {name[0]}\n" for name in loose_files(COPIES)))
    return [f"train={root / 'list.txt'}"]


def listed_with_patients(root):
    folder(root, ALIKE)
    rows = [f"images/{name},{name[0]},P{number // EACH}" for number, name in enumerate(loose_files(ALIKE))]
    (root / "list.csv").write_text("\n".join(["path,label,patient", *rows]))
    return [f"train={root / 'list.csv'}"]


def shards(root):
    with tarfile.open(root / "images.tar", "w") as tar:
        for name, data in loose_files(COPIES).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return [f"train={root / 'images.tar'}"]


def parquet(root, images=ALIKE):
    pq.write_table(pa.table({"image": list(map(files.png, flat(images))), **columns(images)}), root / "a.parquet")
    return [f"train={root / 'a.parquet'}"]


def arrow(root, images=ALIKE):
    table = pa.table({"image": list(map(files.png, flat(images))), **columns(images)})
    with pa.ipc.new_stream(str(root / "a.arrow"), table.schema) as file:
        file.write_table(table)
    return [f"train={root / 'a.arrow'}"]


def hdf5(root, images=ALIKE):
    return [f"train={files.write_hdf5(root / 'a.h5', x=flat(images), **columns(images))}"]


def zarr_group(root, images=ALIKE):
    store = zarr.open_group(root / "a.zarr", mode="w")
    for name, array in {"x": flat(images), **columns(images)}.items():
        store.create_array(name, data=array)
    return [f"train={root / 'a.zarr'}"]


def dataset(root, images=ALIKE):
    np.savez(root / "a.npz", x=flat(images), **columns(images))
    return [write_plugin(root, PLUGIN), f"train=ext:visits:file={root / 'a.npz'}"]


def _file_for_each_group(root, suffix, write):
    for group, images in enumerate(ALIKE):
        path = root / f"files/{LABELS[group]}/{group}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, images)
    return [f"train={root / 'files'}"]


def ome_zarr(root):
    def write(path, planes):
        store = zarr.open_group(path, mode="w", zarr_format=2)
        store["0"] = planes.transpose(3, 0, 1, 2)
        store.attrs["multiscales"] = [{"axes": [{"name": one} for one in "czyx"], "datasets": [{"path": "0"}]}]

    return _file_for_each_group(root, ".zarr", write)


def slides(root):
    def write(path, tiles):
        files.write_slide(path, np.hstack(tiles).repeat(2, 0).repeat(2, 1))

    return [*_file_for_each_group(root, ".svs", write), f"data.tiles.size={2 * SIDE}"]


def scenes(root):
    def write(path, tiles):
        files.write_scene(path, np.hstack(tiles).transpose(2, 0, 1))

    return [*_file_for_each_group(root, ".tif", write), f"data.tiles.size={SIDE}"]


def dicom(root):
    def write(path, frames):
        for number, frame in enumerate(frames):
            files.write_dicom(path / f"{number}.dcm", frame[..., 0].astype(np.int16), PatientID=path.name)

    return _file_for_each_group(root, "", write)


def nifti(root):
    def write(path, planes):
        files.write_nifti(path, planes[..., 0].transpose(1, 2, 0).astype(np.int16))

    return _file_for_each_group(root, ".nii.gz", write)


def write_pack(root):
    """Two shards in `root`/packs/pack, whose groups are a table's patients."""
    path, table = folder_and_table(root)
    overrides = path.replace("train=", "data.path="), table, "data.group=patient", "images_per_shard=80", "workers=1"
    assert main(["pack", *overrides, f"out={root / 'packs/pack'}"]) == 0
    return root / "packs/pack"


def selection(root, pool, chosen=range(2, GROUPS * EACH)):
    write_selection(root / "selection", str(pool), open_source(str(pool), "data.path"), np.array(chosen))
    return [f"train={root / 'selection'}"]


def mixture(root, *parts):
    entries = [f"  part{number}: {{path: '{part}'}}" for number, part in enumerate(parts)]
    (root / "mixture.yaml").write_text("\n".join(["sources:", *entries]))
    return [f"train={root / 'mixture.yaml'}"]
