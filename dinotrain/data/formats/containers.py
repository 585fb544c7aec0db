"""The base class of sources whose files hold many images each.

It numbers the images, keeps a few files open, and tells a damaged file from a storage outage.
"""

import errno
import functools
import hashlib
import importlib
import itertools
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from dinotrain.config.fields import leaves
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.decode.plain_tiff import encode_tiff
from dinotrain.data.formats.linked_files import files_behind, is_viewer_sidecar
from dinotrain.data.formats.memory_cache import process_lock
from dinotrain.data.identity.files import Digest, digest_files, stamp_files
from dinotrain.data.local_files import folders_behind
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced, part_of
from dinotrain.data.sources.keys import Names
from dinotrain.errors import DataOutage, UnreadableImage, UserError

_OPEN_FILES = 128


def library(name: str, extra: str) -> Any:
    """Import an optional dependency, or tell the user which extra installs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"these files need {name}: pip install 'dinotrain[{extra}]'") from error


class Containers(Source):
    """The images of several container files, numbered file by file.

    An image is addressed by `file_index`, which is its file's position in `names`, and by `item`, which is its
    position in that file. A subclass sets up what `inspect_file`, `open` and `read` need, and then calls `__init__`.
    """

    SECTION: ClassVar[str]  # the section of `data` whose settings say how these files are read
    notices: list[str]
    corrections: list[str]
    is_serial = True

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self.root = root
        self.names = Names(names)
        self.settings = settings
        self.notices = []
        self.corrections = []
        counts = []
        for file_index in range(len(names)):
            try:
                with self._translating_errors(file_index):
                    counts.append(self.inspect_file(file_index))
            except UnreadableImage as error:
                raise UserError(f"cannot read {self.path(file_index)}: {error}") from error
        self.starts = np.cumsum([0, *counts])  # the index of each file's first image, and then the total
        if not len(self):
            raise UserError(f"{self.path(0) if len(names) == 1 else root} holds no images")
        self.classes, self._labels = self.label_column()
        # A single file's name is left out of the fingerprint, because its copy may have another name.
        hashed_names = self.names.joined if len(names) > 1 else b""
        self.fingerprint = hashlib.sha256(hashed_names + self.starts.tobytes()).hexdigest()
        self._stamps: dict[int, int] = {}  # by file
        self.close()

    @abstractmethod
    def inspect_file(self, file_index: int) -> int:
        """Read what is needed of a file's header, and return its number of images. Files are inspected in order."""

    @abstractmethod
    def open(self, path: Path) -> Any:
        """Open a file. `handle` caches the result."""

    @abstractmethod
    def read(self, file_index: int, item: int) -> np.ndarray | bytes:
        """Return an image as pixels, or as the bytes of an image file."""

    def item_name(self, file_index: int, item: int) -> str:
        """Return the part of an image's key that follows the `#`."""
        return str(item)

    def label_column(self) -> Column:
        """Return the labels. By default, as for plain images, a label is the first folder in a file's path."""
        return self.by_file(name.partition("/")[0] if "/" in name else "" for name in self.names)

    def column(self, name: str) -> Column:
        return self.by_file(self.names) if name == "file" else super().column(name)

    def by_file(self, values: Iterable[str]) -> Column:
        """Build a column from one value for each file."""
        column = Column.of(values)
        return column._replace(codes=column.codes.repeat(np.diff(self.starts)))

    def path(self, file_index: int) -> Path:
        return self.root / self.names[file_index]

    def handle(self, file_index: int) -> Any:
        """Return the file as `open` gave it. Each process keeps the most recently used files open."""
        return _open_cached(self, file_index, os.getpid())

    def close(self) -> None:
        """Close the open files, which a forked worker must not share."""
        _open_cached.cache_clear()

    def files(self, file_index: int) -> Iterable[Path]:
        """Return the files that a container's images depend on. Override this if `files_behind` misses some."""
        return [self.path(file_index)]

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        file_indices: Iterable[int] = range(len(self.names))
        if indices is not None:
            file_indices = np.unique(self.starts.searchsorted(indices, "right") - 1).tolist()
        digest = digest_files(itertools.chain.from_iterable(map(self._all_files, file_indices)))
        self.close()
        return [replace(digest, reading=_reading_settings(self.settings, self.SECTION))]

    def stamp(self, index: int) -> int:
        file_index = part_of(self.starts, index)[0]
        if file_index not in self._stamps:
            self._stamps[file_index] = stamp_files(self._all_files(file_index))
        return self._stamps[file_index]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def key(self, index: int) -> str:
        file_index, item = part_of(self.starts, index)
        return f"{self.names[file_index]}#{self.item_name(file_index, item)}"

    def label(self, index: int) -> int:
        return int(self._labels[index])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return self._labels[np.fromiter(indices, np.int64)].astype(np.int64)

    def labelling(self) -> str:
        return hashlib.sha256(super().labelling().encode() + self._labels.tobytes()).hexdigest()

    def locate(self, index: int) -> str:
        return str(self.root / self.key(index))

    def folders(self) -> list[Path]:
        return folders_behind(
            self.root, [str(self.path(file_index)) for file_index in evenly_spaced(len(self.names), 1000)]
        )

    def fetch(self, index: int) -> bytes:
        file_index, item = part_of(self.starts, index)
        lock = process_lock() if self.is_serial else nullcontext()
        with self._translating_errors(file_index), lock:
            image = self.read(file_index, item)
        return image if isinstance(image, bytes) else encode_tiff(image)

    @contextmanager
    def _translating_errors(self, file_index: int) -> Iterator[None]:
        """Turn a library's errors into `DataOutage` if the storage has failed, and otherwise into `UnreadableImage`."""
        try:
            yield
        except (UserError, UnreadableImage, DataOutage, MemoryError):
            raise
        except Exception as error:  # on a damaged file, these libraries raise almost any type
            _open_cached.cache_clear()  # after an error, some libraries never read from that handle again
            is_system_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
            if not self.path(file_index).exists() or is_system_error:
                raise DataOutage(
                    f"cannot read {self.path(file_index)}; when it is back, run the same command"
                ) from error
            raise UnreadableImage(" ".join(str(error).split()) or type(error).__name__) from error

    def _all_files(self, file_index: int) -> Iterator[str]:
        path = self.path(file_index)
        # The container itself is yielded first, so it is listed even if it is damaged.
        with suppress(UnreadableImage), self._translating_errors(file_index):
            yield from files_behind(path, self.root)
            with process_lock():
                others = [file for file in self.files(file_index) if file != path and not is_viewer_sidecar(file)]
            yield from map(str, others)


def _reading_settings(settings: SourceConfig, section: str) -> dict[str, Any]:
    """Return the section's settings that affect the images.

    Settings at their defaults are left out, so that adding a setting does not change stored identities.
    """
    defaults = {key: value for key, value, _ in leaves(SourceConfig())}
    return {
        f"data.{key}": value
        for key, value, rule in leaves(settings)
        if key.partition(".")[0] == section and rule.shapes_result and value != defaults[key]
    }


@functools.lru_cache(_OPEN_FILES)
def _open_cached(source: Containers, file_index: int, pid: int) -> Any:
    return source.open(source.path(file_index))
