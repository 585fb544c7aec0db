"""Writes predicted masks and depths, as one file for each image."""

import hashlib
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dinotrain.data.decode.pillow import limits_lifted
from dinotrain.data.file_types import is_image
from dinotrain.inference.heads.dense import DenseHead, DepthHead, SegmentationHead
from dinotrain.utils.files import replacing, shortened

MAX_UINT16 = 2**16 - 1
_THREADS = 4
_MAX_QUEUED_BYTES = 128 << 20
_INDEX_ENDING = re.compile(r"#\d+$")


class PixelFiles:
    """The files of the images `keys` lie in `masks/` or `depths/` within `folder`, and are named like the images.

    They are written by threads, so call `wait` before relying on them.
    """

    def __init__(self, head: DenseHead, folder: Path, keys: Callable[[], Iterable[str]]) -> None:
        self._head = head
        self._folder = folder
        self.kind = "mask" if isinstance(head, SegmentationHead) else "depth"
        self.dtype = _file_dtype(head)
        self._suffix = ".tif" if self.dtype.kind == "f" else ".png"
        self._common_folder = _common_folder(keys())
        # Hashes stand in for the names, of which there may be too many to keep.
        hashes = np.fromiter((_name_hash(self._stem(key)) for key in keys()), np.uint64)
        hashes.sort()
        self._shared_hashes = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        self._threads = ThreadPoolExecutor(_THREADS)
        self._queue: deque[tuple[Future[None], int]] = deque()
        self._queued_bytes = 0

    def name(self, index: int, key: str) -> str:
        """Returns the path within the folder. Images like `a.jpg` and `a.bmp` get their index into their names."""
        stem = self._stem(key)
        if self._needs_index(stem):
            stem += f"#{index}"
        return f"{self.kind}s/{stem}{self._suffix}"

    def path(self, index: int, key: str) -> Path:
        return self._folder / self.name(index, key)

    def write(self, index: int, key: str, prediction: Tensor) -> None:
        """`prediction` is a result of the head's `merge`, on the CPU."""
        future = self._threads.submit(self._save, self.path(index, key), prediction)
        self._queue.append((future, prediction.nbytes))
        self._queued_bytes += prediction.nbytes
        while self._queued_bytes > _MAX_QUEUED_BYTES:
            self._wait_for_oldest()

    def wait(self) -> None:
        while self._queue:
            self._wait_for_oldest()

    def read(self, index: int, key: str) -> np.ndarray:
        with limits_lifted(), Image.open(self.path(index, key)) as image:
            return np.array(image, self.dtype)

    def move_to(self, folder: Path) -> None:
        """Moves the files one by one, because `folder` may hold others."""
        for path in list(self._folder.glob(f"{self.kind}s/**/*{self._suffix}")):
            if path.is_file():
                moved = folder / path.relative_to(self._folder)
                moved.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, moved)
        self._folder = folder

    def _needs_index(self, stem: str) -> bool:
        """If `a.jpg` gets the name `a#1`, then an image `a#1.jpg` needs its index too."""
        if _name_hash(stem) in self._shared_hashes:
            return True
        ending = _INDEX_ENDING.search(stem)
        return ending is not None and self._needs_index(stem[: ending.start()])

    def _wait_for_oldest(self) -> None:
        future, size = self._queue.popleft()
        self._queued_bytes -= size
        future.result()

    def _save(self, path: Path, prediction: Tensor) -> None:
        image = Image.fromarray(self._file_values(prediction))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            # The lowest level of compression is several times as fast as the usual one.
            image.save(file, "PNG" if self._suffix == ".png" else "TIFF", compress_level=1)

    def _file_values(self, prediction: Tensor) -> np.ndarray:
        head = self._head
        if isinstance(head, SegmentationHead):
            values: np.ndarray = np.array(head.values, self.dtype)[prediction.numpy()]
            return values
        assert isinstance(head, DepthHead)
        units = (prediction.numpy() / head.unit).round()
        return units.clip(1, MAX_UINT16).astype(self.dtype)  # In a depth map, 0 means that nothing was measured.

    def _stem(self, key: str) -> str:
        """Returns a relative path without a suffix. It cannot lead out of the folder, and is not hidden."""
        key = key.removeprefix(self._common_folder)
        if is_image(key):
            key = key.rpartition(".")[0]
        parts = [_plain_name(part) for part in key.split("/") if part not in ("", ".")]
        # A folder must not take the name of a file.
        return "/".join(parts).replace(f"{self._suffix}/", f"{self._suffix}_/") or "_"


def _plain_name(name: str) -> str:
    name = shortened(name)
    return f"_{name}" if name.startswith(".") else name


def _file_dtype(head: DenseHead) -> np.dtype:
    """A PNG holds whole numbers from 0 to 65,535. Masks with other values become TIFFs."""
    if not isinstance(head, SegmentationHead):
        return np.dtype(np.uint16)
    values = torch.tensor(head.values, dtype=torch.float64)
    if values.min() < 0 or values.max() > MAX_UINT16 or values.frac().any():
        return np.dtype(np.float32)
    return np.dtype(np.uint8 if values.max() < 256 else np.uint16)


def _common_folder(keys: Iterable[str]) -> str:
    """Returns the folder that holds all keys, with its final slash, if they are absolute paths."""
    folder = None
    for key in keys:
        if not key.startswith("/"):
            return ""
        if folder is None:
            folder = key.rpartition("/")[0]
        while not key.startswith(f"{folder}/"):
            folder = folder.rpartition("/")[0]
    return f"{folder or ''}/"


def _name_hash(stem: str) -> int:
    """Names that differ only in case get the same hash, because some file systems take them for one."""
    return int.from_bytes(hashlib.blake2b(os.fsencode(stem.casefold()), digest_size=8).digest())
