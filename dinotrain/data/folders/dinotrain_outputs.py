"""What dinotrain wrote itself, and must not read as images."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from dinotrain.data.file_types import PICTURE_NAMES, is_our_picture, what_we_wrote
from dinotrain.errors import UserError

_FEATURES = re.compile(r"(?:^|/)(?:\w+-\d{6}|pooled|pooled_keys)\.npy$")
_FEW_LOOSE_FILES = 100


def refuse_our_folder(path: Path, given: str) -> None:
    """Also a file or folder within it, down to a run's `pictures/step_N/pca.png`."""
    path = path.absolute()
    holders = [path, *(inner.parent for inner in (path, *path.parents) if inner.name == "pictures")]
    if path.suffix == ".npy":
        holders.append(path.parent)
    for folder in holders:
        if what := what_we_wrote(folder):
            raise UserError(f"{given} holds {what} that dinotrain wrote, and no images; give the images themselves")


def outside_our_folders(root: Path, names: Sequence[str]) -> list[str]:
    """For the matches of a pattern."""

    @functools.cache
    def is_ours(folder: str) -> bool:
        if what_we_wrote(root / folder):
            return True
        return bool(folder) and is_ours(folder.rpartition("/")[0])

    return [name for name in names if not is_ours(name.rpartition("/")[0])]


def our_files(root: Path, images: Sequence[str]) -> set[str]:
    """Pictures of `visualize`, and features that were copied without their manifest.

    Opening every image would be slow, so the pictures' mark is looked for under their usual names, and in a few
    loose files.
    """
    named = [name for name in images if name.endswith((*PICTURE_NAMES, ".npy"))]
    folders = {name.rpartition("/")[0] for name in named if name.rpartition("/")[2] == "keys-000000.npy"}
    features = {name for name in named if name.rpartition("/")[0] in folders and _FEATURES.search(name)}
    pictures = [name for name in named if name.rpartition("/")[2] in PICTURE_NAMES]
    loose = [name for name in images if "/" not in name]
    if len(loose) <= _FEW_LOOSE_FILES:
        pictures += loose
    return features | {name for name in pictures if is_our_picture(root / name)}
