"""What a table may call an image: by its file, by its value in one of the source's columns, or by a folder."""

import os
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dinotrain.data.sources.base import LABEL_COLUMNS, Source
from dinotrain.errors import UserError


class Kind(IntEnum):
    """From the most telling. Plain numbers are last, because they match the names of files by chance."""

    FILE = 0
    COLUMN = 1
    FOLDER = 2
    NUMBER = 3


class Naming(NamedTuple):
    """The names of some items, such as files, of which each image belongs to one."""

    kind: Kind
    spellings: Sequence[Sequence[str]]  # each has a name for every item; the most exact comes first
    codes: np.ndarray  # each image's item
    paths: Sequence[str] = ()  # of the items, if they are files


class ImageNames:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._files = source.column("file")
        self._folders = [path.rpartition("/")[0] for path in self._files.values]
        names = [path.rpartition("/")[2] for path in self._files.values]
        stems = [name.rpartition(".")[0] or name for name in names]
        self._file_names = [names, stems]
        if "." in "".join(stems):  # as in a.nii.gz
            self._file_names.append([stem.partition(".")[0] or stem for stem in stems])
        self._folder_names = {name for folder in set(self._folders) for name in folder.split("/")}

    def kinds_among(self, cells: Sequence[str]) -> set[Kind]:
        """Whether some end in the name of a file or a folder, which is far quicker than matching them."""
        text = "".join(cells)
        ends = {cell.rpartition("/")[2] for cell in cells} if "/" in text else set(cells)
        ends.discard("")
        kinds = set()
        if "#" in text or not all(map(ends.isdisjoint, self._file_names)):
            kinds.add(Kind.FILE)
        if not ends.isdisjoint(self._folder_names):
            kinds.add(Kind.FOLDER)
        return kinds

    def by_path(self, cells: Sequence[str], kinds: Container[Kind] = (Kind.FILE, Kind.FOLDER)) -> Iterator[Naming]:
        """Paths are cut to as many parts as the cells have."""
        text = "".join(cells)
        lengths = sorted({cell.count("/") + 1 for cell in cells if cell}, reverse=True) if "/" in text else [1]
        if Kind.FILE in kinds:
            if "#" in text:
                yield Naming(Kind.FILE, [list(self._source.keys())], np.arange(len(self._source)))
            ends = [self._with_folders(names, length - 1) for length in lengths for names in self._file_names]
            yield Naming(Kind.FILE, ends, self._files.codes, self._files.values)
        if Kind.FOLDER in kinds:
            yield self._by_folder(lengths)

    def _by_folder(self, lengths: list[int]) -> Naming:
        numbers = {folder: number for number, folder in enumerate(dict.fromkeys(self._folders))}
        paths = [folder.split("/") for folder in numbers]
        starts = range(max(map(len, paths)))
        stretches = [["/".join(path[start:][:length]) for path in paths] for length in lengths for start in starts]
        return Naming(Kind.FOLDER, stretches, np.array([numbers[one] for one in self._folders])[self._files.codes])

    def by_column(self, name: str) -> Iterator[Naming]:
        """If the source has a column of that name too, such as PatientID."""
        if name not in ("file", "image") and name.lower() not in LABEL_COLUMNS:
            with suppress(UserError):
                column = self._source.column(name)
                yield Naming(Kind.COLUMN, [[*column.values, ""]], column.codes)

    def _with_folders(self, names: list[str], count: int) -> list[str]:
        if not count:
            return names
        ends = {folder: "/".join(whole.split("/")[-count:]) for folder, whole in self._whole_folders.items()}
        return [f"{ends[folder]}/{name}" for folder, name in zip(self._folders, names, strict=True)]

    @cached_property
    def _whole_folders(self) -> dict[str, str]:
        """Absolute, unless they lie within a shard."""
        whole: dict[str, str] = {}
        codes, firsts = np.unique(self._files.codes, return_index=True)
        for code, index in zip(codes.tolist(), firsts.tolist(), strict=True):
            folder = self._folders[code]
            if folder not in whole:
                root, found, _ = self._source.locate(index).rpartition(self._files.values[code])
                is_local = found and ": " not in root
                whole[folder] = os.path.abspath(root + folder) if is_local else folder  # noqa: PTH100 (it keeps links)
        return {folder: whole.get(folder, folder) for folder in set(self._folders)}
