"""Groups a tar's files into samples, and chooses each sample's image and label.

As in the webdataset library, a sample is a run of neighbouring files whose names agree up to the first dot. The rest
of a name, such as `.seg.png`, is its field. A `.cls` or `.json` file is a sidecar. Where the library's rule would lose
photographs or labels, or train on masks, we depart from it and say so in a notice.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from dinotrain.data.file_types import SUFFIXES, is_image

# The fields of the JSON that `pack` writes.
KEY_FIELD = "source_key"
CLASS_FIELD = "class_name"

_PICTURE_FIELD = re.compile(r"rgb|image|img|colou?r")
_TARGET_FIELD = re.compile(r"mask|seg|depth|label|normal|npy$")
_MASK_FIELD = re.compile(r"\D*[._-](masks?|seg|segmentation|labels?|annotation|gt)([._-]\D*)?")
_NUMBERED_FIELD = re.compile(r"[\d._-]*\d[\d._-]*\.\w+")
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,100})(\.0*)?")
_MISSING_LABELS = ("None", "null", "nan", "NaN")
_SKIPPED_BY_WEBDATASET = re.compile(r"__[^/]*__($|/)")

Notices = dict[str, str]  # one for each kind of departure from the library


class LabelOrigin(IntEnum):
    """Where a label was found. Of a sample's labels, the one with the lowest origin wins."""

    PACK = 0
    CLS_FILE = 1
    JSON_LABEL = 2


class Label(NamedTuple):
    """What a sidecar says about its image."""

    origin: LabelOrigin
    class_name: str
    key: str | None = None  # in a pack, the image's key in its source


class TarEntry(NamedTuple):
    key: str  # the normalised path
    name: str  # the path as the tar spells it
    position: int  # among the tar's entries
    offset: int = 0
    size: int = 0
    checksum: int = 0
    is_sidecar: bool = False
    label: Label | None = None

    @property
    def field(self) -> str:
        """`.seg.png` for `a/1.seg.png`."""
        return "." + self.key.rpartition("/")[2].partition(".")[2].lower()

    @property
    def stem(self) -> str:
        """`a/1.seg` for `a/1.seg.png`."""
        return self.key.rpartition(".")[0]


class LabelledImage(NamedTuple):
    entry: TarEntry
    label: Label | None


def sample_key(path: str) -> str:
    """`a/1` for `a/1.seg.png`."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0]


def read_label(suffix: str, data: bytes) -> Label | None:
    """Parses a sidecar, whose `suffix` is `cls` or `json`."""
    return _read_cls(data) if suffix == "cls" else _read_json(data)


def _read_cls(data: bytes) -> Label:
    text = data.decode("utf-8-sig", "replace").strip()
    if whole_number := _WHOLE_NUMBER.fullmatch(text):
        text = str(int(whole_number[1]))
    return Label(LabelOrigin.CLS_FILE, "" if text in _MISSING_LABELS else text)


def _read_json(data: bytes) -> Label | None:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    if isinstance(fields.get(KEY_FIELD), str) and isinstance(fields.get(CLASS_FIELD), str):
        return Label(LabelOrigin.PACK, fields[CLASS_FIELD], fields[KEY_FIELD])
    label = fields.get("label")
    if isinstance(label, float) and math.isfinite(label):
        label = int(label) if label.is_integer() else str(label)
    return Label(LabelOrigin.JSON_LABEL, str(label)) if isinstance(label, int | str) else None


def choose_images(entries: Sequence[TarEntry]) -> tuple[list[LabelledImage], Notices]:
    """The images to use, in the tar's order."""
    notices: Notices = {}
    runs = list(_neighbouring_runs(_usable_entries(entries, notices), notices))
    samples = [sample for sample in _join_runs(runs, notices) if _images_in(sample)]
    field_sets = {frozenset(image.field for image in _images_in(sample)) for sample in samples}
    are_alike = len(samples) > 1 and len(field_sets) == 1

    chosen: list[LabelledImage] = []
    unused_target_fields: set[str] = set()
    for sample in samples:
        used, unused = _choose_in_sample(sample, are_alike, notices)
        chosen += used
        unused_target_fields.update(image.field for image in unused if _is_target(image))
    images = _without_targets(chosen, unused_target_fields, notices)
    return sorted(images, key=lambda image: image.entry.position), notices


