"""Measures one loader worker's time per image, beside bare decoding and the plain loader."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from benchmarks.speed.plain_loader import PlainBatches
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import draw_batch, micro_batch_indices
from dinotrain.data.sources.files import FileSource


def measure_loader(config: Config, source: FileSource, rounds: int) -> dict[str, dict[str, Any]]:
    """The three take turns on the same files, so that a drift in the machine's speed affects them alike."""
    torch.set_num_threads(1)  # as in a worker

    def decode_only(step: int) -> None:
        for index in micro_batch_indices(config, source, step, 0):
            with Image.open(source.locate(index)) as image:
                image.load()

    plain = PlainBatches(config, source)
    makers: dict[str, Callable[[int], object]] = {
        "bare decoding": decode_only,
        "dinotrain's worker": lambda step: draw_batch(config, source, step, 0),
        "plain worker": lambda step: plain(step * config.micro_batches),
    }
    times: dict[str, list[float]] = {name: [] for name in makers}
    for step in range(1 + rounds):
        for name, make in makers.items():
            started = time.perf_counter()
            make(step)
            times[name].append(1000 * (time.perf_counter() - started) / config.batch.micro)
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    return {
        name: {
            "ms_per_image": median,
            "ms_per_image_range": [min(times[name][1:]), max(times[name][1:])],
            "times_decoding": median / medians["bare decoding"],
        }
        for name, median in medians.items()
    }
