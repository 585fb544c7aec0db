"""Writing so that a kill at any moment leaves the old or the new, and reading versioned manifests."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dinotrain.errors import UserError

STAGING = ".dinotrain.partial"
_MANIFESTS = {"backbone.json", "checkpoint.json", "run.json"}


class NewerFormat(UserError):
    pass


def staging_path(path: Path) -> Path:
    """A folder that exists may be a link or a mount point, so its new files are gathered within it."""
    return path / STAGING if path.is_dir() else path.with_name(f".{path.name}.partial")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a failed write names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    staging = staging_path(path)
    try:
        with naming(path), staging.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    except BaseException:
        with suppress(OSError):
            staging.unlink()
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def fresh_staging_folder(folder: Path) -> None:
    refuse_dangling_link(folder)
    shutil.rmtree(staging_path(folder), ignore_errors=True)
    staging_path(folder).mkdir(parents=True)


def refuse_dangling_link(path: Path) -> None:
    """An OSError, since its target may be on storage that comes back."""
    if path.is_symlink() and not path.exists():
        raise OSError(f"{path} is a link to {path.readlink()}, which does not exist")


def publish_folder(folder: Path, outdated: Iterable[str] = ()) -> None:
    """Give a finished staging folder its name. Of the files that `folder` has already, only those go that it
    replaces or that are `outdated`; it has no manifest until all are in place."""
    staging = staging_path(folder)
    _flush(staging)
    if staging.parent != folder:
        staging.rename(folder)
        _flush(folder.parent)  # or a power cut could undo the renaming, and not the pruning that follows it
        return
    names = sorted((file.name for file in staging.iterdir()), key=_MANIFESTS.__contains__)
    for name in (*_MANIFESTS.intersection(names), *outdated):
        (folder / name).unlink(missing_ok=True)
    for name in names:
        (staging / name).replace(folder / name)
    staging.rmdir()
    _flush(folder)


def link_folder(source: Path, folder: Path) -> None:
    """A copy of a folder of files that takes no room. On the same file system it outlives its source."""
    fresh_staging_folder(folder)
    for file in source.iterdir():
        try:
            (staging_path(folder) / file.name).hardlink_to(file.resolve())
        except OSError:
            (staging_path(folder) / file.name).symlink_to(file.resolve())
    publish_folder(folder)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems refuse it for folders
        os.fsync(descriptor)
    os.close(descriptor)


def remove_folder(folder: Path, own: Sequence[str] = ("*",)) -> None:
    """It loses its name first, so that nobody finds half of it. Files that match no pattern of `own` are a user's,
    and stay in `removed_<name>`. Of a link, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
        return
    doomed = folder.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if all(any(map(entry.match, own)) for entry in folder.iterdir()):
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)  # NFS keeps a file that is still open somewhere
        return
    for entry in list(folder.rename(free_name(folder.with_name(f"removed_{folder.name}"))).iterdir()):
        if any(map(entry.match, own)):
            entry.unlink()


def free_name(path: Path) -> Path:
    names = (path.with_name(path.name + f"_{number}" * (number > 1)) for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def write_manifest(path: Path, version: int, content: dict[str, Any], indent: int | None = 1) -> None:
    write_text(path, json.dumps({"format": version, **content}, indent=indent) + "\n")


def read_manifest(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        return parse_manifest(path.read_bytes(), str(path), newest_version)
    except OSError as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def parse_manifest(data: bytes, path: str, newest_version: int) -> dict[str, Any]:
    try:
        manifest = json.loads(data)
        is_newer = manifest["format"] > newest_version
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    if is_newer:
        raise NewerFormat(
            f"{path} has format {manifest['format']}; this dinotrain reads up to {newest_version}: upgrade it"
        )
    return manifest
