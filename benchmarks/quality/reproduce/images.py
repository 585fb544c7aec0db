"""The images of the small scale, from Fashion-MNIST."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.quality.fashion_mnist import CLASSES, read_split, write_folder
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path

ARCHIVE = Path("/usr/share/datasets/fashion-mnist")
_TRAINED, _SCORED, _SEGMENTED, _LARGEST_CLASS = 20_000, 2000, 1000, 5000


def write_images(folder: Path, split: str) -> dict[str, str]:
    """The validation images are the last of the training split, which no run learns from."""
    if not folder.exists():
        if not ARCHIVE.exists():
            raise SystemExit(f"reproduce: {ARCHIVE} is missing; it is Debian's dataset-fashion-mnist")
        fresh_staging_folder(folder)
        _write(staging_path(folder))
        publish_folder(folder)
    names = {"images": "train", "bank": "train", "scored": split, "dense": f"dense-{split}", "pool": "pool"}
    return {role: str(folder / name) for role, name in names.items()}


def _write(folder: Path) -> None:
    (images, labels), test = read_split(ARCHIVE, "train"), read_split(ARCHIVE, "test")
    write_folder(folder / "train", images[:_TRAINED], labels[:_TRAINED])
    sizes = [int(_LARGEST_CLASS * 0.6**label) for label in range(len(CLASSES))]
    tail = np.concatenate([np.flatnonzero(labels[:-_SCORED] == label)[:size] for label, size in enumerate(sizes)])
    write_folder(folder / "pool", images[tail], labels[tail])
    for split, (own, own_labels) in {"val": (images[-_SCORED:], labels[-_SCORED:]), "test": test}.items():
        write_folder(folder / split, own[:_SCORED], own_labels[:_SCORED])
        masks = np.where(own > 16, own_labels[:, None, None] + 1, 0).astype(np.uint8)  # 0 is the background
        for number in range(_SEGMENTED):
            for kind, whole in {"images": own, "masks": masks}.items():
                # Halves of two garments, or the CLS feature alone would segment best.
                pixels = np.hstack([whole[number, :, :14], whole[number + _SEGMENTED, :, 14:]])
                (folder / f"dense-{split}" / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / f"dense-{split}" / kind / f"{number}.png")
