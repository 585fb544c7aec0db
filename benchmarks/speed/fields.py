"""Measures a worker's memory on a huge slide, shuffled reads of Parquet and shards, and the cost of partial training.

example:
  python -m benchmarks.speed.fields slide parquet adapt --out bench-fields.json
"""

import argparse
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.support.images import write_generated_jpegs
from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.cli.entry import main
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.read_ahead import ReadAhead
from dinotrain.data.sources.opening import open_data
from dinotrain.resolve.training import load_config
from dinotrain.runs.records import read_records

Rows = Iterator[tuple[str, dict[str, Any]]]
SIDE = 50_000  # of the slide, in pixels
TILE = 256
IMAGES = 2000  # in the Parquet file
ADAPT_BATCH = 4
_SMALL = "model.dim=64", "model.depth=1", "model.heads=2", "heads.cls.hidden=64", "heads.patch.hidden=64"


def slide(scratch: Path) -> Rows:
    """The peak memory of a loader worker, on a pyramid of JPEG tiles that all show tissue."""
    import imagecodecs
    import tifffile

    tile = imagecodecs.jpeg8_encode(np.random.default_rng(0).integers(120, 140, (TILE, TILE, 3), dtype=np.uint8), 60)
    path = scratch / "slide.svs"
    form: dict[str, Any] = {"dtype": np.uint8, "tile": (TILE, TILE), "metadata": None, "compression": "jpeg"}
    form |= {"photometric": "rgb", "description": "Aperio Image Library\n|MPP = 0.25"}
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for side in (SIDE, SIDE // 4, SIDE // 16, SIDE // 32):
            tiles = [bytes(tile)] * math.ceil(side / TILE) ** 2
            file.write(iter(tiles), shape=(side, side, 3), **form)

    overrides = ["recipe=continue_pathology", "run.needs=[]", *_SMALL, f"data.path={path}", "data.workers=2"]
    command = _train_command(scratch / "run", *overrides, "run.steps=20", "batch.size=32")
    yield f"a worker on a slide of {SIDE:,} × {SIDE:,}", _worker_memory(command)


def parquet(scratch: Path) -> Rows:
    """Groups of 100 rows with Snappy, as the datasets library writes images. The first pass fills the cache."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    photos = [file.read_bytes() for file in sorted(write_generated_jpegs(scratch / "jpegs").rglob("*.jpg"))]
    cells = []
    for number in range(IMAGES):
        repeat, photo = divmod(number, len(photos))
        # Padding before the end marker makes each file differ, or Parquet would store it once.
        cells.append({"bytes": photos[photo][:-2] + bytes(repeat) + b"\xff\xd9"})
    path = scratch / "images.parquet"
    pq.write_table(pa.table({"image": cells}), path, row_group_size=100)
    main(["pack", f"data.path={path}", f"out={scratch / 'shards'}", "workers=1"])
    os.environ["DINOTRAIN_CACHE"] = str(scratch / "empty")
    for label, data, images, *more in (
        ("shards", scratch / "shards", IMAGES),
        ("Parquet, first pass", path, IMAGES),
        ("Parquet, later passes", path, IMAGES),
        ("Parquet, data.cache_gib=0", path, IMAGES // 10, "data.cache_gib=0"),
    ):
        started = time.perf_counter()
        source = open_data(load_config(["recipe=continue", f"data.path={data}", *more]))
        for _ in ReadAhead(source).images(source.stream(0, 0, images).tolist(), Decoding()):
            pass
        yield f"{label}, read and decoded", {"images_per_s": images / (time.perf_counter() - started)}


def adapt(scratch: Path) -> Rows:
    """The time and memory of a step that trains all blocks, the last four, or LoRA adapters."""
    start = ["recipe=continue", "init.weights=facebook/dinov2-small", "run.steps=4"]
    data = [f"data.path={write_generated_jpegs(scratch / 'jpegs')}", f"batch.size={ADAPT_BATCH}", "eval.holdout=0"]
    for number, override in enumerate(("adapt.last_blocks=null", "adapt.last_blocks=4", "adapt.lora_rank=16")):
        run = scratch / f"adapt{number}"
        command = _train_command(run, *start, *data, override)
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(f"benchmarks: {shlex.join(command)} failed")
        yield override, _step_figures(run)


def _train_command(run: Path, *overrides: str) -> list[str]:
    return [sys.executable, "-m", "dinotrain", "train", *overrides, "log.every=1", f"run.dir={run}"]


def _worker_memory(command: list[str]) -> dict[str, Any]:
    """Run the command, and return the most memory that any of its child processes was seen to hold."""
    job = psutil.Popen(command, stdout=subprocess.DEVNULL)
    resident = private = 0
    while job.poll() is None:
        with suppress(psutil.Error):
            for worker in job.children():
                memory = worker.memory_full_info()
                resident = max(resident, memory.rss)
                private = max(private, memory.uss)
        time.sleep(0.5)
    if job.returncode:
        sys.exit(f"benchmarks: {shlex.join(command)} failed")
    return {"rss_mib": resident / 2**20, "private_mib": private / 2**20}


def _step_figures(run: Path) -> dict[str, Any]:
    records = read_records(run / "metrics.jsonl")[1:]  # The first step warms up.
    seconds = [ADAPT_BATCH / record["images_per_s"] for record in records]
    return {
        "step_s": statistics.median(seconds),
        "step_s_range": [min(seconds), max(seconds)],
        "peak_memory_mib": records[-1]["peak_memory_mib"],
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (slide, parquet, adapt)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("bench-fields.json"))
    options = parser.parse_args()
    rows: dict[str, Any] = {}
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DINOTRAIN_CACHE"] = f"{folder}/cache"
            rows |= parts[name](Path(folder))
    command = shlex.join(["python", "-m", "benchmarks.speed.fields", *sys.argv[1:]])
    options.out.write_text(json.dumps(describe() | {"command": command, "rows": rows}, indent=1) + "\n")
    print(format_table(rows))
