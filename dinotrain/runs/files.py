"""Writing so that a kill at any moment leaves the old or the new, and reading versioned manifests."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dinotrain.errors import UserError


class NewerFormat(UserError):
    pass


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    with staging_path(path).open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    staging_path(path).replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def fresh_staging_folder(folder: Path) -> None:
    shutil.rmtree(staging_path(folder), ignore_errors=True)
    staging_path(folder).mkdir(parents=True)


def publish_folder(folder: Path) -> None:
    """Give a finished staging folder its name."""
    if folder.exists():
        remove_folder(folder)
    _flush(staging_path(folder))
    staging_path(folder).rename(folder)
    _flush(folder.parent)  # or a power cut could undo the renaming, and not the pruning that follows it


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


def remove_folder(folder: Path) -> None:
    """It loses its name first, so that nobody finds half of it."""
    doomed = folder.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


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
