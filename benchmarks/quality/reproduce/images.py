"""Writes the images of the scale `cpu`, from Fashion-MNIST."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.quality.fashion_mnist import ARCHIVE, CLASSES, read_split, write_folder
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path

# Numbers of images.
_TRAINED = 20_000
_SCORED = 2000
_SEGMENTED = 1000
_LARGEST_CLASS = 5000  # of the long-tailed pool


def write_images(folder: Path, split: str) -> dict[str, str]:
    """Return the path of each set. The validation images are the last of the training split, and no run sees them."""
    if not folder.exists():
        if not ARCHIVE.exists():
            raise SystemExit(f"reproduce: {ARCHIVE} is missing; it is Debian's dataset-fashion-mnist")
        fresh_staging_folder(folder)
        _write(staging_path(folder))
        publish_folder(folder)
    names = {"images": "train", "bank": "train", "scored": split, "dense": f"dense-{split}", "pool": "pool"}
    return {role: str(folder / name) for role, name in names.items()}


def _write(folder: Path) -> None:
    images, labels = read_split(ARCHIVE, "train")
    write_folder(folder / "train", images[:_TRAINED], labels[:_TRAINED])

    sizes = [int(_LARGEST_CLASS * 0.6**label) for label in range(len(CLASSES))]
    pool = np.concatenate([np.flatnonzero(labels[:-_SCORED] == label)[:size] for label, size in enumerate(sizes)])
    write_folder(folder / "pool", images[pool], labels[pool])

    scored = {"val": (images[-_SCORED:], labels[-_SCORED:]), "test": read_split(ARCHIVE, "test")}
    for split, (split_images, split_labels) in scored.items():
        write_folder(folder / split, split_images[:_SCORED], split_labels[:_SCORED])
        _write_segmentation(folder / f"dense-{split}", split_images, split_labels)


def _write_segmentation(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """Each image joins the halves of two garments. With one garment, the CLS feature alone would segment best."""
    masks = np.where(images > 16, labels[:, None, None] + 1, 0).astype(np.uint8)  # 0 is the background
    for kind, arrays in {"images": images, "masks": masks}.items():
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for number in range(_SEGMENTED):
            pixels = np.hstack([arrays[number, :, :14], arrays[number + _SEGMENTED, :, 14:]])
            Image.fromarray(pixels).save(folder / kind / f"{number}.png")
