"""Measures one of a rank's ten loader workers on 1.7 billion images, with a delay added to every open and read."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.support.range_server import RangeServer
from benchmarks.support.synthetic import write_synthetic_shards
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.training import Config
from dinotrain.data import read_ahead
from dinotrain.data.loader import batch_maker
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.utils.storage import Store

DELAY_S = 0.02
WORKERS = 10


def measure_latency(config: Config, world: World, batches: int) -> Iterator[tuple[str, dict[str, Any]]]:
    torch.set_num_threads(1)  # as in a worker
    with tempfile.TemporaryDirectory() as scratch, RangeServer(Path(scratch), DELAY_S) as server:
        folder = write_synthetic_shards(Path(scratch) / "shards", open_source(config.data.path, "data.path"))
        yield "no added latency", _rate(config, world, str(folder), batches, 0)
        yield "20 ms", _rate(config, world, str(folder), batches, DELAY_S)
        with patch.object(read_ahead, "THREADS", 1):
            yield "20 ms, no reading ahead", _rate(config, world, str(folder), max(batches // 25, 1), DELAY_S)
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            url = server.url + "/shards/{000000..000511}.tar"
            yield "20 ms over HTTP, 512 shards, no cache", _rate(config, world, url, batches, 0)
        finally:
            process.kill()
            process.join()


def _rate(config: Config, world: World, path: str, batches: int, delay_s: float) -> dict[str, Any]:
    source = open_source(path, "data.path", SourceConfig(cache_gib=0))
    draw = batch_maker(config, source, world, WORKERS, batches * WORKERS)
    calls: list[str] = []

    def slowed(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            calls.append(kind)
            time.sleep(delay_s)
            return function(*arguments, **keywords)

        return call

    with patch.object(os, "open", slowed("open", os.open)), patch.object(Store, "read", slowed("read", Store.read)):
        started = time.perf_counter()
        for number in range(batches):
            draw(number * WORKERS)
        seconds = time.perf_counter() - started
    images = batches * config.batch.micro
    return {
        "images_per_s": images / seconds,
        "opens_per_image": calls.count("open") / images,
        "requests_per_image": calls.count("read") / images,
    }
