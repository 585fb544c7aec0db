"""Checks the CRC-32 that `torch.save` stores for each tensor, because `torch.load` checks none of them."""

import functools
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

from dinotrain.errors import UserError

_READ_BYTES = 1 << 20


def check_crcs(file: Path | BinaryIO, name: str) -> None:
    if not zipfile.is_zipfile(file):  # PyTorch's older format has no CRCs
        return
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 if the writer had turned CRCs off
                    _read_to_end(archive, entry)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{name} is damaged ({error}); copy it again, or take another checkpoint") from error


def check_file_once(path: Path) -> None:
    """Skips a file that has not changed since its last check, because a command opens its weights several times."""
    status = path.stat()
    _check_version(path.absolute(), status.st_size, status.st_ctime_ns)


@functools.lru_cache(64)
def _check_version(path: Path, size: int, changed_ns: int) -> None:
    """`size` and `changed_ns` are only part of the cache's key."""
    check_crcs(path, str(path))


def _read_to_end(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """zipfile compares an entry's CRC when it reaches the entry's end."""
    with archive.open(entry) as content:
        while content.read(_READ_BYTES):
            pass
