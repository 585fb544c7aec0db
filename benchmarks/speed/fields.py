"""A worker's memory on a huge slide, shuffled reads of Parquet against shards, and the cost of training less.

example:
  python -m benchmarks.speed.fields slide parquet adapt --out bench-fields.json
"""

import argparse
import json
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
SIDE, TILE, IMAGES = 50_000, 256, 2000
_SMALL = "model.dim=64", "model.depth=1", "model.heads=2", "heads.cls.hidden=64", "heads.patch.hidden=64"


def slide(scratch: Path) -> Rows:
    """A pyramid of JPEG tiles, all tissue."""
    import imagecodecs
    import tifffile

    tile = imagecodecs.jpeg8_encode(np.random.default_rng(0).integers(120, 140, (TILE, TILE, 3), dtype=np.uint8), 60)
    with tifffile.TiffWriter(path := scratch / "slide.svs", bigtiff=True) as file:
        for side in (SIDE, SIDE // 4, SIDE // 16, SIDE // 32):
            form: dict[str, Any] = {"shape": (side, side, 3), "dtype": np.uint8, "tile": (TILE, TILE), "metadata": None}
            form |= {"compression": "jpeg", "photometric": "rgb", "description": "Aperio Image Library\n|MPP = 0.25"}
            file.write(iter([bytes(tile)] * (-(-side // TILE)) ** 2), **form)
    words = "recipe=continue_pathology", "run.needs=[]", *_SMALL, f"data.path={path}", "data.workers=2", "run.steps=20"
    yield (
        f"a worker on a slide of {SIDE:,} × {SIDE:,}",
        _train(scratch / "run", *words, "batch.size=32", of_workers=True),
    )


def parquet(scratch: Path) -> Rows:
    """Groups of 100 rows with Snappy, as the datasets library writes images. The first pass fills the cache."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    photos = [file.read_bytes() for file in sorted(write_generated_jpegs(scratch / "jpegs").rglob("*.jpg"))]
    cells = [{"bytes": photos[n % len(photos)][:-2] + b"\0" * (n // len(photos)) + b"\xff\xd9"} for n in range(IMAGES)]
    pq.write_table(pa.table({"image": cells}), path := scratch / "images.parquet", row_group_size=100)
    main(["pack", f"data.path={path}", f"out={scratch / 'shards'}", "workers=1"])
    os.environ["DINOTRAIN_CACHE"] = str(scratch / "empty")
    for label, data, images, *more in (
        ("shards", scratch / "shards", IMAGES),
        ("Parquet, first pass", path, IMAGES),
        ("Parquet, later passes", path, IMAGES),
        ("Parquet, data.cache_gib=0", path, IMAGES // 10, "data.cache_gib=0"),
    ):
        started, source = time.perf_counter(), open_data(load_config(["recipe=continue", f"data.path={data}", *more]))
        for _ in ReadAhead(source).images(source.stream(0, 0, images).tolist(), Decoding()):
            pass
        yield f"{label}, read and decoded", {"images_per_s": images / (time.perf_counter() - started)}


def adapt(scratch: Path) -> Rows:
    words = "recipe=continue", "init.weights=facebook/dinov2-small", "schedule.backbone_freeze.steps=0", "run.steps=4"
    words_of_data = f"data.path={write_generated_jpegs(scratch / 'jpegs')}", "batch.size=4", "eval.holdout=0"
    for number, own in enumerate(("adapt.last_blocks=null", "adapt.last_blocks=4", "adapt.lora_rank=16")):
        yield own, _train(scratch / f"adapt{number}", *words, *words_of_data, own)


def _train(run: Path, *words: str, of_workers: bool = False) -> dict[str, Any]:
    command = [sys.executable, "-m", "dinotrain", "train", *words, "log.every=1", f"run.dir={run}"]
    job, memory = psutil.Popen(command, stdout=subprocess.DEVNULL), [(0.0, 0.0)]
    while job.poll() is None:
        with suppress(psutil.Error):
            found = [worker.memory_full_info() for worker in job.children()] if of_workers else []
            memory += [(one.rss / 2**20, one.uss / 2**20) for one in found]
        time.sleep(0.5)
    if job.returncode:
        sys.exit(f"benchmarks: {shlex.join(command)} failed")
    if of_workers:
        return dict(zip(("rss_mib", "private_mib"), map(max, zip(*memory, strict=True)), strict=True))
    records = read_records(run / "metrics.jsonl")[1:]
    seconds = [4 / record["images_per_s"] for record in records]
    timing = {"step_s": statistics.median(seconds), "step_s_range": [min(seconds), max(seconds)]}
    return timing | {"peak_memory_mib": records[-1]["peak_memory_mib"]}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (slide, parquet, adapt)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("bench-fields.json"))
    options, rows = parser.parse_args(), dict[str, Any]()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DINOTRAIN_CACHE"] = f"{folder}/cache"
            rows |= parts[name](Path(folder))
    command = shlex.join(["python", "-m", "benchmarks.speed.fields", *sys.argv[1:]])
    options.out.write_text(json.dumps(describe() | {"command": command, "rows": rows}, indent=1) + "\n")
    print(format_table(rows))
