"""Which files count as images, and how large one may be."""

import os
from collections.abc import Iterator
from pathlib import Path

from dinotrain.errors import UserError

# Where a sample has several image fields, the earliest of these is taken.
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".npy")
MAX_FILE_BYTES = 2 << 30
_OUR_MANIFESTS = ("run.json", "embeddings.json", "curation.json")
_STRAY_NAMES = ("__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN")


class UnreadableImage(Exception):
    """One image is bad, and the others may be used without it."""


class DataOutage(OSError):
    """Data that was there when it was opened cannot be reached. No image is to blame, and trying again may help."""


class MissingData(UserError):
    """A path leads to no data: a mistake if the job is new, and an outage if it has read that data before."""


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_stray(name: str) -> bool:
    """Of a file or folder that a system keeps for itself."""
    return name.startswith(".") or name in _STRAY_NAMES


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImage(f"its {size:,} bytes are over the limit of {MAX_FILE_BYTES >> 30} GiB")


def check_pixels(height: int, width: int, channels: int, max_pixels: int) -> None:
    """Beyond four channels, each four count as a pixel."""
    if height * width * max(channels, 4) > 4 * max_pixels:
        bands = f" × {channels}" * (channels > 4)
        raise UnreadableImage(f"its {width} × {height}{bands} pixels are over data.max_pixels={max_pixels}")


def files_below(folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Relative paths, through links and without strays."""
    if (real := folder.resolve()) in ancestors:  # a link back to a folder above
        return
    with os.scandir(folder) as entries:
        listed = [(entry.name, entry.is_dir()) for entry in entries if not is_stray(entry.name)]
    if prefix and any(name in _OUR_MANIFESTS for name, _ in listed):  # our own pictures and arrays are no data
        return
    for name, is_folder in listed:
        yield from files_below(folder / name, f"{prefix}{name}/", ancestors | {real}) if is_folder else [prefix + name]
