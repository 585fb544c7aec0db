"""Recognises the names of folders, files, arrays and columns that hold masks, depth maps or thumbnails."""

import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple


class Mark(Enum):
    """What a name says that it holds. Each value is a pattern for the name's words, as `words_of` gives them."""

    LABELS = (
        r"[a-z]*mask|label|lbl|label ?(?:map|id)|[ad]?seg|seg ?map|segmentation(?: ?(?:class|object))?(?: ?aug)?|"
        r"annotation|[a-z]*annot|ann|ann dir|gt|gt ?(?:fine|coarse)|(?:ground ?)?truth|trimap"
    )
    DEPTHS = r"depth|depth ?map"
    THUMBNAILS = r"thumb|thumbnail|preview|quicklook"
    # Real images often have these names too.
    PERHAPS_LABELS = r"target|roi|atlas|[a-z]*parc|parcellation|semantic|instance|panoptic|superpixel|manual|scl|qa"


class Marked(NamedTuple):
    mark: Mark
    rest: str  # the name without the mark


# Every marked name holds one of these strings, which are quick to search for.
HINTS = (
    *("mask", "label", "lbl", "seg", "ann", "gt", "truth", "trimap", "depth", "thumb", "preview", "quicklook"),
    *("target", "roi", "atlas", "parc", "semantic", "instance", "panoptic", "superpixel", "manual", "scl", "qa"),
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
_IMAGES = r"(?:image|img|img dir|rgb|colou?r|jpegimage|left ?img 8 bit|photo|frame|volume|raw|input)s?"
_SPLIT_OR_FORMAT = r"(?: ?(?:tr|ts|train|training|val|valid|validation|test|png|tif|tiff|dicom))?"
_NEGATION = r"(?:with|without|no|non|not|un|wearing)"
_ANY_MARK = "|".join(mark.value for mark in Mark)

_HINT = re.compile("|".join(HINTS))
_PUNCTUATION = re.compile(r"[\W_]+")
_IMAGE_HINT = re.compile("im|rgb|colo|photo|frame|volume|raw|input")
_CLASS_NAME = re.compile(rf"\b{_NEGATION} ?(?:{_ANY_MARK})")
_ENDS_IN_IMAGES = re.compile(rf"\b{_IMAGES}{_SPLIT_OR_FORMAT}$")
_IMAGE_WORD = re.compile(rf"\b{_IMAGES}\b")
_ANYWHERE = {mark: re.compile(rf"\b(?:{mark.value})s?\b") for mark in Mark}
_AT_END = {mark: re.compile(rf"\b(?:{mark.value})s?{_SPLIT_OR_FORMAT}$") for mark in Mark}
_BEFORE_NUMBER = {mark: re.compile(rf"(?<=.)\b(?:{mark.value})s? \d+$") for mark in Mark}
_AT_START = {mark: re.compile(rf"^(?:sync )?(?:{mark.value})s?\b") for mark in Mark}
_BEFORE_WORD = {Mark.PERHAPS_LABELS: re.compile(rf"\b(?:{Mark.LABELS.value})s? [a-z].*")}


def words_of(name: str) -> str:
    """`labelsTr_01` gives `labels tr 01`."""
    return " ".join(_WORD.findall(name)).lower()


def is_class_name(name: str) -> bool:
    """Whether a name like `with_mask` or `NoMask` names a class of images."""
    return _CLASS_NAME.search(words_of(name)) is not None


def is_image_folder(name: str) -> bool:
    return _ENDS_IN_IMAGES.search(words_of(name)) is not None


def mark_of_folder(name: str) -> Mark | None:
    """`lung_masks` and `labelsTr` are marked, `mask_liver` is perhaps, and `label_0` is not."""
    found = _search(name, _AT_END, _BEFORE_WORD)
    return found.mark if found else None


def mark_of_file(stem: str) -> Marked | None:
    """Finds the mark in a name like `1_mask`, `1_mask_2` or `depth_1`."""
    return _search(stem, _AT_END, _AT_START, _BEFORE_NUMBER, _BEFORE_WORD)


def bare_name(stem: str) -> str:
    """The name without its mark or its word for images, so that `rgb_1` equals `1_mask`."""
    if marked := mark_of_file(stem):
        stem = marked.rest
    elif _IMAGE_HINT.search(stem.lower()):
        stem = _IMAGE_WORD.sub("", words_of(stem))
    return _PUNCTUATION.sub("", stem.lower())


def mark_of_path(path: str) -> Mark | None:
    """The mark of an array, a column or a volume: any word of its name, or else the nearest marked folder."""
    *folders, name = path.split("/")
    found = _search(name, _ANYWHERE)
    is_surely_marked = found is not None and found.mark is not Mark.PERHAPS_LABELS
    if _IMAGE_WORD.search(words_of(name)) and not is_surely_marked:
        return None  # as for target_image
    if found:
        return found.mark
    for folder in reversed(folders):
        if is_image_folder(folder):
            return None
        if mark := mark_of_folder(folder):
            return mark
    return None


def images_among(names: Sequence[str]) -> list[str]:
    """Which of a file's arrays or columns hold images. `depth` or `target` counts only if there is no other."""
    marks = {name: mark_of_path(name) for name in names}
    unmarked = [name for name in names if marks[name] is None]
    return unmarked or [name for name in names if marks[name] in (Mark.DEPTHS, Mark.PERHAPS_LABELS)]


def _search(name: str, *pattern_sets: dict[Mark, re.Pattern[str]]) -> Marked | None:
    if not _HINT.search(name.lower()):  # this rules out most names quickly
        return None
    spaced = words_of(name)
    if _CLASS_NAME.search(spaced):
        return None
    for patterns in pattern_sets:
        for mark, pattern in patterns.items():
            if pattern.search(spaced):
                return Marked(mark, pattern.sub("", spaced))
    return None
