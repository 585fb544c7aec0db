"""Unpacks Fashion-MNIST (Debian's `dataset-fashion-mnist`) into class folders, or into the shipped sample.

python -m benchmarks.quality.fashion_mnist folders OUT
    writes OUT/train and OUT/test, and prints the k-NN of raw pixels
python -m benchmarks.quality.fashion_mnist sample dinotrain/data/sample/fashion_mnist.npz
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dinotrain.eval.knn import knn_predict

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
ARCHIVE = Path("/usr/share/datasets/fashion-mnist")
SAMPLE_SIZES = {"train": 6000, "test": 2000}


def read_split(archive: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    stem = "t10k" if split == "test" else split
    images = np.frombuffer(
        gzip.decompress((archive / f"{stem}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(gzip.decompress((archive / f"{stem}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return images.reshape(-1, 28, 28), labels


def write_folder(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for name in CLASSES:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(folder / CLASSES[label] / f"{number:05d}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("form", choices=["folders", "sample"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--archive", type=Path, default=ARCHIVE)
    options = parser.parse_args()
    arrays: dict[str, np.ndarray] = {}
    for split, sample_size in SAMPLE_SIZES.items():
        count = sample_size if options.form == "sample" else None
        images, labels = (array[:count] for array in read_split(options.archive, split))
        arrays |= {f"{split}_images": images, f"{split}_labels": labels}
        if options.form == "folders":
            write_folder(options.out / split, images, labels)
    if options.form == "sample":
        np.savez_compressed(options.out, allow_pickle=False, classes=np.array(CLASSES), **arrays)
    bank, bank_labels, queries, truth = (torch.tensor(array) for array in arrays.values())
    predictions = knn_predict(bank.flatten(1), bank_labels.long(), queries.flatten(1), k=20)
    print(f"k-NN of raw pixels: {100 * (predictions == truth).float().mean():.2f}%")


if __name__ == "__main__":
    main()
