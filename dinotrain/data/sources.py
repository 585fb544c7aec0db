"""Where images come from: a folder, or the sample that ships with the package."""

import hashlib
import os
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from dinotrain.data.decode import SUFFIXES, decode, to_pixels
from dinotrain.errors import UserError

SAMPLE_TRAIN, SAMPLE_TEST = "sample:train", "sample:test"
UNLABELLED = -1


class Source(Protocol):
    classes: list[str]
    labels: np.ndarray  # for each image, a position in `classes` or UNLABELLED
    fingerprint: str  # changes when an index comes to mean another image

    def __len__(self) -> int: ...

    def read(self, index: int, channels: int) -> Tensor:
        """uint8 [channels, H, W], or UnreadableImage."""
        ...


def open_source(path: str | None, key: str) -> Source:
    """`key` is the setting that gave the path."""
    if path is None:
        raise UserError(f"give a folder of images with {key}=FOLDER")
    if path in (SAMPLE_TRAIN, SAMPLE_TEST):
        return SampleSource(path.removeprefix("sample:"))
    root = Path(path).expanduser()
    if not root.is_dir():
        raise UserError(f"{key}={path} {'is not a folder' if root.exists() else 'does not exist'}")
    source = FolderSource(root)
    if not len(source):
        raise UserError(f"{key}={path} holds no images; looked in all its subfolders for {' '.join(SUFFIXES)}")
    return source


class FolderSource:
    """Every image below `root`, in the order of their paths. The first folder of a path is its class."""

    def __init__(self, root: Path) -> None:
        self.root = root
        keys = sorted(_image_keys(root, "", frozenset()))
        folders = [key.partition("/")[0] if "/" in key else "" for key in keys]
        self.classes = sorted(set(folders) - {""})
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(folder, UNLABELLED) for folder in folders], dtype=np.int32)
        # One string of bytes, because a forked worker that touches a list's items copies their pages.
        encoded = [os.fsencode(key) + b"\0" for key in keys]
        self._keys = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])
        self.fingerprint = hashlib.sha256(self._keys).hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self._keys[self._starts[index] : self._starts[index + 1] - 1])

    def read(self, index: int, channels: int) -> Tensor:
        return decode(self.path(index), channels)


class SampleSource:
    def __init__(self, split: str) -> None:
        with (files("dinotrain.data") / "sample/fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
            self._images, self.labels = arrays[f"{split}_images"], arrays[f"{split}_labels"].astype(np.int32)
            self.classes = arrays["classes"].tolist()
        self.fingerprint = hashlib.sha256(self._images.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int, channels: int) -> Tensor:
        return to_pixels(Image.fromarray(self._images[index]), channels)


def _image_keys(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # a link back to a folder above
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                continue
            if entry.is_dir():
                yield from _image_keys(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})
            elif entry.name.lower().endswith(SUFFIXES):
                yield prefix + entry.name
