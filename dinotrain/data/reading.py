"""Fetches images before they are needed, so that decoding never waits for the storage."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from dinotrain.data.decode import Decoding, decode
from dinotrain.data.sources.base import Source, naming_image
from dinotrain.errors import UnreadableImage
from dinotrain.utils.parallel import DaemonThreads
from dinotrain.utils.storage import THREADS

_SERIAL_RUN = 8  # handing a thread a task takes longer than reading a small array

_own_threads = weakref.WeakKeyDictionary[Source, dict[int, DaemonThreads]]()  # by process


class Fetch(NamedTuple):
    run: Future[list[bytes | Exception]]
    place: int

    def result(self) -> bytes:
        """Waits for the image's file, and raises what fetching it raised."""
        outcome = self.run.result()[self.place]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class ReadAhead:
    """Fetches at most THREADS images ahead. What it hands out never depends on what it was told to expect."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._pending: deque[tuple[int, Fetch]] = deque()

    def fetches(self, indices: Sequence[int], upcoming: Sequence[int] = ()) -> Iterator[tuple[int, Fetch]]:
        """`upcoming` are the `indices` of the next call."""
        wanted = [*indices, *upcoming]
        if [index for index, _ in self._pending] != wanted[: len(self._pending)]:
            self._pending.clear()
        length = min(_SERIAL_RUN, THREADS) if self.source.is_serial else 1
        for place in range(len(indices)):
            last_start = min(place + THREADS - length, len(wanted) - 1)
            for start in range(place + len(self._pending), last_start + 1, length):
                self._start(wanted[start : start + length])
            yield self._pending.popleft()

    def _start(self, indices: Sequence[int]) -> None:
        process = os.getpid()
        threads = _own_thread(self.source, process) if self.source.is_serial else _pool(process)
        run = threads.submit(_fetch_each, self.source, indices)
        for place, index in enumerate(indices):
            self._pending.append((index, Fetch(run, place)))

    def images(
        self, indices: Sequence[int], decoding: Decoding, upcoming: Sequence[int] = ()
    ) -> Iterator[np.ndarray | UnreadableImage]:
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


def _fetch_each(source: Source, indices: Sequence[int]) -> list[bytes | Exception]:
    outcomes: list[bytes | Exception] = []
    for index in indices:
        try:
            outcomes.append(source.fetch(index))
        except Exception as error:  # `Fetch.result` raises it
            outcomes.append(error)
    return outcomes


def _own_thread(source: Source, process: int) -> DaemonThreads:
    """It reads in order, which matters in a file that is slow to seek in, and ends with its source."""
    threads = _own_threads.setdefault(source, {})
    if process not in threads:
        threads[process] = DaemonThreads(1)
        weakref.finalize(source, threads[process].close)
    return threads[process]


@functools.cache
def _pool(process: int) -> DaemonThreads:
    """Threads do not survive a fork, so each process has its own."""
    return DaemonThreads(THREADS)
