"""Which files count as images, and how large an image may be."""

from dinotrain.errors import UnreadableImage

# fmt: off
# The suffixes that the first release knew. If a shard's sample has several images, the earliest suffix here wins.
FIRST_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".npy",
)
SUFFIXES = (
    *FIRST_SUFFIXES,
    ".avif", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".apng", ".mpo", ".btf", ".tf8", ".lsm", ".stk", ".svs",
    ".pbm", ".pnm", ".pfm", ".qoi", ".tga", ".pcx", ".dcx", ".sgi", ".rgb", ".rgba", ".bw", ".ras", ".psd", ".dib",
    ".dds", ".blp", ".ico", ".icns", ".cur", ".im", ".msp", ".xbm", ".xpm", ".fits", ".fit",
)
# fmt: on
USUAL_SUFFIXES = ".jpg .png .webp .tif .avif .jp2 .npy and the like"  # for messages
MAX_FILE_BYTES = 2 << 30
_SYSTEM_NAMES = ("__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN")


def is_image(name: str, suffixes: tuple[str, ...] = SUFFIXES) -> bool:
    return name.lower().endswith(suffixes)


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or belongs to the operating system."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImage(f"its {size:,} bytes are over the limit of {MAX_FILE_BYTES >> 30} GiB")


def check_pixels(height: int, width: int, channels: int, max_pixels: int) -> None:
    """Refuses an image that is too large. Beyond four channels, every four values count as one pixel."""
    if height * width * max(channels, 4) > 4 * max_pixels:
        bands = f" × {channels}" if channels > 4 else ""
        raise UnreadableImage(f"its {width} × {height}{bands} pixels are over data.max_pixels={max_pixels}")
