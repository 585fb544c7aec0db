"""Which files count as images, and how large one may be."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dinotrain.errors import DataOutage as DataOutage
from dinotrain.errors import UnreadableImage as UnreadableImage
from dinotrain.errors import UserError
from dinotrain.utils.files import refuse_dangling_link

# Where a sample has several image fields, the earliest of these is taken.
FIRST_SUFFIXES = tuple(".jpg .jpeg .jpe .jfif .webp .tif .tiff .png .bmp .gif .ppm .pgm .npy".split())  # noqa: SIM905
SUFFIXES = FIRST_SUFFIXES + tuple(
    ".avif .jp2 .j2k .j2c .jpc .jpf .jpx .apng .mpo .btf .tf8 .lsm .stk .svs .pbm .pnm .pfm .qoi .tga .pcx .dcx .sgi "  # noqa: SIM905
    ".rgb .rgba .bw .ras .psd .dib .dds .blp .ico .icns .cur .im .msp .xbm .xpm .fits .fit".split()
)
USUAL_SUFFIXES = ".jpg .png .webp .tif .avif .jp2 .npy and the like"  # for messages
MAX_FILE_BYTES = 2 << 30
OUR_MANIFESTS = {"run.json": "a run", "embeddings.json": "features", "curation.json": "the work of a curation"}
PICTURE_NAMES = ("batch.png", "pca.png", "attention.png", "similarity.png", "neighbours.png")  # of `visualize`
PICTURE_MARK = "drawn by dinotrain visualize"
_STRAY_NAMES = ("__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN")


class MissingData(UserError):
    """A path leads to no data: a mistake if the job is new, and an outage if it has read that data before."""


def is_image(name: str, suffixes: tuple[str, ...] = SUFFIXES) -> bool:
    return name.lower().endswith(suffixes)


def is_stray(name: str) -> bool:
    """Of a file or folder that a system keeps for itself."""
    return name.startswith(".") or name in _STRAY_NAMES


def what_we_wrote(folder: Path) -> str | None:
    """What the folder holds, if dinotrain made it."""
    for name, what in OUR_MANIFESTS.items():
        if os.path.isfile(folder / name) and not _is_users_json(folder / name):  # noqa: PTH113 (never raises)
            return what
    return None


def _is_users_json(path: Path) -> bool:
    """Such as an instrument's `run.json`. Ours state their format."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        is_ours = isinstance(content, dict) and isinstance(content.get("format"), int)
        return bool(content) and not is_ours
    return False


def is_our_picture(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return PICTURE_MARK.encode() in file.read(256)


def check_empty(out: Path, but: str = "") -> None:
    """A mount point counts as empty with its `lost+found`."""
    refuse_dangling_link(out)
    if out.is_file() or any(not is_stray(path.name) and path.name != but for path in out.glob("*")):
        raise UserError(f"out={out} is not an empty folder; choose another")


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImage(f"its {size:,} bytes are over the limit of {MAX_FILE_BYTES >> 30} GiB")


def check_pixels(height: int, width: int, channels: int, max_pixels: int) -> None:
    """Beyond four channels, each four count as a pixel."""
    if height * width * max(channels, 4) > 4 * max_pixels:
        bands = f" × {channels}" * (channels > 4)
        raise UnreadableImage(f"its {width} × {height}{bands} pixels are over data.max_pixels={max_pixels}")


def files_below(
    folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset(), gaps: list[str] | None = None
) -> Iterator[str]:
    """Relative paths, through links and without strays. Links that lead nowhere and empty folders join `gaps`."""
    if (real := folder.resolve()) in ancestors:  # a link back to a folder above
        return
    listed, gaps = _entries(folder), [] if gaps is None else gaps
    if prefix and any(name in OUR_MANIFESTS for name, _ in listed) and what_we_wrote(folder):
        return  # our own pictures and arrays are no data
    if prefix and not listed:
        gaps.append(prefix)
    for name, is_folder in listed:
        if is_folder:
            yield from files_below(folder / name, f"{prefix}{name}/", ancestors | {real}, gaps)
            continue
        if is_folder is None:
            gaps.append(prefix + name)
        yield prefix + name


def _entries(folder: Path) -> list[tuple[str, bool | None]]:
    """By a descriptor, or a link would seem to lead nowhere while a folder above it is away."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError as error:
        raise DataOutage(f"{folder} went away while it was being listed") from error
    try:
        with os.scandir(descriptor) as entries:
            return [(entry.name, _is_folder(entry, folder)) for entry in entries if not is_stray(entry.name)]
    finally:
        os.close(descriptor)


def _is_folder(entry: os.DirEntry, folder: Path) -> bool | None:
    """None for a link that leads nowhere."""
    try:
        if entry.is_symlink():
            entry.stat()
        return entry.is_dir()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        error.filename = str(folder / entry.name)
        raise
