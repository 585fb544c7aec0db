"""Works out how the NIfTI files of a dataset belong together: which are label volumes, and which show one subject."""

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
_MAX_LABELS = 256
_MAX_NOISY_LABELS = 64
_LABELS_RATIO = 50  # only labels compress by more than this with gzip, because a scan has noise
_SCANS_SAMPLED = 8
# Voxels are read in pieces that double in size, from the first of these numbers to the second.
_FIRST_VOXELS = 1 << 14
_MAX_VOXELS = 1 << 22

_BIDS_SUBJECT = re.compile(r"(?:^|/)(sub-[A-Za-z0-9]+)[_/]")
_NNUNET_CHANNEL = re.compile(r"(?P<case>(.*/)?images(Tr|Ts|Va)/.+)_\d{4}")
_SEQUENCE = re.compile(
    r"(?P<case>|.*[/_.-])(t1(w|c|ce|gd|n)?|t2(w|f|star)?|flair|pd|adc|dwi|hbv|swi|ct|ctres|pet?|suv|4d|frame\d+)",
    re.IGNORECASE,
)


class _ValueKind(Enum):
    FEW = auto()  # a few whole numbers
    REGIONS = auto()  # many whole numbers, each of which fills a region
    FRACTIONS = auto()  # fractions from 0 to 1, as in a resampled mask or a normalised scan
    MEASURED = auto()  # other fractions, or values that change from voxel to voxel


class LabelVolumes(NamedTuple):
    """The names of files that clearly are labels, and of those that may be."""

    clear: set[str]
    unclear: set[str]


class _VolumeHeader(NamedTuple):
    grid: tuple[Any, ...]  # the spatial shape and the affine
    intent: int
    dtype: np.dtype
    offset: int
    voxels: int


def find_label_volumes(root: Path, names: Sequence[str], has_other_kinds: bool) -> LabelVolumes:
    """Find the masks, label volumes and deformation fields that lie beside scans.

    If the folder holds nothing else, the user has asked for these very files, and none is returned.
    """
    if len(names) < 2 and not has_other_kinds:
        return LabelVolumes(set(), set())
    headers = _read_headers(root, names)
    declared = {name for name, header in headers.items() if _is_declared(name, header)}
    labels = _find_by_name(root, _without(headers, declared))
    labels.clear.update(declared)
    if len(labels.clear) == len(names) and not has_other_kinds:
        return LabelVolumes(set(), set())

    for name, kind in _classify_on_scan_grids(root, _without(headers, labels.clear)).items():
        if kind is _ValueKind.FEW:  # such as a mask that is named after its organ
            labels.clear.add(name)
        elif kind is _ValueKind.REGIONS:  # this may be an atlas
            labels.unclear.add(name)
    return labels


def _without(headers: dict[str, _VolumeHeader], names: set[str]) -> dict[str, _VolumeHeader]:
    return {name: header for name, header in headers.items() if name not in names}


def _find_by_name(root: Path, headers: dict[str, _VolumeHeader]) -> LabelVolumes:
    """Find the volumes that are named like masks and whose values agree with that name."""
    labels = LabelVolumes(set(), set())
    scans = []
    soft_masks = []
    for name, header in headers.items():
        mark = mark_of_path(_SUFFIX.sub("", name))
        if mark not in (Mark.LABELS, Mark.PERHAPS_LABELS):
            scans.append(name)
            continue
        kind = _classify_named_volume(root / name, header)
        if kind in (_ValueKind.FEW, _ValueKind.REGIONS):
            labels.clear.add(name)
        elif kind is _ValueKind.FRACTIONS and mark is Mark.LABELS:
            soft_masks.append(name)

    if soft_masks:
        scan_kinds = {_classify_values(root / name, headers[name]) for name in scans[:_SCANS_SAMPLED]}
        if _ValueKind.FRACTIONS in scan_kinds:  # the scans run from 0 to 1 too, so the values prove nothing
            labels.unclear.update(soft_masks)
        else:
            labels.clear.update(soft_masks)
    return labels