def _usable_entries(entries: Sequence[TarEntry], notices: Notices) -> list[TarEntry]:
    with_suffix = [entry for entry in entries if "." in entry.key.rpartition("/")[2]]
    usable = [entry for entry in with_suffix if not _SKIPPED_BY_WEBDATASET.match(entry.name)]
    latest = {entry.key: entry for entry in usable}
    if len(latest) == len(usable) or not all(map(_is_in_class_folder, usable)):
        return usable
    notices["again"] = "a file that comes again in a plain tar replaces the earlier one, as on unpacking"
    return [entry._replace(position=position) for position, entry in enumerate(latest.values())]


def _neighbouring_runs(entries: Sequence[TarEntry], notices: Notices) -> Iterator[list[TarEntry]]:
    """The library's samples. The library refuses a field that comes twice, and we begin another sample there."""
    for _, neighbours in itertools.groupby(entries, lambda entry: sample_key(entry.name)):
        run: dict[str, TarEntry] = {}
        for entry in neighbours:
            if entry.field in run:
                notices["twice"] = "a name comes twice in a row, and begins another sample"
                yield list(run.values())
                run = {}
            run[entry.field] = entry
        yield list(run.values())


def _join_runs(runs: list[list[TarEntry]], notices: Notices) -> list[list[TarEntry]]:
    """Puts together the files of a sample that lie apart, since `tar` takes a folder's files in any order.

    A key that comes again with a field that it already had is another sample.
    """
    is_unsorted = _is_one_unsorted_set(runs)
    samples = []
    latest_sample: dict[str, list[TarEntry]] = {}
    latest_fields: dict[str, set[str]] = {}
    for run in runs:
        key = sample_key(run[0].key)
        fields = {entry.field for entry in run}
        if key in latest_sample and latest_fields[key].isdisjoint(fields):
            if is_unsorted or not (_has_picture(run) and _has_picture(latest_sample[key])):
                notices["apart"] = "files of one sample lie apart, and are put together; `tar --sort=name` avoids that"
                latest_sample[key].extend(run)
                latest_fields[key] |= fields
                continue
            notices["namesakes"] = "images that lie apart and differ only after the first dot each count as one"
        samples.append(run)
        latest_sample[key] = run
        latest_fields[key] = fields
    return samples


def _is_one_unsorted_set(runs: list[list[TarEntry]]) -> bool:
    """Whether, across the whole tar, every key with an image has the same fields, and each only once."""
    fields_by_key = defaultdict[str, list[str]](list)
    for run in runs:
        fields_by_key[sample_key(run[0].key)] += [entry.field for entry in run]
    layouts = {tuple(sorted(fields)) for fields in fields_by_key.values() if any(map(is_image, fields))}
    if len(fields_by_key) < 2 or len(layouts) != 1:
        return False
    layout = layouts.pop()
    return len(set(layout)) == len(layout)


def _choose_in_sample(
    sample: list[TarEntry], are_alike: bool, notices: Notices
) -> tuple[list[LabelledImage], list[TarEntry]]:
    """The sample's images that are used, and the others. `are_alike` says that all samples have the same fields."""
    key = sample_key(sample[0].key)
    images = _images_in(sample)
    sidecars = _sidecars_by_stem(sample, images)
    if _are_fields_of_one_image(key, images, sidecars, are_alike):
        used = [min(images, key=_preference)]
    else:
        used = [image for image in images if not _is_target(image)] or images

    used_positions = {image.position for image in used}
    unused = [image for image in images if image.position not in used_positions]
    if unused:
        fields = sorted((image.field for image in unused), key=field_rank)
        notice = f"of a sample, {used[0].field} is used and not {', '.join(fields[:5])}"
        notices["fields"] = max(notices.get("fields", ""), notice)  # the same notice, whatever the samples' order
    if len(used) == 1:
        return [LabelledImage(used[0], _label_of_sample(key, used[0], unused, sidecars, notices))], unused
    notices["several"] = "images whose names differ only after the first dot each count as one, not as one sample"
    return [LabelledImage(image, _label_of_image(key, image, sidecars)) for image in used], unused


def _sidecars_by_stem(sample: list[TarEntry], images: list[TarEntry]) -> dict[str, list[TarEntry]]:
    image_keys = {image.key for image in images}
    sidecars: dict[str, list[TarEntry]] = {}
    for entry in sample:
        if entry.is_sidecar:
            stem = entry.stem
            if stem in image_keys:  # a.png.json describes a.png, as a.json does
                stem = stem.rpartition(".")[0]
            sidecars.setdefault(stem, []).append(entry)
    return sidecars


