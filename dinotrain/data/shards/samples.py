"""From a tar's files to its images and their labels.

A sample is what the webdataset library takes it for: neighbouring files whose names agree up to the first dot. Where
that would lose photographs or labels, or train on masks, we depart from it, and say so in a notice.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dinotrain.data.file_types import FIRST_SUFFIXES, SUFFIXES, is_image

KEY_FIELD, CLASS_FIELD = "source_key", "class_name"  # in the JSON that `pack` writes
FOLDER_MARK = "\0"
_PICTURE_FIELDS, _OTHER_FIELDS = re.compile(r"rgb|image|img|colou?r"), re.compile(r"mask|seg|depth|label|normal|npy$")
_MASK_PARTS = re.compile(r"\D*[._-](masks?|seg|segmentation|labels?|annotation|gt)([._-]\D*)?")
_NO_LABEL = ("None", "null", "nan", "NaN")
_NUMBERED = re.compile(r"[\d._-]*\d[\d._-]*\.\w+")
_META = re.compile(r"__[^/]*__($|/)")  # the library skips these


class Label(NamedTuple):
    """What a `.cls` or `.json` file says."""

    rank: int  # the name that `pack` wrote, else the `.cls` file, else the JSON's `label`
    class_name: str
    key: str | None = None


class File(NamedTuple):
    key: str
    name: str  # as the tar spells it
    place: int
    offset: int = 0
    size: int = 0
    checksum: int = 0
    is_sidecar: bool = False
    label: Label | None = None


class Image(NamedTuple):
    file: File
    label: Label | None


def read_label(suffix: str, data: bytes) -> Label | None:
    if suffix == "cls":
        text = data.decode("utf-8-sig", "replace").strip()
        whole = re.fullmatch(r"([+-]?\d{1,100})(\.0*)?", text)
        if whole:
            return Label(1, str(int(whole[1])))
        return Label(1, "" if text in _NO_LABEL else text)
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    if isinstance(fields.get(KEY_FIELD), str) and isinstance(fields.get(CLASS_FIELD), str):
        return Label(0, fields[CLASS_FIELD], fields[KEY_FIELD])
    label = fields.get("label")
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    is_given = isinstance(label, int | str) or (isinstance(label, float) and math.isfinite(label))
    return Label(2, str(label)) if is_given else None


def choose_images(files: Sequence[File]) -> tuple[list[Image], dict[str, str]]:
    """In the tar's order, and a notice for each kind of departure."""
    notices: dict[str, str] = {}
    files = [file for file in files if "." in file.key.rpartition("/")[2] and not _META.match(file.name)]
    if len(last := {file.key: file for file in files}) < len(files) and all(map(_is_in_class_folder, files)):
        notices["again"] = "a file that comes again in a plain tar replaces the earlier one, as on unpacking"
        files = [file._replace(place=place) for place, file in enumerate(last.values())]
    samples = [sample for sample in _joined(list(_runs(files, notices)), notices) if _images(sample)]
    are_alike = len(samples) > 1 and len({frozenset(map(_field, _images(sample))) for sample in samples}) == 1
    chosen = [_choose(sample, are_alike, notices) for sample in samples]
    unused = {_field(file) for _, others in chosen for file in others if _is_target(file)}
    images = []
    for image in (image for own, _ in chosen for image in own):
        if _is_target(image.file) and _field(image.file) in unused:
            notices["lone"] = f"a sample with {_field(image.file)} and no other image is left out"
            continue
        if is_surely_mask(image.file.key):
            notices["mask"] = f"{_field(image.file)} is a mask, and no image"
            continue
        if _is_target(image.file):
            notices["target"] = f"{_field(image.file)} counts as an image, since its sample has no better one"
        images.append(image)
    return sorted(images, key=lambda image: image.file.place), notices


def is_surely_mask(key: str) -> bool:
    """A mask is lossless."""
    return _is_mask(File(key, key, 0)) and not key.lower().endswith((".jpg", ".jpeg"))


