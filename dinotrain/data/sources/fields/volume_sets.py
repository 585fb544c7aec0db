"""How the NIfTI files of a dataset belong together: which are labels of the others, and which show one subject."""

import gzip
import io
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.data.sources.fields.containers import library
from dinotrain.errors import UserError

_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LABEL_WORD = re.compile(
    r"[ad]?segs?|segmentations?|\w*masks?|labels?|labelmaps?|lbl|gt|truth|rois?|annotations?|atlas|\w*parc|parcellation"
)
_PROBABILITY_WORDS = {"probseg", "pve"}  # as BIDS and FSL name a tissue's share of each voxel
_DERIVED_INTENTS = (1002, 1003, 1004, 1005, 1006)  # labels, names of regions, two kinds of matrix, displacements
_FEW_VALUES = 16
_MOST_LABELS = 256
_MOST_NOISY_LABELS = 64
_LABELS_RATIO = 50  # of gzip. Noise keeps a scan far below it
_FIRST_VOXELS = 1 << 14
_MOST_VOXELS = 1 << 22

_BIDS_SUBJECT = re.compile(r"(?:^|/)(sub-[A-Za-z0-9]+)[_/]")
_NNUNET_CHANNEL = re.compile(r"(?P<case>(.*/)?images(Tr|Ts|Va)/.+)_\d{4}")
_SEQUENCE = re.compile(
    r"(?P<case>|.*[/_.-])(t1(w|c|ce|gd|n)?|t2(w|f|star)?|flair|pd|adc|dwi|hbv|swi|ct|ctres|pet?|suv|4d|frame\d+)",
    re.IGNORECASE,
)


class _Values(Enum):
    FEW = "few whole numbers"
    REGIONS = "many whole numbers, each of which fills a region"
    MEASURED = "fractions, or values that change from voxel to voxel"


class _Layout(NamedTuple):
    grid: tuple[Any, ...]  # its size, and where it lies
    intent: int
    dtype: np.dtype
    offset: int
    voxels: int


def label_volumes(root: Path, names: Sequence[str], masks: str | None) -> set[str]:
    """The masks, label volumes and deformations beside scans. If there is nothing else, they are what was asked for.

    `masks` is the setting data.folder.masks.
    """
    if len(names) < 2 or masks == "keep":
        return set()
    layouts = _layouts(root, names)
    labels = {name for name, layout in layouts.items() if _is_declared(root, name, layout)}
    if len(labels) == len(names):
        return set()
    rest = {name: layout for name, layout in layouts.items() if name not in labels}
    return labels | _undeclared(root, rest, masks)


def _layouts(root: Path, names: Sequence[str]) -> dict[str, _Layout]:
    nibabel = library("nibabel", "nifti")
    layouts = {}
    for name in names:
        with suppress(Exception):  # it counts as a scan, whose survey names the damage
            with _opened(root / name) as file:
                start = file.read(nibabel.Nifti2Header.sizeof_hdr)
            version = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Header
            header = version(start[: version.sizeof_hdr], check=False)
            shape = header.get_data_shape()
            grid = shape[:3], tuple(header.get_best_affine().round(2).flat)
            intent = int(header["intent_code"])
            layouts[name] = _Layout(grid, intent, header.get_data_dtype(), header.get_data_offset(), math.prod(shape))
    return layouts


