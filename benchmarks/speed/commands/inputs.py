"""The inputs of the commands' and functions' cases."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[3]
CLASSES = 10
SIDE = 96
TRAINING_IMAGES = 256
QUERIES = 100
DEMO = "recipe=demo compute.precision=float32 eval.holdout=0 log.report=false"


def make_images(folder: Path, count: int) -> None:
    """JPEGs in `images/<class>/`. Each is smooth noise around its class's pattern, so that features cluster."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 255, (CLASSES, 6, 6, 3))
    for number in range(count):
        label = number % CLASSES
        coarse = np.clip(patterns[label] + rng.normal(0, 80, patterns[label].shape), 0, 255).astype(np.uint8)
        path = folder / "images" / str(label) / f"{number:05d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(path, quality=90)


def make_training_images(folder: Path, steps: int) -> None:
    make_images(folder, TRAINING_IMAGES)


def make_model(folder: Path, blocks: int) -> None:
    """The demo's ViT after one step, in `model/`. Both dinotrain and transformers open that folder."""
    _train_one_step(folder, blocks)
    shutil.move(folder / "run/backbone", folder / "model")
    shutil.rmtree(folder / "run")


def make_images_and_model(folder: Path, count: int) -> None:
    make_images(folder, count)
    make_model(folder, blocks=2)


def make_heads_and_features(folder: Path, count: int) -> None:
    """Beside the images and the model: the heads `classifier/` and `segmenter/`, and the images' `features/`."""
    import dinotrain

    make_images_and_model(folder, count)
    make_images(folder / "queries", QUERIES)
    for path in (folder / "queries/images").glob("*/*.jpg"):
        mask = folder / "queries/masks" / path.parent.name / f"{path.stem}.png"
        mask.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).convert("L").point(lambda grey: grey // 100).save(mask)

    model = folder / "model"
    dense = {"task": "segmentation", "image_size": 28, "steps": 20, "lr": 0.01, "data": {"group": "image"}}
    with contextlib.redirect_stdout(io.StringIO()):
        dinotrain.evaluate(
            task="logistic", model=model, train=folder / "images", holdout=0.2, out=folder / "classifier"
        )
        dinotrain.evaluate(model=model, train=folder / "queries", holdout=0.2, out=folder / "segmenter", **dense)
        dinotrain.embed(model=model, data=folder / "images", out=folder / "features")


def make_long_run(folder: Path, records: int) -> None:
    """A finished run in `run/`, whose `metrics.jsonl` has that many records."""
    _train_one_step(folder, blocks=2)
    metrics = folder / "run/metrics.jsonl"
    first = json.loads(metrics.read_text().splitlines()[0])
    rng = np.random.default_rng(0)
    with metrics.open("w") as file:
        for step in range(1, records + 1):
            factor = rng.uniform(0.9, 1.1)
            record = {name: value * factor if isinstance(value, float) else value for name, value in first.items()}
            file.write(json.dumps(record | {"step": step}) + "\n")


def make_shards(folder: Path, count: int) -> None:
    """Tars of 1,000 images in `shards/`, without an index."""
    make_images(folder, 100)
    images = [path.read_bytes() for path in sorted(folder.glob("images/*/*.jpg"))]
    (folder / "shards").mkdir()
    for first in range(0, count, 1000):
        with tarfile.open(folder / f"shards/{first:06d}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for number in range(first, min(first + 1000, count)):
                data = images[number % len(images)]
                member = tarfile.TarInfo(f"{number:06d}.jpg")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


def make_official_run(folder: Path, blocks: int) -> None:
    """An output folder of the official trainer, in `official/`.

    Writing it takes private names of this checkout, so a new process does that. This one imports the timed checkout.
    """
    program = (
        "import pathlib, sys; from benchmarks.speed.importing import write_output_folder; "
        f"write_output_folder(pathlib.Path(sys.argv[1]), 'vit_small', {blocks}, prototypes=512)"
    )
    subprocess.run([sys.executable, "-c", program, folder / "official"], cwd=ROOT, check=True)


def make_nothing(folder: Path, size: int) -> None:
    """For a case that reads no files of its own."""


def _train_one_step(folder: Path, blocks: int) -> None:
    import dinotrain

    overrides = [*DEMO.split(), "run.steps=1", "batch.size=8", "batch.micro=8", f"model.depth={blocks}"]
    make_images(folder / "few", 20)
    with contextlib.redirect_stdout(io.StringIO()):
        dinotrain.fit(dinotrain.load_config(*overrides, data=folder / "few/images", run={"dir": folder / "run"}))
