"""Curates 500 images from a pool of Fashion-MNIST in which class c holds 2,000 · 0.6^c, and prints the class entropy.

python -m benchmarks.long_tail OUT [KEY=VALUE ...]
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.fashion_mnist import CLASSES, read_split, write_folder
from dinotrain.cli import main


def entropy(keys: Iterable[str]) -> float:
    """As a share of the most that ten classes can have."""
    counts = np.array(list(Counter(key.partition("/")[0] for key in keys).values()))
    return float(-(counts / counts.sum() * np.log(counts / counts.sum())).sum() / math.log(len(CLASSES)))


if __name__ == "__main__":
    pool, out = Path(sys.argv[1]) / "pool", Path(sys.argv[1]) / "curated"
    images, labels = read_split(Path("/usr/share/datasets/fashion-mnist"), "train")
    chosen = np.concatenate(
        [np.flatnonzero(labels == label)[: int(2000 * 0.6**label)] for label in range(len(CLASSES))]
    )
    write_folder(pool, images[chosen], labels[chosen])
    words = f"data.path={pool}", "model=facebook/dinov2-small", "image_size=56", "size=500", f"out={out}"
    if status := main(["curate", *words, *sys.argv[2:]]):
        sys.exit(status)
    before, after = (
        entropy(CLASSES[label] for label in labels[chosen]),
        entropy((out / "selected.txt").read_text().split()),
    )
    print(f"normalised class entropy: {before:.3f} in the pool, {after:.3f} in the selection")
