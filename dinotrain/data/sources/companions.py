"""Files that accompany images and are none: masks, label maps, depth maps, thumbnails and a viewer's pictures.

A name alone decides nothing, since a class may be called `mask`. Such a file is left out if it lies beside what it
belongs to, or if its pixels are those of a label map while the other images' are not.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.formats import UnreadableImage, is_image
from dinotrain.data.reach import read_file
from dinotrain.data.sources.base import spread

_MARKS = (
    "masks?|labels?|lbls?|label_?maps?|label_?ids|[ad]?segs?|segmentations?(?:class|object)?(?:aug)?|annotations?|"
    "annot|anns?|ann_dir|gts?|gt(?:fine|coarse)|ground[ _-]?truths?|trimaps?|depths?|depth_?maps?|"
    "thumbs?|thumbnails?|previews?|quicklooks?"
)
_HINTS = ("mask", "label", "lbl", "seg", "ann", "gt", "truth", "trimap", "depth", "thumb", "preview", "quicklook")
_IMAGE_WORDS = "images?|imgs?|img_dir|rgb|colou?rs?|jpegimages|leftimg8bit|photos?|frames?|volumes?|raw|inputs?"
_GAP = r"[ _.+-]"
_SPLIT = rf"(?:{_GAP}?(?:tr|ts|train|training|val|valid|validation|test))?"
_MARKED_FOLDER = re.compile(rf"(?:.*{_GAP})?(?:{_MARKS}){_SPLIT}")
_IMAGE_FOLDER = re.compile(rf"(?:.*{_GAP})?(?:{_IMAGE_WORDS}){_SPLIT}")
_MARK_AT_END = re.compile(rf"(?:^|{_GAP}|(?<=\d))({_MARKS})(?:{_GAP}?\d+)?$")
_MARK_AT_START = re.compile(rf"^(?:sync_)?({_MARKS})(?:{_GAP}|(?=\d))")
_IMAGE_WORD = re.compile(rf"(?:^|{_GAP})(?:{_IMAGE_WORDS})$|^(?:{_IMAGE_WORDS})(?:{_GAP}|(?=\d))")
_CLASS_NAME = re.compile(rf"(?:^|{_GAP})(?:with|without|no|non|not|un|wearing){_GAP}?(?:{_MARKS})")
_SUFFIX = re.compile(r"(?:\.ome)?\.[a-z]\w*(?:\.gz)?$")
_VIEWER_WORD = re.compile(
    r"(?:^|[\W_\d])(?:ihe_pdi|viewer|html?|logo|icons?|screenshots?|macro|overview|browse|thumbs?|thumbnails?|"
    r"previews?|quicklooks?)(?:[\W_\d]|$)"
)
_JPEGS = (".jpg", ".jpeg")
_FILES_LOOKED_AT, _MOST_PIXELS = 8, 30_000_000
_FEW_VALUES, _FLAT_SHARE = 4, 0.9  # of a label map


class Companions(NamedTuple):
    clear: set[str]
    unclear: set[str]  # named like one, and perhaps images all the same
    unlikely: set[str]  # named like one, with nothing else that speaks for it


class _Verdict(Enum):
    COMPANIONS = auto()
    UNCLEAR = auto()
    IMAGES = auto()


def find_companions(root: Path, names: Sequence[str]) -> Companions:
    """`names` are the files of all kinds that could be images."""
    found = Companions(set(), set(), set())

    def record(group: Sequence[str], verdict: _Verdict) -> None:
        if verdict is _Verdict.COMPANIONS:
            found.clear.update(group)
        elif verdict is _Verdict.UNCLEAR:
            found.unclear.update(group)
        else:
            found.unlikely.update(group)

    text = "\n".join(names).lower() + "\n"
    suspects = _lines_with_hints(text, names)
    if suspects:
        ordered = sorted(names)
        for group, verdict in _judge_folders(root, suspects, ordered):
            record(group, verdict)
        for group, verdict in _judge_files(root, [name for name in suspects if name not in found.clear], ordered):
            record(group, verdict)
    if ".png\n" in text and any(f"{suffix}\n" in text for suffix in _JPEGS):
        record(*_judge_pngs_beside_jpegs(root, names))
    found.unclear.difference_update(found.clear)
    return found


def pictures_of(files: Sequence[str], pictures: Sequence[str]) -> set[str]:
    """The plain images that only show these slides, scenes or scans: by a file's name, or as a viewer's."""
    stems = {_stem(name) for name in files}
    own_folders = tuple(name[:-5] + "/" for name in files if name.lower().endswith(".mrxs"))
    has_own_jpegs = any(name.lower().endswith((".vms", ".vmu")) for name in files)
    is_disc = any(name.rpartition("/")[2].upper() == "DICOMDIR" for name in files)

    def is_picture(name: str) -> bool:
        if is_disc or name.startswith(own_folders) or (has_own_jpegs and name.lower().endswith(_JPEGS)):
            return True
        is_namesake = _stem(name) in stems or _SUFFIX.sub("", _stem(name)) in stems  # a.png, or a.svs.png
        return is_namesake or _VIEWER_WORD.search(name.lower()) is not None

    return set(filter(is_picture, pictures))


def _lines_with_hints(text: str, names: Sequence[str]) -> list[str]:
    """Most folders have none, which one search of all their names shows."""
    hints = [hint for hint in _HINTS if hint in text]
    if not hints:
        return []
    pattern = re.compile("|".join(hints))
    return [name for name in names if pattern.search(name.lower())]


def _judge_folders(root: Path, suspects: list[str], ordered: list[str]) -> Iterator[tuple[list[str], _Verdict]]:
    marked = set()
    for folder in {name.rpartition("/")[0] for name in suspects}:
        parts = folder.split("/")
        marked |= {"/".join(parts[: depth + 1]) + "/" for depth, part in enumerate(parts) if _is_marked_folder(part)}
    by_parent = defaultdict[str, list[str]](list)
    for folder in sorted(marked):
        by_parent[_folder_of(folder[:-1])].append(folder)

    for parent, folders in by_parent.items():
        # `segmentation/images/` holds images, whatever the folder above is called.
        folders = [folder for folder in folders if not _has_image_folder(_below(ordered, folder), folder)]
        prefixes = tuple(folders)
        others = [name for name in _below(ordered, parent) if not name.startswith(prefixes)]
        if others:
            neighbours = _Neighbours(root, parent, others)
            for folder in folders:
                group = _below(ordered, folder)
                yield group, neighbours.judge(folder, group)


class _Neighbours:
    """The files beside a folder that is named like one of masks."""

    def __init__(self, root: Path, parent: str, names: list[str]) -> None:
        self.root, self.parent, self.names = root, parent, names
        folders = _folders_in(names, parent)
        self.has_opposite_class = any(map(_CLASS_NAME.search, folders))  # no_mask beside mask
        self.has_image_folder = any(map(_IMAGE_FOLDER.fullmatch, folders))
        self.has_only_image_folders = self.has_image_folder and all(map(_IMAGE_FOLDER.fullmatch, folders))
        self.has_plain_images = any(map(_is_plain, names))

    @cached_property
    def paths(self) -> set[str]:
        return {_folder_of(name)[len(self.parent) :] + _bare_stem(name) for name in self.names}

    @cached_property
    def stems(self) -> set[str]:
        return {path.rpartition("/")[2] for path in self.paths}

    def judge(self, folder: str, group: list[str]) -> _Verdict:
        if self.has_opposite_class:
            return _Verdict.IMAGES
        if self.has_only_image_folders or not self.has_plain_images:
            return _Verdict.COMPANIONS
        verdict = _judge_by_pixels(self.root, group, self.names)
        if verdict is _Verdict.COMPANIONS:
            return verdict
        if any(_folder_of(name)[len(folder) :] + _bare_stem(name) in self.paths for name in group):
            return _Verdict.COMPANIONS  # a.jpg and masks/a.png
        is_numbered_by_class = len(self.stems) < len(self.paths)  # then a name that comes again means nothing
        has_namesakes = not is_numbered_by_class and all(_bare_stem(name) in self.stems for name in group)
        is_thumbnails = folder.lower().endswith(("thumbnails/", "thumbs/", "previews/", "quicklooks/"))
        if has_namesakes or is_thumbnails or self.has_image_folder:
            return _Verdict.UNCLEAR
        return verdict


def _judge_files(root: Path, suspects: list[str], ordered: list[str]) -> Iterator[tuple[list[str], _Verdict]]:
    marks = {name: mark for name in suspects if (mark := _mark_of(_stem(name)))}
    others = [name for name in ordered if name not in marks] if marks else []
    if not others:
        return
    paths = {_folder_of(name) + _bare_stem(name) for name in others}
    with_fields = {_folder_of(name) for name in others if not _is_plain(name)}
    paired = []
    unpaired = defaultdict[str, list[str]](list)
    for name, mark in marks.items():
        if _folder_of(name) + _bare_stem(name) in paths or _folder_of(name) in with_fields:
            paired.append(name)
        else:
            unpaired[mark].append(name)
    yield paired, _Verdict.COMPANIONS
    paired_marks = {marks[name] for name in paired}
    for mark, group in unpaired.items():
        is_clear = mark in paired_marks or not any(map(_is_plain, group))
        yield group, _Verdict.COMPANIONS if is_clear else _judge_by_pixels(root, group, others)


def _judge_pngs_beside_jpegs(root: Path, names: Sequence[str]) -> tuple[list[str], _Verdict]:
    """`1.png` beside `1.jpg` is its mask, or the same image in another format."""
    pngs = {name[:-4]: name for name in names if name.endswith((".png", ".PNG"))}
    jpegs = sorted(name for name in names if name.rpartition(".")[0] in pngs and name.lower().endswith(_JPEGS))
    group = [pngs[name.rpartition(".")[0]] for name in jpegs]
    return group, _judge_by_pixels(root, group, jpegs, when_alike=_Verdict.IMAGES)


def _judge_by_pixels(
    root: Path, group: list[str], others: list[str], when_alike: _Verdict = _Verdict.UNCLEAR
) -> _Verdict:
    own = _are_label_maps(root, sorted(group))
    if not any(own):
        return _Verdict.IMAGES
    if any(_are_label_maps(root, others)):
        return when_alike
    return _Verdict.COMPANIONS if all(own) else _Verdict.UNCLEAR


def _are_label_maps(root: Path, names: list[str]) -> list[bool]:
    return [_may_be_label_map(root / names[place]) for place in spread(len(names), _FILES_LOOKED_AT)]


def _may_be_label_map(path: Path) -> bool:
    if not is_image(path.name):
        return path.name.lower().endswith((".nii", ".nii.gz"))
    try:
        values = read_stored(read_file(str(path)), Decoding(max_pixels=_MOST_PIXELS)).values
    except UnreadableImage:
        return path.suffix.lower() in (".tif", ".tiff")  # a whole scene is too large to look at, and may be one
    is_like_neighbour = (values[:, 1:] == values[:, :-1]).all(axis=-1)
    is_flat = is_like_neighbour.sum() > _FLAT_SHARE * is_like_neighbour.size
    return bool(is_flat) or len(np.unique(values)) <= _FEW_VALUES


def _is_plain(name: str) -> bool:
    """Whether such files come in class folders. A DICOM may show a thumb."""
    return not name.lower().endswith((".nii", ".nii.gz", ".h5", ".hdf5", ".zarr", ".svs", ".ndpi", ".mrxs"))


def _is_marked_folder(name: str) -> bool:
    return _MARKED_FOLDER.fullmatch(name.lower()) is not None and not _CLASS_NAME.search(name.lower())


def _folders_in(names: list[str], parent: str) -> set[str]:
    paths = (name[len(parent) :] for name in names)
    return {path.partition("/")[0].lower() for path in paths if "/" in path}


def _has_image_folder(names: list[str], parent: str) -> bool:
    return any(map(_IMAGE_FOLDER.fullmatch, _folders_in(names, parent)))


def _mark_of(stem: str) -> str | None:
    found = _MARK_AT_END.search(stem) or _MARK_AT_START.search(stem)
    return found[1] if found and not _CLASS_NAME.search(stem) else None


def _below(ordered: list[str], folder: str) -> list[str]:
    first = bisect.bisect_left(ordered, folder)
    return ordered[first : bisect.bisect_left(ordered, folder + "\U0010ffff", first)]


def _folder_of(name: str) -> str:
    """With its slash, or empty."""
    return name[: name.rfind("/") + 1]


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name.rpartition("/")[2].lower())


def _bare_stem(name: str) -> str:
    """What `rgb_1.jpg` and `1_mask.png` have in common."""
    stem = _stem(name)
    for pattern in (_MARK_AT_START, _MARK_AT_END, _IMAGE_WORD):
        bare, count = pattern.subn("", stem, count=1)
        if count:
            return bare
    return stem
