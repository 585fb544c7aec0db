"""Atomic writes of files and folders, and the JSON manifests that carry a format version.

Everything is written under a hidden staging name and renamed when it is complete. A kill at any moment therefore
leaves either the old version or the new version.
"""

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
_MAX_NAME_BYTES = 200  # File systems allow 255.


class NewerFormat(UserError):
    """A manifest was written by a later release, in a format that this release cannot read."""


def staging_path(path: Path) -> Path:
    """The hidden path at which `path` is written until it is complete."""
    if path.is_dir():
        # An existing folder may be a link or a mount point, which a rename cannot replace.
        return path / STAGING
    return path.with_name(f".{path.name}.partial")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to an OSError that names no file, such as that of a failed write."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file to write to. The file replaces `path` only if the block ends without an error."""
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
    """Creates the empty staging folder of `folder`, and discards what an interrupted write left there."""
    refuse_dangling_link(folder)
    shutil.rmtree(staging_path(folder), ignore_errors=True)
    staging_path(folder).mkdir(parents=True)


def refuse_dangling_link(path: Path) -> None:
    """Raises an OSError and not a UserError, because the link's target may only be suffering an outage."""
    if path.is_symlink() and not path.exists():
        raise OSError(f"{path} is a link to {path.readlink()}, which does not exist")


def publish_folder(folder: Path, outdated: Iterable[str] = ()) -> None:
    """Turns the finished staging folder into `folder`.

    If `folder` exists already, it keeps its files, except those that are replaced or listed in `outdated`. Its manifest
    is removed first and written last, so a reader never accepts a mixture of old and new files.
    """
    staging = staging_path(folder)
    _sync_folder(staging)
    if staging.parent != folder:
        staging.rename(folder)
        # Without this, a power cut could undo the rename but keep the pruning of older folders that follows.
        _sync_folder(folder.parent)
        return
    names = {file.name for file in staging.iterdir()}
    manifests = names & _MANIFESTS
    for name in (*manifests, *outdated):
        (folder / name).unlink(missing_ok=True)
    for name in (*(names - manifests), *manifests):
        (staging / name).replace(folder / name)
    staging.rmdir()
    _sync_folder(folder)


def link_folder(source: Path, folder: Path, or_copy: bool = False) -> None:
    """Fills `folder` with hard links to the files of `source`, as those outlive the source.

    Where that is impossible, it makes symbolic links or, with `or_copy`, copies.
    """
    fresh_staging_folder(folder)
    for file in source.iterdir():
        link = staging_path(folder) / file.name
        try:
            link.hardlink_to(file.resolve())
        except OSError:
            if not or_copy:
                link.symlink_to(file.resolve())
            elif file.is_file():
                with file.open("rb") as original, replacing(link) as copy:
                    shutil.copyfileobj(original, copy)
    publish_folder(folder)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems refuse to sync a folder
        os.fsync(descriptor)
    os.close(descriptor)


def remove_folder(folder: Path, patterns: Sequence[str] = ("*",)) -> None:
    """Removes a folder. It is renamed first, so that no reader finds half of it.

    Files that match none of `patterns` belong to the user, and are left in `removed_<name>`. If `folder` is a link,
    only the link is removed.
    """
    if folder.is_symlink():
        folder.unlink()
        return
    trash = folder.with_name(".removed")
    shutil.rmtree(trash, ignore_errors=True)
    if all(matches_any(entry, patterns) for entry in folder.iterdir()):
        folder.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)  # NFS keeps a file that is still open somewhere
        return
    leftovers = folder.rename(free_name(folder.with_name(f"removed_{folder.name}")))
    for entry in list(leftovers.iterdir()):
        if matches_any(entry, patterns):
            entry.unlink()


def matches_any(path: Path, patterns: Iterable[str]) -> bool:
    return any(path.match(pattern) for pattern in patterns)


def shortened(name: str) -> str:
    """Cuts a file's name so that a number and suffixes can still be added."""
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_NAME_BYTES:
        return name
    return encoded[:_MAX_NAME_BYTES].decode(errors="ignore")


def free_name(path: Path) -> Path:
    """The first of `path`, `path_2`, `path_3` and so on that does not exist."""
    candidate = path
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}_{number}")
    return candidate


def write_manifest(path: Path, version: int, content: dict[str, Any], indent: int | None = 1) -> None:
    write_text(path, json.dumps({"format": version, **content}, indent=indent) + "\n")


def read_manifest(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        return parse_manifest(path.read_bytes(), str(path), newest_version)
    except OSError as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def parse_manifest(data: bytes, path: str, newest_version: int) -> dict[str, Any]:
    """Refuses a format later than `newest_version`. `path` is only used in error messages."""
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
