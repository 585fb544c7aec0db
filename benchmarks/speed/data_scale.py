"""Measures the time to index and open a data set, and a loader worker's memory, as the number of images grows."""

import io
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.support.synthetic import write_synthetic_shards
from dinotrain.config.schema.run import BatchConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.shards.indexing import Indexing
from dinotrain.data.sources.base import Slots, Source
from dinotrain.data.sources.opening import open_source

Rows = Iterator[tuple[str, dict[str, Any]]]
_FILES_PER_SHARD = 2000


def measure_scale(config: Config) -> Rows:
    images = open_source(config.data.path, "data.path")
    with tempfile.TemporaryDirectory() as scratch:
        huge = write_synthetic_shards(Path(scratch) / "huge", images)
        for step in (0, 1_000_000):
            shown = subprocess.check_output([sys.executable, "-m", __name__, str(huge), str(step)])
            yield f"1.7B images: imports, opening and the batch of step {step:,}", json.loads(shown)
        for files in (20_000, 200_000):
            yield from _indexing(Path(scratch) / str(files), images, files)
        yield from _worker_memory("shards", config, open_source(str(huge), "data.path"))
        yield from _worker_memory("200,000 files", config, open_source(f"{scratch}/200000/files", "data.path"))


def _write_files_and_shards(folder: Path, images: Source, files: int) -> None:
    """Write that many images as `files/` and as `shards/`. Nearly all are hard links, so they take little space."""
    (folder / "shards").mkdir(parents=True)
    first_shard = folder / "shards/0.tar"
    with tarfile.open(first_shard, "w") as tar:
        for number in range(_FILES_PER_SHARD):
            entry = tarfile.TarInfo(f"{number}.jpg")
            entry.size = 2000
            tar.addfile(entry, io.BytesIO(bytes(entry.size)))
    for number in range(files // _FILES_PER_SHARD):
        if number:
            (folder / f"shards/{number}.tar").hardlink_to(first_shard)
        subfolder = folder / f"files/{number}"
        subfolder.mkdir(parents=True)
        image = Path(shutil.copy(images.locate(number % len(images)), subfolder / "0.jpg"))
        for other in range(1, _FILES_PER_SHARD):
            (subfolder / f"{other}.jpg").hardlink_to(image)


def _indexing(folder: Path, images: Source, files: int) -> Rows:
    _write_files_and_shards(folder, images, files)
    for kind in ("files", "shards"):
        times = []
        for _ in range(3):
            started = time.perf_counter()
            assert len(open_source(str(folder / kind), "data.path", indexing=Indexing(anew=True))) == files
            times.append(time.perf_counter() - started)
        yield f"indexing {files:,} images as {kind}", {"seconds": sorted(times)[1]}


def _worker_memory(name: str, config: Config, source: Source) -> Rows:
    from dinotrain.data.loader import Workers, step_batches  # At the top, torch would add to the figures.
    from dinotrain.distributed.ranks import World

    config = replace(config, batch=BatchConfig(4, 4))
    for number, _ in enumerate(step_batches(config, source, range(2001), World(), Workers(1)), 1):
        if number in (200, 1000, 2000):
            (worker,) = multiprocessing.active_children()
            private = _mib(f"/proc/{worker.pid}/smaps_rollup", "Private_Dirty")
            yield f"a worker on {name}, batch {number:,}", {"private_mib": private}


def _mib(path: str, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(path).read_text())
    assert found
    return int(found[1]) / 1024


if __name__ == "__main__":  # Opens the data and draws one batch. Time and memory count from the start of the process.
    batch = open_source(sys.argv[1], "data.path").draw(0, Slots(int(sys.argv[2]), 4096, 0, 4096))
    assert len(set(batch)) == 4096
    started = int(Path("/proc/self/stat").read_text().split()[21]) / os.sysconf("SC_CLK_TCK")
    seconds = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    print(json.dumps({"seconds": seconds, "rss_mib": _mib("/proc/self/status", "VmHWM")}))
