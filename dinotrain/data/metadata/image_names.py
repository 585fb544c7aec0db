"""The names that a table may give an image: its file, a folder above it, or its value in a column of the source."""

import os
from collections.abc import Container, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dinotrain.data.metadata.columns import LABEL_COLUMNS
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError


class MatchKind(IntEnum):
    """What a table's ids name, the most reliable first. Plain numbers are last, since they match files by chance."""

    FILE = 0
    COLUMN = 1
    FOLDER = 2
    NUMBER = 3


class Naming(NamedTuple):
    """One way to name images: each image belongs to an item, such as a file or a folder, and the items have names."""

    kind: MatchKind
    spellings: Sequence[Sequence[str]]  # each has a name for every item; the most exact spelling comes first
    codes: np.ndarray  # each image's item
    paths: Sequence[str] = ()  # of the items, if they are files

    def names_of(self, images: np.ndarray | slice) -> Iterator[str]:
        """Every spelling of the items that these images belong to."""
        items = np.unique(self.codes[images]).tolist()
        for names in self.spellings:
            for item in items:
                yield names[item]


class ImageNames:
    """Makes the namings of a source's images."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files = source.column("file")
        self._folders = [path.rpartition("/")[0] for path in self._files.values]  # of each file
        self._folder_names = {name for folder in set(self._folders) for name in folder.split("/")}
        names = [path.rpartition("/")[2] for path in self._files.values]
        stems = [name.rpartition(".")[0] or name for name in names]
        self._file_spellings = [names, stems]
        if "." in "".join(stems):  # as in a.nii.gz
            self._file_spellings.append([stem.partition(".")[0] or stem for stem in stems])

    def kinds_among(self, cells: Sequence[str]) -> set[MatchKind]:
        """Whether some cells end in the name of a file, or of a folder. This is far quicker than matching them."""
        text = "".join(cells)
        last_parts = {cell.rpartition("/")[2] for cell in cells} if "/" in text else set(cells)
        last_parts.discard("")
        kinds = set()
        if "#" in text or not all(map(last_parts.isdisjoint, self._file_spellings)):
            kinds.add(MatchKind.FILE)
        if not last_parts.isdisjoint(self._folder_names):
            kinds.add(MatchKind.FOLDER)
        return kinds

    def by_path(
        self, cells: Sequence[str], kinds: Container[MatchKind] = (MatchKind.FILE, MatchKind.FOLDER)
    ) -> Iterator[Naming]:
        """Namings by file and by folder, whose paths are cut to as many parts as the cells have."""
        text = "".join(cells)
        lengths = [1]
        if "/" in text:
            lengths = sorted({cell.count("/") + 1 for cell in cells if cell}, reverse=True)
        if MatchKind.FILE in kinds:
            if "#" in text:  # the cells name single tiles or slices
                yield Naming(MatchKind.FILE, [list(self._source.keys())], np.arange(len(self._source)))
            yield self._by_file(lengths)
        if MatchKind.FOLDER in kinds:
            yield self._by_folder(lengths)

    def by_column(self, name: str) -> list[Naming]:
        """The naming by the source's column `name`, such as PatientID. Empty if the source has no such column."""
        if name in ("file", "image") or name.lower() in LABEL_COLUMNS:
            return []
        try:
            column = self._source.column(name)
        except UserError:
            return []
        return [Naming(MatchKind.COLUMN, [[*column.values, ""]], column.codes)]

    def _by_file(self, lengths: list[int]) -> Naming:
        spellings = []
        for length in lengths:
            spellings += [self._prefix_folders(names, length - 1) for names in self._file_spellings]
        return Naming(MatchKind.FILE, spellings, self._files.codes, self._files.values)

    def _by_folder(self, lengths: list[int]) -> Naming:
        """A folder may be named by any run of consecutive parts of its path."""
        numbers = {folder: number for number, folder in enumerate(dict.fromkeys(self._folders))}
        paths = [folder.split("/") for folder in numbers]
        spellings = []
        for length in lengths:
            for start in range(max(map(len, paths))):
                spellings.append(["/".join(parts[start : start + length]) for parts in paths])
        folder_of_file = np.array([numbers[folder] for folder in self._folders])
        return Naming(MatchKind.FOLDER, spellings, folder_of_file[self._files.codes])

    def _prefix_folders(self, names: list[str], count: int) -> list[str]:
        """Puts the last `count` folders of each file's path before its name."""
        if not count:
            return names
        prefixes = {folder: "/".join(path.split("/")[-count:]) for folder, path in self._absolute_folders.items()}
        return [f"{prefixes[folder]}/{name}" for folder, name in zip(self._folders, names, strict=True)]

    @cached_property
    def _absolute_folders(self) -> dict[str, str]:
        """Each folder's absolute path. A folder within a shard stays relative."""
        absolute: dict[str, str] = {}
        files, first_images = np.unique(self._files.codes, return_index=True)
        for file, image in zip(files.tolist(), first_images.tolist(), strict=True):
            folder = self._folders[file]
            if folder not in absolute:
                root, found, _ = self._source.locate(image).rpartition(self._files.values[file])
                is_local = found and ": " not in root
                absolute[folder] = os.path.abspath(root + folder) if is_local else folder  # noqa: PTH100 (keeps links)
        return {folder: absolute.get(folder, folder) for folder in set(self._folders)}
