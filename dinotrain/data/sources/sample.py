"""The Fashion-MNIST images that ship with the package."""

import hashlib
from importlib.resources import files

import numpy as np

from dinotrain.data.metadata.columns import number_classes
from dinotrain.data.sources.base import Source

SAMPLE_TRAIN = "sample:train"
SAMPLE_TEST = "sample:test"


class SampleSource(Source):
    is_serial = True

    def __init__(self, split: str) -> None:
        with (files("dinotrain.data") / "sample/fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
            self._images = arrays[f"{split}_images"]
            names = arrays["classes"][arrays[f"{split}_labels"]]
        self.classes, self._labels = number_classes(names.tolist())
        self.fingerprint = hashlib.sha256(self._images.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._labels)

    def key(self, index: int) -> str:
        return f"{index:04d}.pgm"

    def label(self, index: int) -> int:
        return int(self._labels[index])

    def fetch(self, index: int) -> bytes:
        return b"P5 28 28 255\n" + self._images[index].tobytes()  # a PGM file
