"""The inputs of the commands' and functions' cases."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10
_SIDE = 96


def make_images(folder: Path, count: int) -> None:
    """JPEGs in `images/<class>/`. Each is smooth noise around its class's pattern, so that features cluster."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 255, (CLASSES, 6, 6, 3))
    for number in range(count):
        label = number % CLASSES
        coarse = np.clip(patterns[label] + rng.normal(0, 80, patterns[label].shape), 0, 255).astype(np.uint8)
        path = folder / "images" / str(label) / f"{number:05d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(path, quality=90)