def _read_headers(root: Path, names: Sequence[str]) -> dict[str, _VolumeHeader]:
    nibabel = library("nibabel", "nifti")
    headers = {}
    for name in names:
        with suppress(Exception):  # a damaged file counts as a scan, and the source reports the damage
            with _open_file(root / name) as file:
                start = file.read(nibabel.Nifti2Header.sizeof_hdr)
            version = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Header
            nifti_header = version(start[: version.sizeof_hdr], check=False)
            shape = nifti_header.get_data_shape()
            grid = shape[:3], tuple(nifti_header.get_best_affine().round(2).flat)
            intent = int(nifti_header["intent_code"])
            headers[name] = _VolumeHeader(
                grid, intent, nifti_header.get_data_dtype(), nifti_header.get_data_offset(), math.prod(shape)
            )
    return headers


def _open_file(path: Path) -> io.BufferedIOBase:
    """Open a file without nibabel, whose indexed stream would decompress megabytes to give the first bytes."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _is_declared(name: str, header: _VolumeHeader) -> bool:
    """Return whether a volume's header, or a name that no scan has, declares it to be derived from a scan."""
    name_parts = words_of(_SUFFIX.sub("", posixpath.basename(name))).split()
    is_deformation = name_parts[-1:] == ["warp"] and header.voxels > math.prod(header.grid[0])
    return header.intent in _DERIVED_INTENTS or bool(_PROBABILITY_WORDS.intersection(name_parts)) or is_deformation


def _classify_named_volume(path: Path, header: _VolumeHeader) -> _ValueKind:
    """Classify a volume that is named like a mask. The name is no proof: a class may be called `mask` too."""
    if header.voxels * header.dtype.itemsize > _LABELS_RATIO * path.stat().st_size and path.suffix.lower() == ".gz":
        return _ValueKind.FEW
    return _classify_values(path, header, _MAX_NOISY_LABELS, math.inf)


def _classify_on_scan_grids(root: Path, headers: dict[str, _VolumeHeader]) -> dict[str, _ValueKind]:
    """Classify the volumes that share their grid of voxels with a scan, as its labels would."""
    sharing = Counter(header.grid for header in headers.values())
    kinds = {}
    for name, header in headers.items():
        if sharing[header.grid] > 1:
            kinds[name] = _classify_values(root / name, header)
    scanned = {
        headers[name].grid for name, kind in kinds.items() if kind in (_ValueKind.FRACTIONS, _ValueKind.MEASURED)
    }
    return {name: kind for name, kind in kinds.items() if headers[name].grid in scanned}


def _classify_values(
    path: Path, header: _VolumeHeader, few_labels: int = _FEW_VALUES, max_labels: float = _MAX_LABELS
) -> _ValueKind:
    """Classify a volume by its values. Reading stops as soon as they prove to be measurements."""
    if header.dtype.kind not in "iuf":
        return _ValueKind.MEASURED
    distinct = np.empty(0, header.dtype)
    changes = 0
    adjacent_changes = 0  # changes that follow another at once
    try:
        for voxels in _read_voxels(path, header):
            change_indices = np.flatnonzero(voxels[1:] != voxels[:-1]) + 1
            distinct = np.union1d(distinct, np.append(voxels[change_indices], voxels[0]))
            changes += len(change_indices)
            adjacent_changes += int(np.count_nonzero(np.diff(change_indices) == 1))
            has_fractions = (distinct != distinct.round()).any()
            if has_fractions and distinct[0] >= 0 and distinct[-1] <= 1:
                return _ValueKind.FRACTIONS
            is_noisy = len(distinct) > few_labels and 2 * adjacent_changes > changes
            if has_fractions or is_noisy or len(distinct) > max_labels:
                return _ValueKind.MEASURED
    except Exception:  # a damaged file counts as a scan, and the source reports the damage
        return _ValueKind.MEASURED
    return _ValueKind.FEW if len(distinct) <= few_labels else _ValueKind.REGIONS


def _read_voxels(path: Path, header: _VolumeHeader) -> Iterator[np.ndarray]:
    """Yield the stored values in pieces, with NaN replaced by 0."""
    with _open_file(path) as file:
        file.seek(header.offset)
        count = _FIRST_VOXELS
        while data := file.read(count * header.dtype.itemsize):
            yield np.nan_to_num(np.frombuffer(data, header.dtype))
            count = min(2 * count, _MAX_VOXELS)


def subjects(names: Sequence[str]) -> list[str]:
    """Return each file's subject, by the naming rules of BIDS, nnU-Net and BraTS.

    A file that shares its subject with no other file gets its name as its subject.
    """
    # nnU-Net ends each case's first channel in _0000. Datasets that number their cases so have only one such file.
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
