"""Reads a local file, and tells a bad file from a folder that is away."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dinotrain.data.file_types import check_file_size, is_image, is_stray
from dinotrain.errors import DataOutage, UnreadableImage

_OF_THE_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM)  # the file's fault, or a folder's
_OF_THE_FILE = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)
_MOST_LINKS = 40  # as in Linux


class LostFolder(DataOutage):
    """A folder on the way to a file is missing, closed or empty."""

    folder: Path
    is_behind_link = False  # the file is a link, and the folder its target's


class LostFile(UnreadableImage):
    """A file is missing from a folder that is there."""


@contextmanager
def opened(path: str, within: int | None = None) -> Iterator[tuple[int, int]]:
    """A descriptor and the size. Opening a FIFO in the usual way would wait for ever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=within)
    try:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise UnreadableImage("not a regular file")
        check_file_size(found.st_size)
        os.set_blocking(descriptor, True)
        yield descriptor, found.st_size
    finally:
        os.close(descriptor)


def read_file(path: str) -> bytes:
    """Raises UnreadableImage only if the file itself is at fault, and else DataOutage."""
    try:
        return _read_again(path) if (data := _read_if_found(path)) is None else data
    except DataOutage:
        raise
    except OSError as error:
        if error.errno in _OF_THE_FILE:
            raise UnreadableImage(error.strerror) from error
        raise DataOutage(f"cannot read {path}: {error.strerror}") from error


def _read_if_found(path: str, within: int | None = None) -> bytes | None:
    try:
        with opened(path, within) as (descriptor, _), open(descriptor, "rb", 0, closefd=False) as file:
            return file.readall()
    except OSError as error:
        if error.errno not in _OF_THE_PATH:
            raise
        return None


def _read_again(given: str) -> bytes:
    """The second look holds the folder open, so its verdict is sound even if that comes and goes meanwhile."""
    path = Path(given).absolute()
    for links in range(_MOST_LINKS):
        with _nearest_folder(path) as (folder, within):
            rest = path.relative_to(folder)
            if (data := _read_if_found(str(rest), within)) is not None:
                return data
            lost = folder / rest.parts[0]
            try:
                is_link = stat.S_ISLNK(os.lstat(rest.parts[0], dir_fd=within).st_mode)
            except OSError as error:
                if error.errno not in _OF_THE_PATH:
                    raise
                if error.errno != errno.ENOENT or _is_bare(within):
                    lost = folder
                elif lost == path:
                    raise LostFile(error.strerror) from error
            else:
                if lost == path and not is_link:
                    raise UnreadableImage(os.strerror(errno.EACCES))
                if lost == path:
                    path = folder / os.readlink(rest, dir_fd=within)
                    continue
        outage = LostFolder(f"cannot read {given}: {lost} is missing or empty; when it is back, run the same command")
        outage.folder, outage.is_behind_link = lost, links > 0
        raise outage
    raise UnreadableImage(os.strerror(errno.ELOOP))


def lost_folder(folder: Path) -> Path | None:
    """`folder`, or the one above it, that is missing or empty."""
    with _nearest_folder((folder := folder.absolute()) / "*") as (nearest, within):
        if _is_bare(within):
            return nearest
    return None if nearest == folder else nearest / folder.relative_to(nearest).parts[0]


@contextmanager
def _nearest_folder(path: Path) -> Iterator[tuple[Path, int]]:
    for folder in path.parents:
        try:
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            if error.errno not in (*_OF_THE_PATH, *_OF_THE_FILE):
                raise
            continue
        try:
            yield folder, descriptor
        finally:
            os.close(descriptor)
        return


def _is_bare(within: int) -> bool:
    """As a mount point is while nothing is mounted on it; it may hold a note."""
    try:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=within)
    except PermissionError:  # a folder that may be entered, and not listed
        return False
    try:
        with os.scandir(descriptor) as entries:
            return not any(
                is_image(entry.name) or not entry.is_file(follow_symlinks=False)
                for entry in entries
                if not is_stray(entry.name)
            )
    finally:
        os.close(descriptor)
