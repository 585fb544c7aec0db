"""Writes five small sets of images, each as class folders under train/, val/ and test/.

The folder unlabelled/ repeats train/ without its classes. Three sets come from public folders that the user gives.
The other two come from Debian's packages.
"""

import csv
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.quality.brain_slices import TEMPLATES, VOLUME
from benchmarks.quality.fashion_mnist import ARCHIVE, read_split, write_folder
from dinotrain.data.formats.containers import library
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path

_CELL_SPLITS = ("train", "test", "val", "train", "test")  # The cells of each class are dealt to these in turn.
_RARE_CELL = "5"  # The set has one basophil.

_SLAB_SPLITS = ("train", "val", "train", "test")  # Neighbouring slices are alike, so whole slabs are dealt.
_SLAB = 6  # slices
_TILE = 48  # pixels of 1 mm
_TILE_COUNTS = {"train": 1500, "val": 750, "test": 750}
_LOBES = {  # the first and last numbers of their regions in the AAL atlas
    "frontal": (1, 28),
    "limbic": (29, 42),
    "occipital": (43, 56),
    "parietal": (57, 70),
    "central-grey": (71, 78),
    "temporal": (79, 90),
    "cerebellum": (91, 116),
}


def available_sets(sources: Path) -> list[str]:
    """The names of the sets whose images are in `sources`, or in an installed package."""
    packaged = {"fashion": ARCHIVE, "mri": VOLUME}
    return [name for name in SETS if packaged.get(name, sources / name).exists()]


def write_set(name: str, sources: Path, folder: Path) -> Path:
    """Return the folder of the set `name`, which is written into `folder` unless it is there."""
    out = folder / name
    if not out.exists():
        fresh_staging_folder(out)
        SETS[name](sources / name, staging_path(out))
        _copy_without_labels(staging_path(out) / "train", staging_path(out) / "unlabelled")
        publish_folder(out)
    return out


def _copy_without_labels(labelled: Path, out: Path) -> None:
    """Neither the names nor the order of the copies tell their classes."""
    files = sorted(labelled.glob("*/*"))
    out.mkdir()
    for number, file in zip(np.random.default_rng(0).permutation(len(files)), files, strict=True):
        shutil.copy(file, out / f"{number:05d}{file.suffix}")


def _write_clothes(source: Path, out: Path) -> None:
    for split, published_name in {"train": "train", "val": "validation", "test": "test"}.items():
        shutil.copytree(source / published_name, out / split)


def _write_cifar(source: Path, out: Path) -> None:
    shutil.copytree(source / "train", out / "train")
    for class_folder in (source / "test").iterdir():
        _deal(sorted(class_folder.iterdir()), ("val", "test"), class_folder.name, out)


def _write_cells(source: Path, out: Path) -> None:
    files_by_class: dict[str, list[Path]] = {}
    with (source / "labels.csv").open(newline="") as table:
        for row in csv.DictReader(table):
            file = source / "images" / f"{int(row['image ID']):03d}.jpg"
            files_by_class.setdefault(row["class label"], []).append(file)
    for label, files in files_by_class.items():
        if label != _RARE_CELL:
            _deal(files, _CELL_SPLITS, label, out)


def _write_fashion(_: Path, out: Path) -> None:
    images, labels = read_split(ARCHIVE, "train")
    write_folder(out / "train", images[:2000], labels[:2000])
    write_folder(out / "val", images[-1000:], labels[-1000:])
    images, labels = read_split(ARCHIVE, "test")
    write_folder(out / "test", images[:1000], labels[:1000])


def _write_mri(_: Path, out: Path) -> None:
    """Tiles of the axial slices of a T1 volume. A tile's class is the lobe at its centre."""
    nibabel = library("nibabel", "nifti")
    volume = np.asarray(nibabel.load(VOLUME).dataobj)
    atlas = np.asarray(nibabel.load(TEMPLATES / "aal.nii.gz").dataobj)
    padded = np.pad(volume, ((_TILE // 2,), (_TILE // 2,), (0,)))
    split_of_slice = np.array(_SLAB_SPLITS)[np.arange(atlas.shape[2]) // _SLAB % len(_SLAB_SPLITS)]
    generator = np.random.default_rng(0)
    for split, count in _TILE_COUNTS.items():
        for lobe, (first, last) in _LOBES.items():
            (out / split / lobe).mkdir(parents=True)
            centres = np.argwhere((first <= atlas) & (atlas <= last) & (split_of_slice == split))
            for x, y, z in generator.choice(centres, count // len(_LOBES), replace=False):
                tile = np.rot90(padded[x : x + _TILE, y : y + _TILE, z])
                Image.fromarray(tile).save(out / split / lobe / f"{z}-{x}-{y}.png")


def _deal(files: Sequence[Path], splits: Sequence[str], label: str, out: Path) -> None:
    for number, file in enumerate(files):
        folder = out / splits[number % len(splits)] / label
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)


SETS: dict[str, Callable[[Path, Path], None]] = {
    "clothes": _write_clothes,
    "cifar": _write_cifar,
    "cells": _write_cells,
    "fashion": _write_fashion,
    "mri": _write_mri,
}
