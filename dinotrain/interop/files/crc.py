"""`torch.save` writes a ZIP archive with a CRC-32 for each tensor, and `torch.load` checks none of them."""

import functools
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

from dinotrain.errors import UserError

_READ_BYTES = 1 << 20


def check_crcs(file: Path | BinaryIO, name: str) -> None:
    if not zipfile.is_zipfile(file):  # PyTorch's older format has none
        return
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 where the writer had them turned off
                    _read_through(archive, entry)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{name} is damaged ({error}); copy it again, or take another checkpoint") from error


def check_file_once(path: Path) -> None:
    """A command opens the same weights several times."""
    status = path.stat()
    _check_version(path.absolute(), status.st_size, status.st_ctime_ns)


@functools.lru_cache(64)
def _check_version(path: Path, size: int, changed_ns: int) -> None:
    check_crcs(path, str(path))


def _read_through(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """At its end, zipfile compares the CRC."""
    with archive.open(entry) as content:
        while content.read(_READ_BYTES):
            pass
