"""A source that is a subset of another source, its pool. No image is copied."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.identity.files import Digest
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.errors import DataOutage
from dinotrain.utils.storage import Store

INDEX_DTYPE = np.dtype("<i8")


def indices_file(fingerprint: str) -> str:
    """The file of the chosen indices is named by its content, so that a job never reads a newer one in its place."""
    return f"indices-{fingerprint[:12]}.bin"


class Selection(Source):
    """The chosen indices stay in their file in `folder`, and are read as needed."""

    def __init__(self, folder: Path, pool: Source, images: int, fingerprint: str) -> None:
        self.pool = pool
        self.fingerprint = fingerprint
        self._images = images
        self._store = Store(str(folder))
        self.classes = pool.classes
        self.group_column = pool.group_column
        self.has_files = pool.has_files
        self.is_serial = pool.is_serial
        self.plugin_names = pool.plugin_names
        self.notices = pool.notices
        self.gaps = pool.gaps
        if pool.shard_starts is not None:
            self.shard_starts = np.array(self.chosen().searchsorted(pool.shard_starts))

    @cached_property
    def corrections(self) -> Sequence[str]:  # type: ignore[override]
        return self.pool.corrections

    def __len__(self) -> int:
        return self._images

    def key(self, index: int) -> str:
        return self.pool.key(self._in_pool(index))

    def label(self, index: int) -> int:
        return self.pool.label(self._in_pool(index))

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return self.pool.labels(map(self._in_pool, indices))

    def metadata(self, index: int) -> dict[str, Any]:
        return self.pool.metadata(self._in_pool(index))

    def column_names(self) -> list[str]:
        return self.pool.column_names()

    def column(self, name: str) -> Column:
        if name == "group" and self.selected_groups:
            return self.selected_groups
        in_pool = self.pool.column(name)
        return in_pool._replace(codes=in_pool.codes[self.chosen()])

    def groups(self) -> Column | None:
        if self.selected_groups:
            return self.selected_groups
        in_pool = self.pool.groups()
        return in_pool._replace(codes=in_pool.codes[self.chosen()]) if in_pool else None

    def labelling(self) -> str:
        """Equals the labelling of a `FileSource` of the chosen files, which takes over when files join the pool."""
        if not isinstance(self.pool, FileSource):
            return self.pool.labelling()
        labels = self.pool.labels(self.chosen()).astype(np.int32)
        return hashlib.sha256(super().labelling().encode() + labels.tobytes()).hexdigest()

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        if indices is not None:
            return self.pool.digests(self.chosen()[indices])
        return self.known_digests or self.pool.digests(self.chosen())

    def stamp(self, index: int) -> int:
        return self.pool.stamp(self._in_pool(index))

    def locate(self, index: int) -> str:
        return self.pool.locate(self._in_pool(index))

    def folders(self) -> list[Path]:
        return [Path(self._store.root), *self.pool.folders()]

    def file(self, index: int) -> str | None:
        return self.pool.file(self._in_pool(index))

    def fetch(self, index: int) -> bytes:
        return self.pool.fetch(self._in_pool(index))

    def chosen(self) -> np.ndarray:
        """The images' indices in the pool, sorted."""
        return np.asarray(np.memmap(self._store.locate(indices_file(self.fingerprint)), INDEX_DTYPE, "r"))

    def _in_pool(self, index: int) -> int:
        size = INDEX_DTYPE.itemsize
        try:
            data = self._store.read(indices_file(self.fingerprint), int(index) * size, size)
        except FileNotFoundError as error:
            raise DataOutage(f"the selection in {self._store.root} has gone, or was replaced while in use") from error
        return int(np.frombuffer(data, INDEX_DTYPE)[0])
