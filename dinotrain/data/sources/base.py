"""What every source of images offers. A source hands out bytes and keeps no position."""

import hashlib
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.config.hints import suggestion
from dinotrain.data.identity.files import MOST_FILES_LISTED, Digest, digest_files, stamp_files
from dinotrain.data.sampling.order import stream_indices
from dinotrain.errors import UnreadableImage, UserError, is_out_of_memory

UNLABELLED = -1
NO_STAMP = 0
LABEL_COLUMNS = ("label", "labels", "class", "target")
_NAME_BYTES_AT_ONCE = 1 << 20
_WITHIN_FILE = re.compile(r"#(\d+|x\d+_y\d+)$")


class Column(NamedTuple):
    """A value for each image."""

    values: list[str]  # each once
    codes: np.ndarray  # positions among them; UNLABELLED where there is none

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Column":
        seen = defaultdict[str, int](itertools.count().__next__)  # numbers each new value
        codes = np.fromiter(map(seen.__getitem__, cells), np.int32)
        values, places = number_classes(list(seen))
        return cls(values, places[codes])

    @classmethod
    def none(cls, images: int) -> "Column":
        return cls([], np.broadcast_to(np.int32(UNLABELLED), images))


class UnusableColumn(str):
    """In metadata, the name of a column that a loss must not get."""

    problem: str

    @classmethod
    def because(cls, name: str, error: UserError) -> "UnusableColumn":
        column = cls(name)
        column.problem = str(error)
        return column


def file_of(key: str) -> str:
    return _WITHIN_FILE.sub("", key) if "#" in key else key


def no_column(name: str, where: str, known: Sequence[str], kind: str = "") -> UserError:
    return UserError(f"{where} has no column{kind} {name!r}{suggestion(name, known)} (there are: {', '.join(known)})")


class Slots(NamedTuple):
    """A stretch of one step's batch."""

    step: int
    batch_size: int
    first: int
    length: int


class Source(ABC):
    classes: list[str]
    plugin_names: Sequence[str] = ()  # the users' datasets that it reads
    fingerprint: str  # changes when an index comes to mean another file; for shards, also other bytes
    shard_starts: np.ndarray | None = None  # [shards + 1], where neighbouring images are cheaper to read together
    notices: Sequence[str] = ()
    corrections: Sequence[str] = ()  # each says how an earlier release misread these very files
    group_column: str | None = None  # whose values a holdout never splits
    has_chosen_label = False  # whether `data.label` names the column of its classes
    label_doubt: str | None = None  # why its labels must not be used; only a run goes on with such a source
    selected_groups: Column | None = None  # the column `group` of a selection whose pool had a table
    has_files = False  # whether its images are files of their own
    is_serial = False  # whether it reads one image at a time, so that more threads would only wait
    known_digests: list[Digest] | None = None  # kept by `identity.record.identify`
    gaps: Sequence[str] = ()  # folders that were empty or missing when it was opened
    by_first_rules = False  # only the images that the first release would have found
    open_by_first_rules: "Callable[[], Source] | None" = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def key(self, index: int) -> str:
        """The image's name within the source, such as its relative path."""

    @abstractmethod
    def label(self, index: int) -> int:
        """A position in `classes`, or UNLABELLED."""

    @abstractmethod
    def fetch(self, index: int) -> bytes:
        """The image's file, or UnreadableImage, or DataOutage. Several threads may call it at once."""

    def keys(self) -> Iterator[str]:
        return map(self.key, range(len(self)))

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
        if name in ("file", "image"):  # a pack keeps the keys of tiles and slices, which start with their file
            return Column.of(map(file_of, self.keys()) if name == "file" else self.keys())
        raise no_column(name, "the data", list(dict.fromkeys(self.column_names())))

    def undescribed(self) -> np.ndarray:
        """Which images a table has no row for, unlike those whose cells are blank."""
        return np.zeros(len(self), bool)

    def groups(self) -> Column | None:
        return self.column(self.group_column) if self.group_column and self.group_column != "image" else None

    def file(self, index: int) -> str | None:
        """The image's path, if it is a file of its own."""
        return None

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        """Of what these images, or all, are read from. A source whose images are no files of their own overrides it."""
        if not self.has_files:
            return []
        places = spread(len(self) if indices is None else len(indices), MOST_FILES_LISTED)
        chosen = places if indices is None else indices[places].tolist()

        def check_storage(place: int) -> None:
            with suppress(UnreadableImage):  # only `fetch` tells a bad image from an outage
                self.fetch(chosen[place])

        return [digest_files((self.file(index) or "" for index in chosen), check_storage)]

    def stamp(self, index: int) -> int:
        """While it stays the same, so does the image. NO_STAMP promises nothing."""
        path = self.file(index)
        return stamp_files([path]) if path else NO_STAMP

    def folders(self) -> list[Path]:
        """The local ones that reading it needs, as far as a sample of its files tells."""
        return []

    def has_filled(self, gaps: Sequence[str]) -> bool:
        """Whether one of these folders, which was empty when a result was made of this source, holds images now."""
        filled = map(Path, set(gaps) - {os.path.realpath(gap) for gap in self.gaps})
        roots = [folder.resolve() for folder in self.folders()] if gaps else []
        return any(gap.is_dir() and any(map(gap.is_relative_to, roots)) for gap in filled)

    def labelling(self) -> str:
        """Changes with the classes, and where that is cheap to tell, with any label."""
        return hashlib.sha256(ascii(self.classes).encode()).hexdigest()

    def locate(self, index: int) -> str:
        """Where a person finds the image."""
        return self.key(index)

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        return np.array([self.label(int(index)) for index in indices], dtype=np.int64)

    def stream(self, seed: int, first: int, count: int) -> np.ndarray:
        """A stretch of the endless stream of shuffled passes."""
        return stream_indices(seed, len(self), first, count, self.shard_starts)

    def draw(self, seed: int, slots: Slots) -> list[int]:
        """The images that training puts in these slots."""
        return self.stream(seed, slots.step * slots.batch_size + slots.first, slots.length).tolist()

    def stand_in(self, index: int, rng: np.random.Generator) -> int:
        """An image to take the place of an unreadable one."""
        return int(rng.integers(len(self)))


