"""Reads local files. When a read fails, the error says whether the file, a folder or the storage is at fault."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dinotrain.data.file_types import check_file_size, is_image, is_stray
from dinotrain.errors import DataOutage, UnreadableImage

_PATH_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM)  # of the file, or of a folder above it
_FILE_ERRORS = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)  # always of the file
_MAX_LINK_DEPTH = 40  # as in Linux


class MissingFolder(DataOutage):
    """A folder on the way to a file is missing, empty or forbidden."""

    folder: Path
    is_behind_link = False  # whether the file is a link, and the folder is on the way to its target


class MissingFile(UnreadableImage):
    """A file is missing from a folder that still holds other images."""


@contextmanager
def opened(path: str, dir_fd: int | None = None) -> Iterator[tuple[int, int]]:
    """Yields a regular file's descriptor and size. A plain `open` would block for ever on a FIFO."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=dir_fd)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImage("not a regular file")
        check_file_size(status.st_size)
        os.set_blocking(descriptor, True)
        yield descriptor, status.st_size
    finally:
        os.close(descriptor)


def read_file(path: str) -> bytes:
    """Raises UnreadableImage if the file itself is at fault, and DataOutage for any other failure."""
    try:
        data = _read_if_reachable(path)
        return _read_or_find_cause(path) if data is None else data
    except DataOutage:
        raise
    except OSError as error:
        if error.errno in _FILE_ERRORS:
            raise UnreadableImage(error.strerror) from error
        raise DataOutage(f"cannot read {path}: {error.strerror}") from error


def _read_if_reachable(path: str, dir_fd: int | None = None) -> bytes | None:
    try:
        with opened(path, dir_fd) as (descriptor, _), open(descriptor, "rb", buffering=0, closefd=False) as file:
            return file.readall()
    except OSError as error:
        if error.errno not in _PATH_ERRORS:
            raise
        return None


def _read_or_find_cause(given: str) -> bytes:
    """Tries again, link by link, and raises the error of whichever part of the path is at fault.

    The nearest existing folder is held open, so the answer is right even if that folder comes and goes meanwhile.
    """
    path = Path(given).absolute()
    for links_followed in range(_MAX_LINK_DEPTH):
        with _open_nearest_folder(path) as (folder, dir_fd):
            relative_path = path.relative_to(folder)
            data = _read_if_reachable(str(relative_path), dir_fd)
            if data is not None:
                return data
            culprit = _unreachable_part(path, folder, dir_fd)
            if culprit == path:  # the file is a link, so look at its target
                path = folder / os.readlink(relative_path, dir_fd=dir_fd)
                continue
        outage = MissingFolder(
            f"cannot read {given}: {culprit} is missing or empty; when it is back, run the same command"
        )
        outage.folder = culprit
        outage.is_behind_link = links_followed > 0
        raise outage
    raise UnreadableImage(os.strerror(errno.ELOOP))


def _unreachable_part(path: Path, folder: Path, dir_fd: int) -> Path:
    """The folder that keeps `path` from being read, or `path` if it is a link. Raises if the file is at fault."""
    child = folder / path.relative_to(folder).parts[0]
    try:
        mode = os.lstat(child.name, dir_fd=dir_fd).st_mode
    except OSError as error:
        if error.errno not in _PATH_ERRORS:
            raise
        if error.errno != errno.ENOENT or _looks_unmounted(dir_fd):
            return folder
        if child == path:
            raise MissingFile(error.strerror) from error
        return child
    if child == path and not stat.S_ISLNK(mode):
        raise UnreadableImage(os.strerror(errno.EACCES))
    return child


def find_missing_folder(folder: Path) -> Path | None:
    """The highest folder on the way to `folder`, itself included, that is missing or empty."""
    folder = folder.absolute()
    with _open_nearest_folder(folder / "any file") as (nearest, dir_fd):
        if _looks_unmounted(dir_fd):
            return nearest
    if nearest == folder:
        return None
    return nearest / folder.relative_to(nearest).parts[0]


@contextmanager
def _open_nearest_folder(path: Path) -> Iterator[tuple[Path, int]]:
    """Yields the deepest folder above `path` that exists, and a descriptor for it."""
    for folder in path.parents:
        try:
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            if error.errno not in (*_PATH_ERRORS, *_FILE_ERRORS):
                raise
            continue
        try:
            yield folder, descriptor
        finally:
            os.close(descriptor)
        return


def _looks_unmounted(dir_fd: int) -> bool:
    """Whether a folder holds no image, subfolder or link. An idle mount point may still hold a text file."""
    try:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=dir_fd)
    except PermissionError:  # the folder may be entered, but not listed
        return False
    try:
        with os.scandir(descriptor) as entries:
            visible = (entry for entry in entries if not is_stray(entry.name))
            return not any(is_image(entry.name) or not entry.is_file(follow_symlinks=False) for entry in visible)
    finally:
        os.close(descriptor)


def folders_behind(root: Path, files: Sequence[str]) -> list[Path]:
    """The folders needed to read `files`: `root`, and wherever their paths or their links lead outside it."""
    folders = [root]
    for expand in (Path.absolute, Path.resolve):
        paths = [expand(Path(file)) for file in files]
        expanded_root = expand(root)
        outside = {path.parent for path in paths if not path.is_relative_to(expanded_root)}
        if not outside:
            continue
        common = Path(os.path.commonpath(outside))
        is_near_root = len(common.parts) <= 2  # such as / or /mnt
        folders += outside if is_near_root else [common]
    return folders
