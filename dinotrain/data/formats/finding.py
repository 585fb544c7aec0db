"""Which files of a folder or a pattern are its images, and of which kind."""

import glob
import importlib.util
from collections.abc import Sequence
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
from dinotrain.data.formats.scans.dicom import Dicoms
from dinotrain.data.formats.scans.nifti import Volumes
from dinotrain.data.formats.scans.nifti_sets import label_volumes
from dinotrain.data.formats.scenes.source import Scenes
from dinotrain.data.formats.slides.source import Slides
from dinotrain.data.formats.tables.source import ArrowSource
from dinotrain.data.shards.packs import PACK_MANIFEST
from dinotrain.errors import UserError

READERS: dict[str, type[Containers]] = {
    "parquet": ArrowSource,
    "arrays": ArraySource,
    "slides": Slides,
    "scenes": Scenes,
    "dicom": Dicoms,
    "nifti": Volumes,
}
_KINDS_WITH_PICTURES = ("slides", "scenes", "dicom", "nifti")
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


@dataclass
class Chosen:
    kind: str | None  # None where nothing could be an image
    names: list[str]
    others: list[str]  # of no kind that can be read
    left_out: list[str] = field(default_factory=list)  # each completes "... leaves out"
    corrections: list[str] = field(default_factory=list)


def is_zarr(path: Path) -> bool:
    return any((path / mark).exists() for mark in _ZARR_MARKS)


def matches(pattern: Path) -> tuple[Path, list[str]]:
    """The deepest folder that needs no pattern, and the paths below it that match."""
    root = next(one for one in pattern.parents if not glob.has_magic(str(one)))
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (it follows links)
    names = [name for name in names if not any(map(is_stray, name.split("/")))]
    return root, outside_our_folders(root, names)


def choose_files(root: Path, names: Sequence[str], settings: SourceConfig, given: str) -> Chosen:
    """What only accompanies images is left out. The rest must be of one kind, unless the settings name one."""
    kinds = sort_by_kind(root, names, settings)
    others = kinds.pop(OTHERS, [])
    if PACK_MANIFEST in others and not settings.folder.kind:
        loose = [f"{len(kinds[IMAGES]):,} loose images"] if kinds[IMAGES] else []
        return Chosen(SHARDS, kinds[SHARDS], others, loose)
    _drop_metadata(root, kinds)
    counts = {kind: len(own) for kind, own in kinds.items()}
    ours = _drop_our_files(root, kinds, others)
    companions = _drop_companions(root, kinds, settings.folder, given)

    kind = _only_kind(kinds, settings.folder, given)
    if kind is None:
        if ours:
            raise UserError(f"{given} holds only files that dinotrain wrote, such as {min(ours)}; give the images")
        return Chosen(None, [], others)
    chosen = Chosen(kind, kinds.pop(kind), others)
    if companions:
        chosen.left_out.append(
            f"{len(companions):,} masks, labels or thumbnails, such as {min(companions)}; "
            "data.folder.masks=keep takes them for images"
        )
    if ours:
        chosen.left_out.append(f"{len(ours):,} files that dinotrain wrote, such as {min(ours)}")
    if rest := [name for own in kinds.values() for name in own]:
        chosen.left_out.append(f"{len(rest):,} files of other kinds, such as {min(rest)}")

    # Earlier releases took all files of the most frequent kind.
    is_outnumbered = any(count >= counts[kind] for other, count in counts.items() if other != kind)
    if len(chosen.names) < counts[kind] or (is_outnumbered and not settings.folder.kind):
        chosen.corrections.append("its masks, thumbnails or other files that are no images were taken for images")
    manifests = tuple(f"/{name}" for name in OUR_MANIFESTS)
    users_folders = tuple(name.rpartition("/")[0] + "/" for name in others if name.endswith(manifests))
    if users_folders and any(name.startswith(users_folders) for name in chosen.names):
        chosen.corrections.append("its folders with a run.json of their own were left out")
    return chosen


def _drop_metadata(root: Path, kinds: Kinds) -> None:
    """Tables and arrays without images describe the other files. By themselves, their reader names what they lack."""
    if kinds["parquet"] and kinds[SHARDS]:  # img2dataset writes 0.parquet beside 0.tar
        sidecars = {name.rpartition(".")[0] + ".parquet" for name in kinds[SHARDS]}
        kinds["parquet"] = [name for name in kinds["parquet"] if name not in sidecars]
    for kind in ("parquet", "arrays"):
        has_other_kinds = any(own for other, own in kinds.items() if other != kind)
        if has_other_kinds and not any(may_hold_images(root / name) for name in kinds[kind]):
            del kinds[kind]


def _drop_our_files(root: Path, kinds: Kinds, others: list[str]) -> set[str]:
    ours = our_files(root, kinds[IMAGES])
    _drop(kinds, ours)
    packs = tuple(name.removesuffix(PACK_MANIFEST) for name in others if name.endswith(f"/{PACK_MANIFEST}"))
    if any(own for kind, own in kinds.items() if kind != SHARDS):  # a pack beside what it was made of
        packed = {name for name in kinds[SHARDS] if name.startswith(packs)}
        _drop(kinds, packed)
        ours |= packed
    return ours


def _drop_companions(root: Path, kinds: Kinds, folder: FolderConfig, given: str) -> set[str]:
    if folder.masks == "keep":
        return set()
    names = [name for kind, own in kinds.items() if kind not in (SHARDS, "parquet") for name in own]
    clear, unclear, unlikely = find_companions(root, names)
    if kinds["nifti"] and importlib.util.find_spec("nibabel"):  # without it, their reader says so
        labels = label_volumes(root, kinds["nifti"], has_other_kinds=bool(kinds["dicom"] or kinds[IMAGES]))
        clear |= labels.clear
        unclear |= labels.unclear
    if folder.masks == "drop":
        unclear |= unlikely
    shown = [name for kind in _KINDS_WITH_PICTURES for name in kinds[kind] if name not in clear]
    if shown and folder.kind != IMAGES:
        clear |= pictures_of(shown, kinds[IMAGES])
    if folder.kind and kinds[folder.kind]:
        unclear.intersection_update(kinds[folder.kind])
        if clear.issuperset(kinds[folder.kind]):  # the user asks for these very files
            clear.difference_update(kinds[folder.kind])
    unclear -= clear
    if unclear and folder.masks is None:
        raise UnclearData(
            f"{given} holds {len(unclear):,} files that may be masks, labels or thumbnails, such as {min(unclear)}; "
            "give data.folder.masks=drop to leave them out, or data.folder.masks=keep if they are images",
            "folder",
            [FolderConfig(kind, "keep") for kind, own in kinds.items() if own],
        )
    _drop(kinds, clear | unclear)
    return clear | unclear


def _drop(kinds: Kinds, names: set[str]) -> None:
    if names:
        for kind, own in kinds.items():
            kinds[kind] = [name for name in own if name not in names]


def _only_kind(kinds: Kinds, folder: FolderConfig, given: str) -> str | None:
    present = sorted(kind for kind, own in kinds.items() if own)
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
