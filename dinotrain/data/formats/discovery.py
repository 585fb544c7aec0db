"""Decides which files of a folder or a pattern are the images, and which reader they need."""

import glob
import importlib.util
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dinotrain.config.schema.data import FolderConfig, SourceConfig
from dinotrain.data.errors import UnclearData
from dinotrain.data.file_types import is_stray
from dinotrain.data.folders.companions import find_companions, pictures_of
from dinotrain.data.folders.dinotrain_outputs import OUR_MANIFESTS, our_files, outside_our_folders
from dinotrain.data.formats.arrays.source import ArraySource
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.kinds import IMAGES, OTHERS, SHARDS, Kinds, may_hold_images, sort_by_kind
from dinotrain.data.formats.scans.dicom import DicomSource
from dinotrain.data.formats.scans.nifti import NiftiSource
from dinotrain.data.formats.scans.nifti_datasets import find_label_volumes
from dinotrain.data.formats.scenes.source import SceneSource
from dinotrain.data.formats.slides.source import Slides
from dinotrain.data.formats.tables.source import ArrowSource
from dinotrain.data.shards.packs import PACK_MANIFEST
from dinotrain.errors import UserError

READERS: dict[str, type[Containers]] = {
    "parquet": ArrowSource,
    "arrays": ArraySource,
    "slides": Slides,
    "scenes": SceneSource,
    "dicom": DicomSource,
    "nifti": NiftiSource,
}
_KINDS_WITH_PREVIEWS = ("slides", "scenes", "dicom", "nifti")  # a JPEG or PNG beside such a file may only depict it
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


@dataclass
class Chosen:
    """The files of a folder or pattern that make up a source."""

    kind: str | None  # None if no file could be an image
    names: list[str]
    others: list[str]  # the files that no reader takes
    left_out: list[str] = field(default_factory=list)  # phrases for notices that start with "... leaves out"
    corrections: list[str] = field(default_factory=list)  # see `Source.corrections`


def is_zarr(path: Path) -> bool:
    return any((path / mark).exists() for mark in _ZARR_MARKS)


def matches(pattern: Path) -> tuple[Path, list[str]]:
    """Expand a glob pattern. Return its deepest folder without wildcards, and the matching paths relative to that."""
    root = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (it follows links)
    names = [name for name in names if not any(map(is_stray, name.split("/")))]
    return root, outside_our_folders(root, names)


def choose_files(root: Path, names: Sequence[str], settings: SourceConfig, given: str) -> Chosen:
    """Choose the images among `names`. `given` is the path as the user wrote it, for messages.

    Files that only accompany images are left out. The rest must be of one kind, unless the settings name a kind.
    """
    kinds = sort_by_kind(root, names, settings)
    others = kinds.pop(OTHERS, [])
    if PACK_MANIFEST in others and not settings.folder.kind:
        loose = [f"{len(kinds[IMAGES]):,} loose images"] if kinds[IMAGES] else []
        return Chosen(SHARDS, kinds[SHARDS], others, left_out=loose)
    _drop_metadata(root, kinds)
    counts_before = {kind: len(files) for kind, files in kinds.items()}
    ours = _drop_our_files(root, kinds, others)
    companions = _drop_companions(root, kinds, settings.folder, given)

    kind = _only_kind(kinds, settings.folder, given)
    if kind is None:
        if ours:
            raise UserError(f"{given} holds only files that dinotrain wrote, such as {min(ours)}; give the images")
        return Chosen(None, [], others)
    chosen = Chosen(kind, kinds.pop(kind), others)
    chosen.left_out = _describe_left_out(companions, ours, other_kinds=kinds)
    chosen.corrections = _corrections(chosen, kind, counts_before, settings.folder)
    return chosen


def _describe_left_out(companions: set[str], ours: set[str], other_kinds: Kinds) -> list[str]:
    phrases = []
    if companions:
        phrases.append(
            f"{len(companions):,} masks, labels or thumbnails, such as {min(companions)}; "
            "data.folder.masks=keep takes them for images"
        )
    if ours:
        phrases.append(f"{len(ours):,} files that dinotrain wrote, such as {min(ours)}")
    rest = _files_of(other_kinds, other_kinds)
    if rest:
        phrases.append(f"{len(rest):,} files of other kinds, such as {min(rest)}")
    return phrases


def _corrections(chosen: Chosen, kind: str, counts_before: dict[str, int], folder: FolderConfig) -> list[str]:
    """Say how earlier releases chose other files. They took all files of the most frequent kind."""
    corrections = []
    is_outnumbered = any(count >= counts_before[kind] for other, count in counts_before.items() if other != kind)
    if len(chosen.names) < counts_before[kind] or (is_outnumbered and not folder.kind):
        corrections.append("its masks, thumbnails or other files that are no images were taken for images")
    # They also skipped any folder with a file that is named like one of our manifests.
    manifests = tuple(f"/{name}" for name in OUR_MANIFESTS)
    skipped = tuple(name.rpartition("/")[0] + "/" for name in chosen.others if name.endswith(manifests))
    if skipped and any(name.startswith(skipped) for name in chosen.names):
        corrections.append("its folders with a run.json of their own were left out")
    return corrections


