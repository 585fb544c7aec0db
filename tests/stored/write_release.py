"""Stores one small example of every format, for tests/unit/legacy/test_released.py.

Run it with a release first on the path:

PYTHONPATH=<its checkout> python -P tests/stored/write_release.py tests/stored/<its commit>.tar.xz
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder

HEAD = "{hidden:8,bottleneck:4,prototypes:10}"
TOY = (
    f"recipe=dinov3_vits16 model.dim=16 model.depth=1 model.heads=2 model.patch_size=4 heads.cls={HEAD} "
    f"heads.patch={HEAD} crops.global_size=16 crops.local_size=8 crops.local_count=2 batch.size=4 run.steps=6 "
    "log.every=1 compute.device=cpu schedule.lr.warmup.steps=0 schedule.lr.peak=2e-3 schedule.lr_scaling=none "
    "model.layer_scale=1"  # the recipe's leaves all features alike, and rounding would decide k-NN
)
rng = np.random.default_rng(0)


def run(words):
    assert main(words.split()) == 0


def picture():
    return Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize((20, 20), Image.Resampling.NEAREST)


def write_inputs():
    for number in range(16):
        (folder := Path("images", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        picture().save(folder / f"{number}.png")
    picture().save("images/a/newer.jp2")
    Path("shards").mkdir()
    with tarfile.open("shards/unsorted.tar", "w") as tar:
        for name in (f"{number}.{field}" for field in ("png", "mask.png") for number in range(8)):
            picture().save(file := io.BytesIO(), "PNG")
            entry = tarfile.TarInfo(name)
            entry.size = file.tell()
            tar.addfile(entry, io.BytesIO(file.getvalue()))


def write_outputs():
    run("pack data.path=images out=packed images_per_shard=6 workers=1")
    run(f"train {TOY} data.path=images run.dir=runs/images run.stop_at=3")
    run("embed model=runs/images/backbone data.path=images out=features images_per_shard=6")
    run("eval model=runs/images/backbone train=images holdout=0.3 k=[3] out=scores")
    run("curate model=runs/images/backbone data.path=images size=8 duplicates.threshold=1 curated=packed out=curated")
    run("export model=runs/images out=exported")
    shutil.copytree("runs/images/backbone", "backbone")
    wanted = {"words": TOY.split(), "losses": {}}
    for name, data in {"images": "images", "shards": "shards", "mixture": "curated/mixture.yaml"}.items():
        run(f"train {TOY} data.path={data} run.dir=runs/{name} run.stop_at=3")
        run(f"train {TOY} data.path={data} run.dir=whole")
        wanted["losses"][name] = [
            json.loads(row)["loss"] for row in Path("whole/metrics.jsonl").read_text().splitlines()
        ]
        shutil.rmtree("whole")
    backbone, ramp = dinotrain.load_backbone("backbone"), torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
    Path("wanted.json").write_text(json.dumps(wanted | {"cls": backbone(ramp).cls[0].tolist()}))
    torch.save(backbone, "backbone.pt")  # after a pass, so with what that has cached
    config = load_config([*TOY.split(), "data.path=images", "run.dir=runs/images"])
    launch = LaunchFolder.create(RunFolder(Path("runs/images")), config)
    launch.record_job("41", "stopped")
    launch.say("warning: job 41 crashed; requeuing")
    shutil.rmtree(launch.code)


def without_owner(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


archive = Path(sys.argv[1]).absolute()
with tempfile.TemporaryDirectory() as here:
    os.chdir(here)
    write_inputs()
    write_outputs()
    for path in Path().rglob("*"):
        if path.name == ".claim":
            path.write_text("")
        elif path.suffix in (".json", ".jsonl", ".yaml", ".log", ".html"):
            path.write_text(path.read_text().replace(here, "@HERE@"))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=without_owner)