def _are_fields_of_one_image(
    key: str, images: list[TarEntry], sidecars: dict[str, list[TarEntry]], are_alike: bool
) -> bool:
    """`a.jpg` and `a.x.png` may be two fields of one sample, or two photographs.

    They are fields if the sample has one sidecar for all of them. They are also fields if every sample of the shard
    has the same ones, unless those are just numbered, like `cat.1.jpg` and `cat.2.jpg`.
    """
    with_separate_sidecar = sum(
        image.stem in sidecars for image in images if image.stem != key and not _is_target(image)
    )
    if with_separate_sidecar >= 2:
        return False
    if sidecars:
        return True
    return are_alike and not all(_NUMBERED_FIELD.fullmatch(image.field) for image in images)


def _label_of_image(key: str, image: TarEntry, sidecars: dict[str, list[TarEntry]]) -> Label | None:
    """For one of several images in a sample: the label of its own sidecar, or else that of the sample's."""
    return _best_label(sidecars.get(image.stem, [])) or _best_label(sidecars.get(key, []))


def _label_of_sample(
    key: str, image: TarEntry, unused: list[TarEntry], sidecars: dict[str, list[TarEntry]], notices: Notices
) -> Label | None:
    """For a sample's only image. A sidecar such as `a.output.cls` counts too, if it is better than the plain ones."""
    label = _best_label([*sidecars.get(key, []), *sidecars.get(image.stem, [])])
    unused_stems = {other.stem for other in unused}
    candidates: list[Label] = []
    for stem, entries in sidecars.items():
        if stem not in unused_stems:
            candidates += [entry.label for entry in entries if entry.label]
    if not candidates:
        return label
    best_origin = min(candidate.origin for candidate in candidates)
    if label and label.origin <= best_origin:
        return label
    best = {candidate for candidate in candidates if candidate.origin == best_origin}
    if len(best) == 1:
        return best.pop()
    if label is None:
        notices["classes"] = "a sample whose fields give several labels, none in just .cls or .json, has no label"
    return label


def _best_label(sidecars: Iterable[TarEntry]) -> Label | None:
    labels = [sidecar.label for sidecar in sidecars if sidecar.label]
    return min(labels, key=lambda label: label.origin, default=None)


def _without_targets(images: list[LabelledImage], unused_fields: set[str], notices: Notices) -> list[LabelledImage]:
    """Drops masks, and targets such as depth maps whose field is left unused in other samples."""
    kept = []
    for image in images:
        entry = image.entry
        if not _is_target(entry):
            kept.append(image)
        elif entry.field in unused_fields:
            notices["lone"] = f"a sample with {entry.field} and no other image is left out"
        elif is_surely_mask(entry.key):
            notices["mask"] = f"{entry.field} is a mask, and no image"
        else:
            notices["target"] = f"{entry.field} counts as an image, since its sample has no better one"
            kept.append(image)
    return kept


def is_surely_mask(key: str) -> bool:
    """Whether a file is named like a mask and stored without loss, as masks are."""
    return _is_mask(TarEntry(key, key, 0)) and not key.lower().endswith((".jpg", ".jpeg"))


def _is_mask(entry: TarEntry) -> bool:
    return _MASK_FIELD.fullmatch(entry.field.rpartition(".")[0]) is not None


def _is_target(entry: TarEntry) -> bool:
    """Whether the field names something that a network predicts, such as a mask or a depth map."""
    return _is_mask(entry) or _TARGET_FIELD.search(entry.field.rpartition(".")[0]) is not None


def _images_in(entries: Sequence[TarEntry]) -> list[TarEntry]:
    return [entry for entry in entries if is_image(entry.key)]


def _has_picture(entries: Sequence[TarEntry]) -> bool:
    return any(not _is_mask(image) and not _TARGET_FIELD.search(image.field) for image in _images_in(entries))


def _is_in_class_folder(entry: TarEntry) -> bool:
    return "/" in entry.key and is_image(entry.key)


def field_rank(field: str) -> tuple[bool, bool, int, int]:
    """A sort key that puts the field which is most likely a photograph first."""
    is_target = _TARGET_FIELD.search(field) is not None
    is_picture = _PICTURE_FIELD.search(field) is not None
    suffix_rank = SUFFIXES.index("." + field.rpartition(".")[2])
    return is_target, not is_picture, suffix_rank, len(field)


def _preference(image: TarEntry) -> tuple[bool, bool, tuple[bool, bool, int, int]]:
    """A sort key that puts a network's inputs before its expected outputs."""
    parts = image.field.split(".")
    is_output = "output" in parts or "target" in parts
    return _is_mask(image), is_output, field_rank(image.field)
