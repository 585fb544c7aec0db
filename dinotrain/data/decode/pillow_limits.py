"""Pillow's limits are global, so they are lifted only while one of our images is open."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, PngImagePlugin


class _Lifting:
    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK


_lifting = _Lifting()
os.register_at_fork(after_in_child=lambda: setattr(_lifting, "lock", threading.Lock()))  # a thread may have held it


@contextmanager
def limits_lifted() -> Iterator[None]:
    with _lifting.lock:
        if not _lifting.users:
            _lifting.before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        _lifting.users += 1
        Image.MAX_IMAGE_PIXELS = None  # `Decoding.max_pixels` takes its place
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a large colour profile is no damage
    try:
        yield
    finally:
        with _lifting.lock:
            _lifting.users -= 1
            if not _lifting.users:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = _lifting.before
