"""How the NIfTI files of a dataset belong together: which are labels of the others, and which show one subject."""

import gzip
import io
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.data.folders.companion_names import Mark, mark_of_path, words_of
from dinotrain.data.formats.containers import library

_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_PROBABILITY_WORDS = {"probseg", "pve"}  # as BIDS and FSL name a tissue's share of each voxel
_DERIVED_INTENTS = (1002, 1003, 1004, 1005, 1006)  # labels, names of regions, two kinds of matrix, displacements
_FEW_VALUES = 16
_MOST_LABELS = 256
_MOST_NOISY_LABELS = 64
_LABELS_RATIO = 50  # of gzip. Noise keeps a scan far below it
_SCANS_LOOKED_AT = 8
_FIRST_VOXELS = 1 << 14
_MOST_VOXELS = 1 << 22

_BIDS_SUBJECT = re.compile(r"(?:^|/)(sub-[A-Za-z0-9]+)[_/]")
_NNUNET_CHANNEL = re.compile(r"(?P<case>(.*/)?images(Tr|Ts|Va)/.+)_\d{4}")
_SEQUENCE = re.compile(
    r"(?P<case>|.*[/_.-])(t1(w|c|ce|gd|n)?|t2(w|f|star)?|flair|pd|adc|dwi|hbv|swi|ct|ctres|pet?|suv|4d|frame\d+)",
    re.IGNORECASE,
)


class _Values(Enum):
    FEW = auto()  # whole numbers
    REGIONS = auto()  # many whole numbers, each of which fills a region
    SHARES = auto()  # fractions from 0 to 1, as in a resampled mask or a normalised scan
    MEASURED = auto()  # other fractions, or values that change from voxel to voxel


class LabelVolumes(NamedTuple):
    clear: set[str]
    unclear: set[str]


class _Layout(NamedTuple):
    grid: tuple[Any, ...]  # its size, and where it lies
    intent: int
    dtype: np.dtype
    offset: int
    voxels: int


def label_volumes(root: Path, names: Sequence[str], has_other_kinds: bool) -> LabelVolumes:
    """The masks, label volumes and deformations beside scans. If there is nothing else, they are what was asked for."""
    if len(names) < 2 and not has_other_kinds:
        return LabelVolumes(set(), set())
    layouts = _layouts(root, names)
    clear = {name for name, layout in layouts.items() if _is_declared(name, layout)}
    marks = {name: mark_of_path(_SUFFIX.sub("", name)) for name in layouts if name not in clear}
    named = [name for name, mark in marks.items() if mark in (Mark.LABELS, Mark.PERHAPS_LABELS)]
    values = {name: _values_of_named(root / name, layouts[name]) for name in named}
    clear.update(name for name in named if values[name] in (_Values.FEW, _Values.REGIONS))

    unclear = set()
    if soft := [name for name in named if values[name] is _Values.SHARES and marks[name] is Mark.LABELS]:
        scans = [name for name in marks if name not in values][:_SCANS_LOOKED_AT]
        kinds = {_values(root / name, layouts[name], _FEW_VALUES, _MOST_LABELS) for name in scans}
        if _Values.SHARES in kinds:
            unclear.update(soft)
        else:
            clear.update(soft)
    if len(clear) == len(names) and not has_other_kinds:
        return LabelVolumes(set(), set())

    for name, kind in _on_grids_of_scans(root, {name: layouts[name] for name in marks if name not in clear}).items():
        if kind is _Values.FEW:  # named after an organ, say
            clear.add(name)
        elif kind is _Values.REGIONS:  # perhaps an atlas
            unclear.add(name)
    return LabelVolumes(clear, unclear)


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


def _is_declared(name: str, layout: _Layout) -> bool:
    """By its header, or by a name that no scan has."""
    words = words_of(_SUFFIX.sub("", posixpath.basename(name))).split()
    is_deformation = words[-1:] == ["warp"] and layout.voxels > math.prod(layout.grid[0])
    return layout.intent in _DERIVED_INTENTS or bool(_PROBABILITY_WORDS.intersection(words)) or is_deformation


def _values_of_named(path: Path, layout: _Layout) -> _Values:
    """Of a volume that is named like a mask. A class or a dataset may be called so too."""
    if layout.voxels * layout.dtype.itemsize > _LABELS_RATIO * path.stat().st_size and path.suffix.lower() == ".gz":
        return _Values.FEW
    return _values(path, layout, _MOST_NOISY_LABELS, math.inf)


def _on_grids_of_scans(root: Path, layouts: dict[str, _Layout]) -> dict[str, _Values]:
    sharing = Counter(layout.grid for layout in layouts.values())
    kinds = {}
    for name, layout in layouts.items():
        if sharing[layout.grid] > 1:
            kinds[name] = _values(root / name, layout, _FEW_VALUES, _MOST_LABELS)
    scanned = {layouts[name].grid for name, kind in kinds.items() if kind in (_Values.SHARES, _Values.MEASURED)}
    return {name: kind for name, kind in kinds.items() if layouts[name].grid in scanned}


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
            if has_fractions and distinct[0] >= 0 and distinct[-1] <= 1:
                return _Values.SHARES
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
