"""Curates a pool of ten classes, each 0.6 times as large as the one before, and prints the class entropy.

python -m benchmarks.quality.long_tail OUT [--pool fashion|crops|digits] [--order N] [KEY=VALUE ...]
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.quality.fashion_mnist import CLASSES, read_split
from dinotrain.cli.entry import main

Classes = dict[str, list[np.ndarray]]
_PHOTOGRAPHS = "astronaut chelsea coffee rocket camera coins brick grass gravel immunohistochemistry"


def fashion() -> Classes:
    images, labels = read_split(Path("/usr/share/datasets/fashion-mnist"), "train")
    return {name: list(images[labels == label][:2000]) for label, name in enumerate(CLASSES)}


def crops() -> Classes:
    """A class is one of scikit-image's photographs."""
    import skimage.data

    rng = np.random.default_rng(0)

    def crop(photo: np.ndarray) -> np.ndarray:
        side = rng.integers(48, 128)
        top, left = rng.integers(np.array(photo.shape[:2]) - side)
        return photo[top : top + side, left : left + side]

    photos = {name: getattr(skimage.data, name)() for name in _PHOTOGRAPHS.split()}
    return {name: [crop(photo) for _ in range(1000)] for name, photo in photos.items()}


def digits() -> Classes:
    """Alpaydin and Kaynak's handwritten digits of 8 × 8 px, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (data.images * 255 / 16).astype(np.uint8)
    return {str(label): list(images[data.target == label][:174]) for label in range(10)}


POOLS = {"fashion": (fashion, 500), "crops": (crops, 250), "digits": (digits, 100)}  # and how many are selected


def write_pool(folder: Path, classes: Classes, order: int) -> list[str]:
    """Write class folders of falling size, and return the images' keys."""
    names = np.random.default_rng(order).permutation(list(classes)).tolist() if order else list(classes)
    keys: list[str] = []
    for rank, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(classes[name][: int(len(classes[name]) * 0.6**rank)], len(keys)):
            keys.append(f"{name}/{number:05d}.png")
            Image.fromarray(image).save(folder / keys[-1])
    return keys


def entropy(keys: Iterable[str]) -> float:
    """The entropy of the images' classes, divided by that of ten equal classes."""
    counts = np.array(list(Counter(key.partition("/")[0] for key in keys).values()))
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum() / math.log(len(CLASSES)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", help="for `dinotrain curate`")
    parser.add_argument("--pool", choices=POOLS, default="fashion")
    parser.add_argument("--order", type=int, default=0, help="a seed that shuffles the classes' sizes; 0: by label")
    options = parser.parse_intermixed_args()
    read, size = POOLS[options.pool]
    pool, out = (options.out / f"{options.pool}-{options.order}" / name for name in ("pool", "curated"))
    before = entropy(write_pool(pool, read(), options.order))
    overrides = f"data.path={pool}", "model=facebook/dinov2-small", "image_size=56", f"size={size}", f"out={out}"
    if status := main(["curate", *overrides, *options.settings]):
        sys.exit(status)
    after = entropy((out / "selected.txt").read_text().split())
    print(f"normalised class entropy: {before:.4f} in the pool, {after:.4f} in the selection")
