"""Fetches images before they are needed, so that decoding never waits for the storage."""

import functools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from dinotrain.data.decode import Decoding, decode
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.sources.base import Source, naming_image
from dinotrain.utils.storage import THREADS
from dinotrain.utils.threads import DaemonThreads

Fetch = tuple[int, Future[bytes]]


class ReadAhead:
    """Holds the files of at most THREADS images. What it hands out never depends on what it was told to expect."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._pending: deque[Fetch] = deque()

    def fetches(self, indices: Sequence[int], upcoming: Sequence[int] = ()) -> Iterator[Fetch]:
        """`upcoming` are the `indices` of the next call."""
        wanted, pool = [*indices, *upcoming], _pool(os.getpid())
        if [index for index, _ in self._pending] != wanted[: len(self._pending)]:
            self._pending.clear()
        for place in range(len(indices)):
            for index in wanted[place + len(self._pending) : place + THREADS]:
                self._pending.append((index, pool.submit(self.source.fetch, index)))
            yield self._pending.popleft()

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


@functools.cache
def _pool(process: int) -> DaemonThreads:
    """Threads do not survive a fork, so each process has its own."""
    return DaemonThreads(THREADS)
