"""`dinotrain stats`: each channel's mean and standard deviation, from a sample of the images."""

from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np

from dinotrain.config.schema.tools import StatsSettings
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.read_ahead import ReadAhead, naming_image
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.shards.indexing import Indexing
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_data
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.utils.parallel import in_processes
from dinotrain.utils.terminal import progress

_IMAGES_PER_BATCH = 64


def estimate_settings(settings: StatsSettings) -> tuple[list[str], list[str]]:
    """Returns the overrides that suit the images, and notices. Every image counts the same, as it does in training."""
    source = open_data(settings, Indexing(workers=settings.workers))
    indices = stream_indices(0, len(source), 0, min(settings.images, len(source))).tolist()
    batches = [indices[first : first + _IMAGES_PER_BATCH] for first in range(0, len(indices), _IMAGES_PER_BATCH)]
    channels = settings.channels or _most_common_channels(source, batches[0], settings.data.max_pixels)
    measure = partial(_measure_batch, source, Decoding(channels, settings.data.max_pixels, least_pixels=512**2))
    results = in_processes(measure, batches, settings.workers)
    statistics: list[np.ndarray] = []
    problems: list[str] = []
    for batch_statistics, batch_problems in progress(results, "reading", " batches", len(batches)):
        statistics += batch_statistics
        problems += batch_problems
    if not statistics:
        raise UserError(f"none of the images could be read, such as {problems[0]}")

    means, variances, minima, maxima = np.stack(statistics, axis=1)  # [images, channels] each
    deviations = np.sqrt(variances.mean(0) + means.var(0))
    overrides = [
        f"model.channels={channels}",
        f"data.mean={_format_list(means.mean(0))}",
        f"data.std={_format_list(np.where(deviations > 0, deviations, 1))}",
    ]
    if channels in (1, 3) and (minima.min() < 0 or maxima.max() > 1):
        overrides.append("data.unit_range=false")
    notices = [
        *source.notices,
        f"from {len(means):,} images, with values from {minima.min():.4g} to {maxima.max():.4g}",
    ]
    if problems:
        notices.append(f"{len(problems):,} were unreadable, such as {problems[0]}")
    return overrides, notices


def _most_common_channels(source: Source, indices: list[int], max_pixels: int) -> int:
    counts: Counter[int] = Counter()
    for index, fetch in ReadAhead(source).fetches(indices):
        with suppress(UnreadableImage), naming_image(source, index):
            image = read_stored(fetch.result(), Decoding(max_pixels=max_pixels, least_pixels=1))
            counts[image.channels] += 1
    if counts[3]:  # grey photographs among colour ones count as colour
        counts[3] += counts.pop(1, 0)
    return counts.most_common(1)[0][0] if counts else 3


def _measure_batch(source: Source, decoding: Decoding, indices: list[int]) -> tuple[list[np.ndarray], list[str]]:
    """The statistics of each readable image, and the problems of the others."""
    statistics = []
    problems = []
    for index, image in zip(indices, ReadAhead(source).images(indices, decoding), strict=True):
        if isinstance(image, UnreadableImage):
            problems.append(str(image))
            continue
        with naming_image(source, index):
            statistics.append(_measure_image(image))
    return statistics, problems


def _measure_image(image: np.ndarray) -> np.ndarray:
    """[4, channels]: the mean, variance, minimum and maximum. 8-bit values are scaled to the range 0 to 1."""
    scale = 255 if image.dtype == np.uint8 else 1
    rows = []
    for plane in np.moveaxis(image, 2, 0):
        variance = plane.var(dtype=np.float64) / scale  # the other factor of scale² follows below
        rows.append((plane.mean(dtype=np.float64), variance, plane.min(), plane.max()))
    return np.array(rows, dtype=np.float64).T / scale


def _format_list(values: np.ndarray) -> str:
    return "[" + ",".join(f"{value:.5g}" for value in values) + "]"
