"""Fetches images before they are needed, so that decoding never waits for the storage."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dinotrain.data.decode.images import decode
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.sources.base import Source
from dinotrain.errors import UnreadableImage, UserError, is_out_of_memory
from dinotrain.utils.parallel import DaemonThreads
from dinotrain.utils.storage import THREADS

_SERIAL_IMAGES_PER_TASK = 8  # handing a thread a task takes longer than reading a small array

_serial_threads = weakref.WeakKeyDictionary[Source, dict[int, DaemonThreads]]()  # by source, then by process


class Fetch(NamedTuple):
    """An image that is being fetched. One task may fetch several."""

    task: Future[list[bytes | Exception]]
    position: int  # among the task's images

    def result(self) -> bytes:
        """Waits for the encoded image, and raises whatever fetching it raised."""
        outcome = self.task.result()[self.position]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class ReadAhead:
    """Fetches up to THREADS images ahead. A wrong guess about upcoming images costs time, and changes no result."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._pending: deque[tuple[int, Fetch]] = deque()

    def fetches(self, indices: Sequence[int], upcoming: Sequence[int] = ()) -> Iterator[tuple[int, Fetch]]:
        """Yields each index with its fetch. `upcoming` are the `indices` of the next call."""
        wanted = [*indices, *upcoming]
        if [index for index, _ in self._pending] != wanted[: len(self._pending)]:
            self._pending.clear()
        per_task = min(_SERIAL_IMAGES_PER_TASK, THREADS) if self.source.is_serial else 1
        for position in range(len(indices)):
            last_start = min(position + THREADS - per_task, len(wanted) - 1)
            for start in range(position + len(self._pending), last_start + 1, per_task):
                self._submit(wanted[start : start + per_task])
            yield self._pending.popleft()

    def _submit(self, indices: Sequence[int]) -> None:
        process = os.getpid()
        threads = _serial_thread(self.source, process) if self.source.is_serial else _thread_pool(process)
        task = threads.submit(_fetch_each, self.source, indices)
        for position, index in enumerate(indices):
            self._pending.append((index, Fetch(task, position)))

    def images(
        self, indices: Sequence[int], decoding: Decoding, upcoming: Sequence[int] = ()
    ) -> Iterator[np.ndarray | UnreadableImage]:
        """Yields each decoded image. The error of an unreadable image is yielded, and not raised."""
        for index, fetch in self.fetches(indices, upcoming):
            try:
                with naming_image(self.source, index):
                    pixels = decode(fetch.result(), decoding)
            except UnreadableImage as error:
                yield UnreadableImage(f"{self.source.locate(index)}: {error}")
            else:
                yield pixels


def read_image(source: Source, index: int, decoding: Decoding) -> np.ndarray | UnreadableImage:
    return next(ReadAhead(source).images([index], decoding))


@contextmanager
def naming_image(source: Source, index: int) -> Iterator[None]:
    """Turns running out of memory into an error that names the image.

    Such an image must not get a replacement sample, since the result would then depend on the machine.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"out of memory while reading {source.locate(index)}. If that image is huge, scale it down, or lower "
            "data.max_pixels so that it counts as unreadable; more memory or fewer workers also help"
        ) from error


def _fetch_each(source: Source, indices: Sequence[int]) -> list[bytes | Exception]:
    outcomes: list[bytes | Exception] = []
    for index in indices:
        try:
            outcomes.append(source.fetch(index))
        except Exception as error:  # `Fetch.result` raises it
            outcomes.append(error)
    return outcomes


def _serial_thread(source: Source, process: int) -> DaemonThreads:
    """One thread reads a serial source in order, which matters where seeking is slow. It ends with the source."""
    threads = _serial_threads.setdefault(source, {})
    if process not in threads:
        threads[process] = DaemonThreads(1)
        weakref.finalize(source, threads[process].close)
    return threads[process]


@functools.cache
def _thread_pool(process: int) -> DaemonThreads:
    """Threads do not survive a fork, so there is a pool for each process."""
    return DaemonThreads(THREADS)
