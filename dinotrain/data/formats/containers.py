"""What all such files share: numbering their images, keeping a few open, and telling damage from an outage."""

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
from dinotrain.data.decode.plain_tiff import as_file
from dinotrain.data.formats.blocks import lock
from dinotrain.data.formats.linked_files import files_behind, is_a_viewers
from dinotrain.data.identity.files import Digest, digest_files, stamp_files
from dinotrain.data.local_files import folders_behind
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import part_of, spread
from dinotrain.data.sources.keys import Names
from dinotrain.errors import DataOutage, UnreadableImage, UserError

_OPEN_FILES = 128


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"these files need {name}: pip install 'dinotrain[{extra}]'") from error


class Containers(Source):
    """A subclass sets what `survey`, `open` and `read` need, and then calls `__init__`."""

    SECTION: ClassVar[str]  # of the settings that say how they are read
    notices: list[str]
    corrections: list[str]
    is_serial = True

    def __init__(self, root: Path, names: Sequence[str], settings: SourceConfig) -> None:
        self.root, self.names, self.settings, self.notices = root, Names(names), settings, list[str]()
        self.corrections = []
        counts = []
        for number in range(len(names)):
            try:
                with self._reading(number):
                    counts.append(self.survey(number))
            except UnreadableImage as error:
                raise UserError(f"cannot read {self.path(number)}: {error}") from error
        self.starts = np.cumsum([0, *counts])
        if not len(self):
            raise UserError(f"{self.path(0) if len(names) == 1 else root} holds no images")
        self.classes, self._labels = self.label_column()
        # The copy of a lone file may have another name.
        self.fingerprint = hashlib.sha256(
            (self.names.joined if len(names) > 1 else b"") + self.starts.tobytes()
        ).hexdigest()
        self._stamps: dict[int, int] = {}  # by file
        self.close()

    @abstractmethod
    def survey(self, number: int) -> int:
        """How many images a file holds."""

    @abstractmethod
    def open(self, path: Path) -> Any: ...

    @abstractmethod
    def read(self, number: int, item: int) -> np.ndarray | bytes: ...

    def place(self, number: int, item: int) -> str:
        return str(item)

    def label_column(self) -> Column:
        """The first folder of a file's path, as for plain images."""
        return self.by_file(name.partition("/")[0] if "/" in name else "" for name in self.names)

    def column(self, name: str) -> Column:
        return self.by_file(self.names) if name == "file" else super().column(name)

    def by_file(self, values: Iterable[str]) -> Column:
        """From a value for each file."""
        own = Column.of(values)
        return own._replace(codes=own.codes.repeat(np.diff(self.starts)))

    def path(self, number: int) -> Path:
        return self.root / self.names[number]

    def handle(self, number: int) -> Any:
        return _handle(self, number, os.getpid())

    def close(self) -> None:
        """A forked worker must not share the open files."""
        _handle.cache_clear()

    def files(self, number: int) -> Iterable[Path]:
        """Those that the reader opens for a file's images, where it knows more than `files_behind`."""
        return [self.path(number)]

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        numbers: Iterable[int] = range(len(self.names))
        if indices is not None:
            numbers = np.unique(self.starts.searchsorted(indices, "right") - 1).tolist()
        digest = digest_files(itertools.chain.from_iterable(map(self._all_files, numbers)))
        self.close()
        return [replace(digest, reading=_reading_settings(self.settings, self.SECTION))]

    def stamp(self, index: int) -> int:
        number = part_of(self.starts, index)[0]
        if number not in self._stamps:
            self._stamps[number] = stamp_files(self._all_files(number))
        return self._stamps[number]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def key(self, index: int) -> str:
        number, item = part_of(self.starts, index)
        return f"{self.names[number]}#{self.place(number, item)}"

    def label(self, index: int) -> int:
        return int(self._labels[index])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return self._labels[np.fromiter(indices, np.int64)].astype(np.int64)

    def labelling(self) -> str:
        return hashlib.sha256(super().labelling().encode() + self._labels.tobytes()).hexdigest()

    def locate(self, index: int) -> str:
        return str(self.root / self.key(index))

    def folders(self) -> list[Path]:
        return folders_behind(self.root, [str(self.path(number)) for number in spread(len(self.names), 1000)])

    def fetch(self, index: int) -> bytes:
        number, item = part_of(self.starts, index)
        with self._reading(number), lock(os.getpid()) if self.is_serial else nullcontext():
            found = self.read(number, item)
        return found if isinstance(found, bytes) else as_file(found)

    @contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except (UserError, UnreadableImage, DataOutage, MemoryError):
            raise
        except Exception as error:  # on a damaged file, these libraries raise almost any type
            _handle.cache_clear()  # after an error, some never read from that handle again
            if not self.path(number).exists() or (isinstance(error, OSError) and error.errno not in (None, 22)):
                raise DataOutage(f"cannot read {self.path(number)}; when it is back, run the same command") from error
            raise UnreadableImage(" ".join(str(error).split()) or type(error).__name__) from error

    def _all_files(self, number: int) -> Iterator[str]:
        path = self.path(number)
        with suppress(UnreadableImage), self._reading(number):  # the file itself comes first, damaged or not
            yield from files_behind(path, self.root)
            with lock(os.getpid()):
                others = [str(file) for file in self.files(number) if file != path and not is_a_viewers(file)]
            yield from others


def _reading_settings(settings: SourceConfig, section: str) -> dict[str, Any]:
    """Only those that were changed, so that a new setting leaves stored identities as they are."""
    defaults = {key: value for key, value, _ in leaves(SourceConfig())}
    return {
        f"data.{key}": value
        for key, value, rule in leaves(settings)
        if key.partition(".")[0] == section and rule.shapes_result and value != defaults[key]
    }


@functools.lru_cache(_OPEN_FILES)
def _handle(source: Containers, number: int, process: int) -> Any:
    return source.open(source.path(number))