def _files_of(kinds: Kinds, wanted: Iterable[str]) -> list[str]:
    names = []
    for kind in wanted:
        names += kinds[kind]
    return names


def _has_other_kind(kinds: Kinds, kind: str) -> bool:
    return any(files for other, files in kinds.items() if other != kind)


def _drop_metadata(root: Path, kinds: Kinds) -> None:
    """Drop tables and arrays that hold no images, and so only describe the other files.

    If there are no other files they stay, so that their reader can say what they lack.
    """
    if kinds["parquet"] and kinds[SHARDS]:  # img2dataset writes 0.parquet beside 0.tar
        sidecars = {name.rpartition(".")[0] + ".parquet" for name in kinds[SHARDS]}
        kinds["parquet"] = [name for name in kinds["parquet"] if name not in sidecars]
    for kind in ("parquet", "arrays"):
        if _has_other_kind(kinds, kind) and not any(may_hold_images(root / name) for name in kinds[kind]):
            del kinds[kind]


def _drop_our_files(root: Path, kinds: Kinds, others: list[str]) -> set[str]:
    """Drop the files that dinotrain wrote, and return their names."""
    ours = our_files(root, kinds[IMAGES])
    _drop(kinds, ours)
    packs = tuple(name.removesuffix(PACK_MANIFEST) for name in others if name.endswith(f"/{PACK_MANIFEST}"))
    if _has_other_kind(kinds, SHARDS):  # a pack lies beside the files that it was made from
        packed = {name for name in kinds[SHARDS] if name.startswith(packs)}
        _drop(kinds, packed)
        ours |= packed
    return ours


def _drop_companions(root: Path, kinds: Kinds, folder: FolderConfig, given: str) -> set[str]:
    """Drop masks, labels and thumbnails, and return their names. If some are in doubt, the user must decide."""
    if folder.masks == "keep":
        return set()
    clear, unclear = _sort_companions(root, kinds, folder)
    if folder.kind and kinds[folder.kind]:
        asked_files = kinds[folder.kind]
        unclear.intersection_update(asked_files)
        if clear.issuperset(asked_files):  # the user asks for these very files
            clear.difference_update(asked_files)
    unclear -= clear
    if unclear and folder.masks is None:
        raise UnclearData(
            f"{given} holds {len(unclear):,} files that may be masks, labels or thumbnails, such as {min(unclear)}; "
            "give data.folder.masks=drop to leave them out, or data.folder.masks=keep if they are images"
            f"{_pattern_advice(root, set(kinds[IMAGES]) - clear - unclear, unclear)}",
            "folder",
            [FolderConfig(kind, "keep") for kind, files in kinds.items() if files],
        )
    _drop(kinds, clear | unclear)
    return clear | unclear


def _pattern_advice(root: Path, images: set[str], companions: set[str]) -> str:
    """The end of a message, if the images are of one file type and their companions of others."""
    image_types = {name.rpartition(".")[2] for name in images}
    if len(image_types) != 1:
        return ""
    ending = f".{image_types.pop()}"
    if any(name.endswith(ending) for name in companions):
        return ""
    wildcards = "**/*" if any("/" in name for name in images) else "*"
    return f", or name the images with a pattern like '{root}/{wildcards}{ending}'"


def _sort_companions(root: Path, kinds: Kinds, folder: FolderConfig) -> tuple[set[str], set[str]]:
    """Return the files that clearly only accompany images, and those that may."""
    candidates = _files_of(kinds, [kind for kind in kinds if kind not in (SHARDS, "parquet")])
    clear, unclear, unlikely = find_companions(root, candidates)
    if kinds["nifti"] and importlib.util.find_spec("nibabel"):  # if nibabel is missing, the reader will say so
        labels = find_label_volumes(root, kinds["nifti"], has_other_kinds=bool(kinds["dicom"] or kinds[IMAGES]))
        clear |= labels.clear
        unclear |= labels.unclear
    if folder.masks == "drop":
        unclear |= unlikely
    depicted = [name for name in _files_of(kinds, _KINDS_WITH_PREVIEWS) if name not in clear]
    if depicted and folder.kind != IMAGES:
        clear |= pictures_of(depicted, kinds[IMAGES])
    return clear, unclear


def _drop(kinds: Kinds, names: set[str]) -> None:
    if names:
        for kind, files in kinds.items():
            kinds[kind] = [name for name in files if name not in names]


def _only_kind(kinds: Kinds, folder: FolderConfig, given: str) -> str | None:
    """Return the kind to read, or None if no files are left. Among several kinds, the user must choose."""
    present = sorted(kind for kind, files in kinds.items() if files)
    if folder.kind in present:
        return folder.kind
    if len(present) < 2:
        return present[0] if present else None
    held = " and ".join(f"{kind} ({len(kinds[kind]):,}, such as {min(kinds[kind])})" for kind in present)
    choices = [replace(folder, kind=kind) for kind in present]
    raise UnclearData(
        f"{given} holds several kinds of files: {held}. Choose one with data.folder.kind={'|'.join(present)}, "
        "or give a pattern or a subfolder that holds only one",
        "folder",
        [*choices, *(replace(choice, masks="keep") for choice in choices)],
    )
