"""Stores runs, packs, features and scores of each field's files, for tests/unit/legacy/test_released_fields.py:

PYTHONPATH=<a release's checkout> python -P tests/stored/write_release_fields.py tests/stored/fields/<its commit>.tar.xz

Into tests/stored/older_rules/ it stores work on data that later releases read otherwise, for test_identity_edges.py.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import rasterio

from dinotrain.cli.entry import main
from tests.support.field_files import every_kind, noise, png, write_dicom, write_hdf5, write_nifti, write_scene

HEAD = "{hidden:4,bottleneck:4,prototypes:6}"
TOY = (
    f"recipe=dinov3_vits16 model.dim=8 model.depth=1 model.heads=1 model.patch_size=4 heads.cls={HEAD} "
    f"heads.patch={HEAD} crops.global_size=16 crops.local_size=8 crops.local_count=2 batch.size=4 run.steps=4 "
    "log.every=1 log.report=false compute.device=cpu schedule.lr.warmup.steps=0 schedule.lr.peak=2e-3 "
    "schedule.lr_scaling=none model.layer_scale=1"
)
DATA = {
    "parquet": "data.path=images.parquet",
    "hdf5": "data.path=images.h5",
    "zarr": "data.path=images.zarr",
    "nifti": "data.path=head.nii.gz data.scans.window=[120,100]",
    "slides": "data.path=slides data.tiles.size=32",
    "scenes": "data.path=scenes data.tiles.size=32",
    "dicom": "data.path=dicom",
    "table": "data.path=study data.table=study.csv",
    "thick_slices": "data.path=thick.nii.gz data.scans.plane=coronal",
    "scaled_scene": "data.path=scaled.tif data.tiles.size=32",
}


def run(words):
    assert main(words.split()) == 0


def write_inputs():
    every_kind(Path())
    Path("images.arrow").unlink()
    write_nifti(Path("thick.nii.gz"), noise((20, 22, 8), np.int16), np.diag([1.0, 1, 3, 1]))
    write_scene(Path("scaled.tif"), noise((3, 64, 96), np.uint16, top=10_000))
    with rasterio.open("scaled.tif", "r+") as scene:
        scene.scales = [1e-4] * 3
    rows = ["name,label,age"]
    for number in range(8):
        frames = noise((2, 16, 16), np.int16, number)
        write_dicom(Path(f"study/scan{number}.dcm"), frames, PatientID=f"patient{number // 2}")
        rows.append(f"scan{number}.dcm,{'ab'[number // 4]},{40 + number}")
    Path("study.csv").write_text("\n".join(rows) + "\n")


def write_outputs():
    wanted = {"words": TOY.split(), "data": DATA, "losses": {}}
    for name, data in DATA.items():
        run(f"train {TOY} {data} run.dir=runs/{name} run.stop_at=2")
        run(f"train {TOY} {data} run.dir=whole")
        rows = Path("whole/metrics.jsonl").read_text().splitlines()
        wanted["losses"][name] = [json.loads(row)["loss"] for row in rows]
        shutil.rmtree("whole")
    Path("wanted.json").write_text(json.dumps(wanted))
    for name in ("table", "thick_slices"):
        run(f"pack {DATA[name]} out=packed/{name} workers=1")
        run(f"embed model=runs/dicom/backbone {DATA[name]} out=features/{name}")
    scoring = "model=runs/table/backbone train=study data.table=study.csv holdout=0.5 k=[1]"
    run(f"eval {scoring} out=scores")
    run(f"eval {scoring} compare=runs/dicom/backbone out=compared")
    run(f"curate model=runs/slides/backbone {DATA['slides']} size=8 duplicates.threshold=1 out=curated")


def write_by_older_rules():
    for folder in ("masked", "mixed"):
        Path(folder).mkdir()
    for number in range(8):
        for name in (f"masked/{number}.png", f"mixed/{number}.png"):
            Path(name).write_bytes(png(noise((16, 16, 3), seed=number + 10 * len(name))))
        Path(f"masked/{number}_mask.png").write_bytes(png(255 * np.tri(16, k=number, dtype=np.uint8)))
    write_dicom(Path("mixed/scan.dcm"), noise((1, 16, 16), np.int16))
    write_hdf5(Path("planes.h5"), x=noise((8, 16, 16)))
    write_nifti(Path("thick.nii.gz"), noise((16, 8, 6), np.int16), np.diag([1.0, 1, 3, 1]))
    sources = {
        "masked": "data.path=masked",
        "mixed": "data.path=mixed",
        "planes": "data.path=planes.h5",
        "thick": "data.path=thick.nii.gz data.scans.plane=coronal",
    }
    Path("wanted.json").write_text(json.dumps(sources))
    run(f"train {TOY} data.path=mixed run.dir=whole")
    shutil.move("whole/backbone", "model")
    shutil.rmtree("whole")
    for name, data in sources.items():
        run(f"pack {data} out=packed/{name} workers=1")
        run(f"curate model=model {data} duplicates.remove=false out=curated/{name}")
        run(f"train {TOY} data.path=curated/{name} run.dir=runs/{name} run.stop_at=2")


def without_owner(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


archive = Path(sys.argv[1]).absolute()
with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as cache:
    os.environ["DINOTRAIN_CACHE"] = cache
    os.chdir(here)
    if archive.parent.name == "older_rules":
        write_by_older_rules()
    else:
        write_inputs()
        write_outputs()
    for path in Path().rglob("*"):
        if path.name == ".claim":
            path.write_text("")
        elif path.suffix in (".json", ".jsonl", ".yaml", ".log", ".html"):
            path.write_text(path.read_text().replace(here, "@HERE@"))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=without_owner)
