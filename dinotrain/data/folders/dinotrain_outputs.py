"""Recognises the runs, features, predictions and pictures that dinotrain wrote, which are never read as images."""

import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dinotrain.data.file_types import is_stray
from dinotrain.errors import UserError
from dinotrain.utils.files import refuse_dangling_link

OUR_MANIFESTS = {
    "run.json": "a run",
    "embeddings.json": "features",
    "predictions.json": "predictions",
    "curation.json": "the work of a curation",
}
RESULTS = "results.json"  # of `eval`
PICTURE_NAMES = ("batch.png", "pca.png", "attention.png", "similarity.png", "neighbours.png")  # of `visualize`
PICTURE_MARK = "drawn by dinotrain visualize"
_FEATURE_FILE = re.compile(r"(?:^|/)(?:\w+-\d{6}|pooled|pooled_keys)\.npy$")
_MAX_LOOSE_FILES_OPENED = 100


def output_kind(folder: Path) -> str | None:
    """What dinotrain wrote into this folder, such as "a run". None for any other folder."""
    for name, kind in OUR_MANIFESTS.items():
        if os.path.isfile(folder / name) and not _is_foreign_json(folder / name):  # noqa: PTH113 (never raises)
            return kind
    return None


def _is_foreign_json(path: Path) -> bool:
    """An instrument may write a `run.json` too. Only dinotrain's manifests state a format number."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    has_format = isinstance(content, dict) and isinstance(content.get("format"), int)
    return bool(content) and not has_format


def is_our_picture(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return PICTURE_MARK.encode() in file.read(256)


def check_empty(out: Path, but: str = "") -> None:
    """Refuses an output folder that holds anything except `but` and system files such as `lost+found`."""
    refuse_dangling_link(out)
    if out.is_file() or any(not is_stray(path.name) and path.name != but for path in out.glob("*")):
        raise UserError(f"out={out} is not an empty folder; choose another")


def refuse_output_folder(path: Path, given: str) -> None:
    """Refuses an output folder as input, and also its arrays and pictures, such as `pictures/step_N/pca.png`."""
    path = path.absolute()
    folders = [path]
    folders += [ancestor.parent for ancestor in (path, *path.parents) if ancestor.name == "pictures"]
    if path.suffix == ".npy":
        folders.append(path.parent)
    for folder in folders:
        if kind := output_kind(folder):
            raise UserError(f"{given} holds {kind} that dinotrain wrote, and no images; give the images themselves")


def outside_our_folders(root: Path, names: Sequence[str]) -> list[str]:
    """The matches of a pattern that do not lie in an output folder."""

    @functools.cache
    def is_within_output(folder: str) -> bool:
        if output_kind(root / folder):
            return True
        return bool(folder) and is_within_output(folder.rpartition("/")[0])

    return [name for name in names if not is_within_output(name.rpartition("/")[0])]


def our_files(root: Path, images: Sequence[str]) -> set[str]:
    """Pictures that `visualize` drew, and feature files that were copied without their manifest."""
    candidates = [name for name in images if name.endswith((*PICTURE_NAMES, ".npy"))]
    # Reading every image would be slow, so only those with a default name and a few loose files are checked.
    pictures = [name for name in candidates if name.rpartition("/")[2] in PICTURE_NAMES]
    loose = [name for name in images if "/" not in name]
    if len(loose) <= _MAX_LOOSE_FILES_OPENED:
        pictures += loose
    return _feature_files(candidates) | {name for name in pictures if is_our_picture(root / name)}


def _feature_files(names: Sequence[str]) -> set[str]:
    folders = {name.rpartition("/")[0] for name in names if name.rpartition("/")[2] == "keys-000000.npy"}
    return {name for name in names if name.rpartition("/")[0] in folders and _FEATURE_FILE.search(name)}
