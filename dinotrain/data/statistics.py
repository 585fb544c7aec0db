"""`dinotrain stats`: each channel's mean and deviation, from a sample of the images."""

from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np

from dinotrain.config.schema.tools import StatsSettings
from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.reading import ReadAhead
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.shards.index import Indexing
from dinotrain.data.sources import open_data
from dinotrain.data.sources.base import Source, naming_image
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.utils.parallel import in_processes
from dinotrain.utils.terminal import progress

_IMAGES_AT_ONCE = 64


def estimate_settings(settings: StatsSettings) -> tuple[list[str], list[str]]:
    """The overrides that suit the images, and notices. Every image counts the same, as it does in training."""
    source = open_data(settings, Indexing(workers=settings.workers))
    indices = stream_indices(0, len(source), 0, min(settings.images, len(source))).tolist()
    parts = [indices[first : first + _IMAGES_AT_ONCE] for first in range(0, len(indices), _IMAGES_AT_ONCE)]
    channels = settings.channels or _usual_channels(source, parts[0], settings.data.max_pixels)
    measure = partial(_measure, source, Decoding(channels, settings.data.max_pixels, least_pixels=512**2))
    results = progress(in_processes(measure, parts, settings.workers), "reading", " batches", len(parts))
    rows = [row for part in results for row in part]
    problems = [row for row in rows if isinstance(row, str)]
    if len(problems) == len(rows):
        raise UserError(f"none of the images could be read, such as {problems[0]}")
    means, variances, lows, highs = np.stack([row for row in rows if not isinstance(row, str)], axis=1)
    deviations = np.sqrt(variances.mean(0) + means.var(0))
    words = [f"model.channels={channels}", f"data.mean={_listed(means.mean(0))}"]
    words.append(f"data.std={_listed(np.where(deviations > 0, deviations, 1))}")
    if channels in (1, 3) and (lows.min() < 0 or highs.max() > 1):
        words.append("data.unit_range=false")
    notices = [*source.notices, f"from {len(means):,} images, with values from {lows.min():.4g} to {highs.max():.4g}"]
    return words, notices + [f"{len(problems):,} were unreadable, such as {problem}" for problem in problems[:1]]


def _usual_channels(source: Source, indices: list[int], max_pixels: int) -> int:
    counts: Counter[int] = Counter()
    for index, fetch in ReadAhead(source).fetches(indices):
        with suppress(UnreadableImage), naming_image(source, index):
            counts[read_stored(fetch.result(), Decoding(max_pixels=max_pixels, least_pixels=1)).channels] += 1
    if counts[3]:  # grey photographs among colour ones
        counts[3] += counts.pop(1, 0)
    return counts.most_common(1)[0][0] if counts else 3


def _measure(source: Source, decoding: Decoding, indices: list[int]) -> list[np.ndarray | str]:
    rows: list[np.ndarray | str] = []
    for index, image in zip(indices, ReadAhead(source).images(indices, decoding), strict=True):
        if isinstance(image, UnreadableImage):
            rows.append(str(image))
            continue
        scale, planes = 255 if image.dtype == np.uint8 else 1, np.moveaxis(image, 2, 0)
        with naming_image(source, index):
            figures = [(p.mean(dtype=np.float64), p.var(dtype=np.float64) / scale, p.min(), p.max()) for p in planes]
        rows.append(np.array(figures, dtype=np.float64).T / scale)
    return rows


def _listed(values: np.ndarray) -> str:
    return f"[{','.join(f'{value:.5g}' for value in values)}]"