def _opened(path: Path) -> io.BufferedIOBase:
    """nibabel's indexed stream would decompress megabytes for the first bytes."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _is_declared(root: Path, name: str, layout: _Layout) -> bool:
    """By its header, or by its name if its values agree: a class or a dataset may be called `mask` too."""
    words = [word.lower() for word in _WORD.findall(_SUFFIX.sub("", posixpath.basename(name)))]
    is_deformation = words[-1:] == ["warp"] and layout.voxels > math.prod(layout.grid[0])
    if layout.intent in _DERIVED_INTENTS or _PROBABILITY_WORDS.intersection(words) or is_deformation:
        return True
    words += [word.lower() for word in _WORD.findall(posixpath.dirname(name))]
    if not any(map(_LABEL_WORD.fullmatch, words)):
        return False
    path = root / name
    if layout.voxels * layout.dtype.itemsize > _LABELS_RATIO * path.stat().st_size and path.suffix.lower() == ".gz":
        return True
    return _values(path, layout, _MOST_NOISY_LABELS, math.inf) is not _Values.MEASURED


def _undeclared(root: Path, layouts: dict[str, _Layout], masks: str | None) -> set[str]:
    """Those named after an organ, say: a few whole numbers on the very grid of a scan."""
    sharing = Counter(layout.grid for layout in layouts.values())
    kinds = {}
    for name, layout in layouts.items():
        if sharing[layout.grid] > 1:
            kinds[name] = _values(root / name, layout, _FEW_VALUES, _MOST_LABELS)
    scanned = {layouts[name].grid for name, kind in kinds.items() if kind is _Values.MEASURED}
    beside_scans = {name: kind for name, kind in kinds.items() if layouts[name].grid in scanned}
    for name, kind in beside_scans.items():
        if kind is _Values.REGIONS and masks != "drop":
            raise UserError(
                f"{root / name} may be an atlas of the scans beside it, since it holds {kind.value}; "
                "give data.folder.masks=drop to leave it out, or data.folder.masks=keep if it is a scan"
            )
    return {name for name, kind in beside_scans.items() if kind is not _Values.MEASURED}


def _values(path: Path, layout: _Layout, few: int, most: float) -> _Values:
    """Reads only until the values prove to be measured, which in a scan is soon."""
    if layout.dtype.kind not in "iuf":
        return _Values.MEASURED
    distinct = np.empty(0, layout.dtype)
    changes = 0
    restless = 0  # changes that follow another at once
    try:
        for voxels in _stretches(path, layout):
            places = np.flatnonzero(voxels[1:] != voxels[:-1]) + 1
            distinct = np.union1d(distinct, np.append(voxels[places], voxels[0]))
            changes += len(places)
            restless += int(np.count_nonzero(np.diff(places) == 1))
            has_fractions = (distinct != distinct.round()).any()
            if has_fractions or len(distinct) > most or (len(distinct) > few and 2 * restless > changes):
                return _Values.MEASURED
    except Exception:  # reading it as a scan names the damage
        return _Values.MEASURED
    return _Values.FEW if len(distinct) <= few else _Values.REGIONS


def _stretches(path: Path, layout: _Layout) -> Iterator[np.ndarray]:
    """Of the stored values, without NaN."""
    with _opened(path) as file:
        file.seek(layout.offset)
        count = _FIRST_VOXELS
        while data := file.read(count * layout.dtype.itemsize):
            yield np.nan_to_num(np.frombuffer(data, layout.dtype))
            count = min(2 * count, _MOST_VOXELS)


def subjects(names: Sequence[str]) -> list[str]:
    """For each file the subject that it shares with others, as BIDS, nnU-Net and BraTS name them; or else its name."""
    # Other datasets number their cases as nnU-Net numbers a case's channels, and so have at most one that is 0.
    first_channels = Counter(posixpath.dirname(name) for name in names if "_0000." in name)
    found = [_subject(name, first_channels[posixpath.dirname(name)] > 1) for name in names]
    files = Counter(found)
    return [subject if files[subject] > 1 else name for subject, name in zip(found, names, strict=True)]


def _subject(name: str, has_channels: bool) -> str:
    if in_bids := _BIDS_SUBJECT.search(name):
        return in_bids[1]
    stem = _SUFFIX.sub("", name)
    if has_channels and (channel := _NNUNET_CHANNEL.fullmatch(stem)):
        return channel["case"]
    if sequence := _SEQUENCE.fullmatch(stem):
        return sequence["case"].rstrip("/_.-") or "."
    return name
