"""The interface that every source of images implements."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.data.identity.files import MAX_FILES_LISTED, NO_STAMP, Digest, digest_files, stamp_files
from dinotrain.data.metadata.columns import Column, no_column
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.data.sources.keys import file_of
from dinotrain.errors import UnreadableImage


class Slots(NamedTuple):
    """The positions `first` to `first + length - 1` in the global batch of one step."""

    step: int
    batch_size: int
    first: int
    length: int


class Source(ABC):
    """A fixed sequence of images, which are read by index as encoded files. A source keeps no read position.

    A subclass sets `classes` and `fingerprint`, and implements `__len__`, `key`, `label` and `fetch`.
    """

    classes: list[str]
    fingerprint: str  # changes when an index comes to mean another file; for shards, also when the bytes change

    # How it is read
    has_files = False  # whether each image is a separate file
    is_serial = False  # whether it reads one image at a time, so that more threads would only wait
    shard_starts: np.ndarray | None = None  # [shards + 1]; images of one shard are cheaper to read together
    plugin_names: Sequence[str] = ()  # the users' datasets that it reads

    # Labels and groups
    has_chosen_label = False  # whether `data.label` names the column of the classes
    label_doubt: str | None = None  # why the labels must not be used; only training accepts such a source
    group_column: str | None = None  # a holdout never splits images that share a value of this column
    selected_groups: Column | None = None  # the column `group` of a selection whose pool had a table

    # What opening it found
    notices: Sequence[str] = ()  # lines for the log
    gaps: Sequence[str] = ()  # folders that were empty or missing
    known_digests: list[Digest] | None = None  # cached by `identity.record.identify`

    # For work that earlier releases stored (see `dinotrain.legacy`)
    corrections: Sequence[str] = ()  # each says how an earlier release misread these files
    by_first_rules = False  # whether it has only the images that the first release would have found
    open_by_first_rules: "Callable[[], Source] | None" = None

    # Images

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> bytes:
        """The encoded image. Raises UnreadableImage or DataOutage. Several threads may call it at once."""

    @abstractmethod
    def key(self, index: int) -> str:
        """The image's name within the source, such as its relative path."""

    def keys(self) -> Iterator[str]:
        return map(self.key, range(len(self)))

    def locate(self, index: int) -> str:
        """Where a user finds the image, for messages."""
        return self.key(index)

    def file(self, index: int) -> str | None:
        """The image's path, if it is a separate file."""
        return None

    def folders(self) -> list[Path]:
        """The local folders that reading needs, judged from a sample of the files."""
        return []

    # Labels and other metadata

    @abstractmethod
    def label(self, index: int) -> int:
        """A position in `classes`, or UNLABELLED."""

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return np.array([self.label(int(index)) for index in indices], dtype=np.int64)

    def metadata(self, index: int) -> dict[str, Any]:
        """Numbers or arrays for users' losses."""
        return {"label": self.label(index)}

    def column_names(self) -> list[str]:
        return ["label", "file", "image"]

    def column(self, name: str) -> Column:
        if name == "label":
            return Column(self.classes, self.labels(range(len(self))))
        if name == "group" and self.selected_groups:
            return self.selected_groups
        if name == "file":  # a pack keeps the keys of tiles and slices, which start with their file
            return Column.of(map(file_of, self.keys()))
        if name == "image":
            return Column.of(self.keys())
        raise no_column(name, "the data", list(dict.fromkeys(self.column_names())))

    def groups(self) -> Column | None:
        """Which images a holdout must keep together. None if each image stands alone."""
        if not self.group_column or self.group_column == "image":
            return None
        return self.column(self.group_column)

    def undescribed(self) -> np.ndarray:
        """Whether each image lacks a row in the table. A row with blank cells still counts as a row."""
        return np.zeros(len(self), bool)

    # Sampling

    def stream(self, seed: int, first: int, count: int) -> np.ndarray:
        """The `count` images from position `first` on, in the endless stream of shuffled passes."""
        return stream_indices(seed, len(self), first, count, self.shard_starts)

    def draw(self, seed: int, slots: Slots) -> list[int]:
        """The images that training puts in these slots."""
        return self.stream(seed, slots.step * slots.batch_size + slots.first, slots.length).tolist()

    def draw_replacement(self, index: int, rng: np.random.Generator) -> int:
        """A replacement sample for the unreadable image `index`."""
        return int(rng.integers(len(self)))

    # Detecting changes

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        """Digests of the files behind these images, or behind all. Sources without separate files override this."""
        if not self.has_files:
            return []
        if indices is None:
            chosen = evenly_spaced(len(self), MAX_FILES_LISTED)
        else:
            chosen = indices[evenly_spaced(len(indices), MAX_FILES_LISTED)].tolist()

        def raise_if_outage(position: int) -> None:
            with suppress(UnreadableImage):  # only `fetch` tells a bad image from an outage
                self.fetch(chosen[position])

        return [digest_files((self.file(index) or "" for index in chosen), raise_if_outage)]

    def stamp(self, index: int) -> int:
        """A number that changes whenever the image does, or NO_STAMP if the source cannot tell."""
        path = self.file(index)
        return stamp_files([path]) if path else NO_STAMP

    def labelling(self) -> str:
        """A digest of the classes. Where that is cheap, it also covers every image's label."""
        return hashlib.sha256(ascii(self.classes).encode()).hexdigest()

    def has_filled(self, gaps: Sequence[str]) -> bool:
        """Whether one of `gaps`, the folders that were empty when an earlier result was made, holds images today."""
        if not gaps:
            return False
        former_gaps = set(gaps) - {os.path.realpath(gap) for gap in self.gaps}
        roots = [folder.resolve() for folder in self.folders()]
        folders = [Path(gap) for gap in former_gaps if Path(gap).is_dir()]
        return any(folder.is_relative_to(root) for folder in folders for root in roots)