def _sample(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _field(file: File) -> str:
    return "." + file.key.rpartition("/")[2].partition(".")[2].lower()


def _stem(file: File) -> str:
    return file.key.rpartition(".")[0]


def _images(files: Sequence[File]) -> list[File]:
    return [file for file in files if is_image(file.key)]


def _is_target(file: File) -> bool:
    return _is_mask(file) or bool(_OTHER_FIELDS.search(_field(file).rpartition(".")[0]))


def _is_mask(file: File) -> bool:
    return bool(_MASK_PARTS.fullmatch(_field(file).rpartition(".")[0]))


def _has_picture(files: Sequence[File]) -> bool:
    return any(not (_is_mask(file) or _OTHER_FIELDS.search(_field(file))) for file in _images(files))


def _is_in_class_folder(file: File) -> bool:
    return "/" in file.key and is_image(file.key)


def _rank(field: str) -> tuple[bool, bool, int, int]:
    suffix = SUFFIXES.index("." + field.rpartition(".")[2])
    return bool(_OTHER_FIELDS.search(field)), not _PICTURE_FIELDS.search(field), suffix, len(field)


def _preference(file: File) -> tuple[bool, bool, tuple[bool, bool, int, int]]:
    """What a network is given comes before what it should give."""
    parts = _field(file).split(".")
    return _is_mask(file), "output" in parts or "target" in parts, _rank(_field(file))


def _runs(files: Sequence[File], notices: dict[str, str]) -> Iterator[list[File]]:
    """The library's samples. It refuses a field that comes twice in one."""
    for _, neighbours in itertools.groupby(files, lambda file: _sample(file.name)):
        run: dict[str, File] = {}
        for file in neighbours:
            if _field(file) in run:
                notices["twice"] = "a name comes twice in a row, and begins another sample"
                yield list(run.values())
                run = {}
            run[_field(file)] = file
        yield list(run.values())


def _joined(runs: list[list[File]], notices: dict[str, str]) -> list[list[File]]:
    """`tar` takes a folder's files in any order. A key that comes again with the same fields is another sample."""
    fields = defaultdict[str, list[str]](list)
    for run in runs:
        fields[_sample(run[0].key)] += map(_field, run)
    kinds = {tuple(sorted(own)) for own in fields.values() if any(map(is_image, own))}
    is_unsorted = len(fields) > 1 and len(kinds) == 1 and all(len(set(own)) == len(own) for own in kinds)
    samples, latest = [], dict[str, tuple[list[File], set[str]]]()
    for run in runs:
        key, own = _sample(run[0].key), set(map(_field, run))
        earlier, taken = latest.get(key, ([], set()))
        if earlier and taken.isdisjoint(own):
            if is_unsorted or not (_has_picture(run) and _has_picture(earlier)):
                notices["apart"] = "files of one sample lie apart, and are put together; `tar --sort=name` avoids that"
                earlier += run
                taken |= own
                continue
            notices["namesakes"] = "images that lie apart and differ only after the first dot each count as one"
        samples.append(run)
        latest[key] = run, own
    return samples


def _choose(sample: list[File], are_alike: bool, notices: dict[str, str]) -> tuple[list[Image], list[File]]:
    """The images that are used, and the others. `a.jpg` and `a.x.png` may be one sample's fields, or two photographs.

    They are fields if the sample has one sidecar for all, or if every sample of the shard has the same ones and these
    are not just numbered, like `cat.1.jpg` and `cat.2.jpg`.
    """
    key, images, sidecars = _sample(sample[0].key), _images(sample), defaultdict[str, list[File]](list)
    keys = {file.key for file in images}  # a.png.json describes a.png, as a.json does
    for file in sample:
        if file.is_sidecar:
            described = _stem(file)
            sidecars[described.rpartition(".")[0] if described in keys else described].append(file)
    have_own = sum(_stem(file) in sidecars for file in images if _stem(file) != key and not _is_target(file))
    is_numbered = all(_NUMBERED.fullmatch(_field(file)) for file in images)
    if have_own < 2 and (sidecars or (are_alike and not is_numbered)):
        used = [min(images, key=_preference)]
    else:
        used = [file for file in images if not _is_target(file)] or images
    if len(used) > 1:
        notices["several"] = "images whose names differ only after the first dot each count as one, not as one sample"
    places = {file.place for file in used}
    if others := [file for file in images if file.place not in places]:
        unused = ", ".join(sorted(map(_field, others), key=_rank)[:5])
        notices["fields"] = max(notices.get("fields", ""), f"of a sample, {_field(used[0])} is used and not {unused}")
    if len(used) > 1:
        return [Image(file, _best(sidecars.get(_stem(file), [])) or _best(sidecars[key])) for file in used], others
    label = _best([*sidecars[key], *sidecars[_stem(used[0])]])
    of_others = {_stem(file) for file in others}
    further = [  # such as a.output.cls or a.meta.json
        file.label for stem, own in sidecars.items() if stem not in of_others for file in own if file.label
    ]
    if further and (label is None or label.rank > min(one.rank for one in further)):
        best = [one for one in further if one.rank == min(other.rank for other in further)]
        if len(set(best)) == 1:
            label = best[0]
        elif label is None:
            notices["classes"] = "a sample whose fields give several labels, none in just .cls or .json, has no label"
    return [Image(used[0], label)], others


def _best(sidecars: Sequence[File]) -> Label | None:
    return min((file.label for file in sidecars if file.label), key=lambda label: label.rank, default=None)


def choose_by_first_rules(files: Sequence[File]) -> list[File]:
    """The images that the first release took. Runs that began with those go on with them, so this must not change."""
    images = [file for file in files if is_image(file.key, FIRST_SUFFIXES)]
    if not (described := {_stem(file) for file in files if file.is_sidecar}):
        images = list({image.key: image for image in images}.values())
    groups = [(sample, list(group)) for sample, group in itertools.groupby(images, lambda image: _sample(image.key))]
    are_alike = len(groups) > 1 and len({frozenset(map(_field, group)) for _, group in groups}) == 1
    chosen = []
    for sample, group in groups:
        is_numbered = any(character.isdigit() for file in group for character in _field(file))
        is_one = not is_numbered and (are_alike or sample in described)
        chosen += [min(group, key=lambda file: _rank(_field(file)))] if is_one else group
    return chosen