class Names:
    """Many names in one string of bytes, because a forked worker that touches a list's items copies their pages."""

    def __init__(self, names: Iterable[str]) -> None:
        self.joined = os.fsencode("".join(name + "\0" for name in names))
        self._ends = np.flatnonzero(np.frombuffer(self.joined, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.joined[self._ends[index - 1] + 1 if index else 0 : self._ends[index]])

    def __iter__(self) -> Iterator[str]:
        start = 0
        while start < len(self.joined):
            end = self.joined.find(b"\0", start + _NAME_BYTES_AT_ONCE) + 1 or len(self.joined)
            yield from os.fsdecode(self.joined[start : end - 1]).split("\0")
            start = end

    def count_starting(self, prefix: str) -> int:
        start = os.fsencode(prefix)
        return self.joined.startswith(start) + self.joined.count(b"\0" + start)


@contextmanager
def naming_image(source: Source, index: int) -> Iterator[None]:
    """Running out of memory is no reason for a stand-in, which would make the result depend on the machine."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"out of memory while reading {source.locate(index)}. If that image is huge, scale it down, or lower "
            "data.max_pixels so that it counts as unreadable; more memory or fewer workers also help"
        ) from error


def spread(count: int, most: int) -> list[int]:
    """So many indices at even steps, or all."""
    if count <= most:
        return list(range(count))
    return [number * count // most for number in range(most)]


def folders_behind(root: Path, files: Sequence[str]) -> list[Path]:
    """`root`, and where the files that lie outside it are, by their names and behind their links."""
    found = [root]
    for whole in (Path.absolute, Path.resolve):
        if outside := {path.parent for path in map(whole, map(Path, files)) if not path.is_relative_to(whole(root))}:
            common = Path(os.path.commonpath(outside))
            found += [common] if len(common.parts) > 2 else outside
    return found


def as_known(source: Source, is_known: Callable[[Source], bool]) -> Source:
    """The first release knew fewer suffixes, and grouped a shard's files otherwise. What it stored means its images."""
    if not source.open_by_first_rules or is_known(source):
        return source
    try:
        first = source.open_by_first_rules()
    except UserError:  # such as a folder with nothing but newer formats
        return source
    if not is_known(first):
        return source
    counts = f"its {len(first):,} images are kept; a new run or out= would take {len(source):,}"
    first.notices = [*first.notices, f"an older dinotrain began this, and found other images in the data: {counts}"]
    return first


def number_classes(names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The sorted classes, and each name's position among them. An empty name is UNLABELLED."""
    classes = sorted(filter(None, dict.fromkeys(names)))  # unlike a set, this keeps an order that sorts fast
    return classes, match_classes(names, classes, UNLABELLED)


def match_classes(names: Sequence[str], classes: Sequence[str], absent: int) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(name, absent) for name in names], dtype=np.int32)


def part_of(starts: np.ndarray, index: int) -> tuple[int, int]:
    """The part that holds `index`, and the place within it."""
    part = int(starts.searchsorted(index, "right")) - 1
    return part, index - int(starts[part])
