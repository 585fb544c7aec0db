"""Lists the files below a folder."""

import errno
import os
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path

from dinotrain.data.file_types import is_stray
from dinotrain.data.folders.dinotrain_outputs import OUR_MANIFESTS, output_kind
from dinotrain.errors import DataOutage


class _EntryType(Enum):
    FILE = auto()
    FOLDER = auto()
    DANGLING_LINK = auto()


def files_below(folder: Path, gaps: list[str] | None = None) -> Iterator[str]:
    """Yields relative paths. Links are followed, and hidden files and dinotrain's output folders are skipped.

    Dangling links and empty folders are appended to `gaps`, because they are what an unmounted share leaves behind.
    """
    return _walk(folder, "", frozenset(), [] if gaps is None else gaps)


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path], gaps: list[str]) -> Iterator[str]:
    real_folder = folder.resolve()
    if real_folder in ancestors:  # a link back to a folder above
        return
    entries = _entries(folder)
    is_subfolder = bool(prefix)
    if is_subfolder and not OUR_MANIFESTS.keys().isdisjoint(entries) and output_kind(folder):
        return
    if is_subfolder and not entries:
        gaps.append(prefix)
    for name, entry_type in entries.items():
        if entry_type is _EntryType.FOLDER:
            yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {real_folder}, gaps)
            continue
        if entry_type is _EntryType.DANGLING_LINK:
            gaps.append(prefix + name)
        yield prefix + name


def _entries(folder: Path) -> dict[str, _EntryType]:
    """Lists through a descriptor. By path, every link would seem to dangle during an outage of a folder above."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError as error:
        raise DataOutage(f"{folder} disappeared while it was being listed") from error
    try:
        with os.scandir(descriptor) as entries:
            return {entry.name: _type_of(entry, folder) for entry in entries if not is_stray(entry.name)}
    finally:
        os.close(descriptor)


def _type_of(entry: os.DirEntry, folder: Path) -> _EntryType:
    try:
        if entry.is_symlink():
            entry.stat()  # raises if the link dangles
        return _EntryType.FOLDER if entry.is_dir() else _EntryType.FILE
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return _EntryType.DANGLING_LINK
        error.filename = str(folder / entry.name)
        raise
