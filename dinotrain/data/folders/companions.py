"""Files that accompany images and are none: masks, label maps, depth maps, thumbnails and a viewer's pictures.

A name alone decides nothing, since a class may be called `mask`. Such a file is left out if it belongs to an image
beside it and its pixels agree. NIfTI volumes are judged by `volume_sets`, which reads their values.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dinotrain.data.folders import companion_names as mask_names
from dinotrain.data.file_types import is_image
from dinotrain.data.folders.companion_names import Mark
from dinotrain.data.sources.base import spread
from dinotrain.data.folders.companion_pixels import Look, Pixels, look_at

_SUFFIX = re.compile(r"(?:\.ome)?\.[a-z]\w*(?:\.gz)?$", re.IGNORECASE)
_VIEWER_WORD = re.compile(r"\b(?:ihe pdi|viewer|html?|logo|icons?|screenshots?|macro|overview|browse)\b")
_THUMBNAIL_WORD = re.compile(rf"\b(?:{Mark.THUMBNAILS.value})s?\b")
_IMAGES_FOLDER = re.compile(r"^(.*/|)(?:images?|imgs?)/", re.IGNORECASE)
_JPEGS = (".jpg", ".jpeg")
_NIFTIS = (".nii", ".nii.gz")
_CONTAINERS = (*_NIFTIS, ".h5", ".hdf5", ".zarr", ".svs", ".ndpi", ".mrxs")
_FILES_LOOKED_AT = 8


class Companions(NamedTuple):
    clear: set[str]
    unclear: set[str]  # named like one, and perhaps images all the same
    unlikely: set[str]  # named like one, with nothing else that speaks for it


class _Verdict(Enum):
    COMPANIONS = auto()
    UNCLEAR = auto()
    IMAGES = auto()


class _Tie(IntEnum):
    """How files belong to the images beside them."""

    NONE = auto()
    LOOSE = auto()  # their names come again, as they also do where each class counts from 1
    CLOSE = auto()  # a_mask.png beside a.jpg, or masks/ beside photos/
    CERTAIN = auto()  # masks/a.png beside images/a.jpg


class _Suspects(NamedTuple):
    names: list[str]
    mark: Mark
    tie: _Tie
    images: list[str]  # beside them
    partners: dict[str, str]  # the image of the same name, for those that have one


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
    if hinted := _names_with_hints(text, names):
        ordered = sorted(names)
        for suspects in _in_marked_folders(hinted, ordered):
            record(suspects.names, _judge(root, suspects))
        ordered = [name for name in ordered if name not in found.clear]
        for suspects in _marked_files([name for name in hinted if name not in found.clear], ordered):
            record(suspects.names, _judge(root, suspects))
    if ".png\n" in text and text.count(".png\n") < len(names):
        suspects = _pngs_beside_other_formats([name for name in names if name not in found.clear])
        if suspects.names and _are_label_maps(root, suspects):
            found.clear.update(suspects.names)
    if any(f"{folder}/" in text for folder in ("image", "images", "img", "imgs")):
        for suspects in _beside_image_folders(sorted(set(names) - found.clear)):
            if _are_label_maps(root, suspects):
                found.unclear.update(suspects.names)
    found.unclear.difference_update(found.clear)
    return found


def pictures_of(files: Sequence[str], pictures: Sequence[str]) -> set[str]:
    """The plain images that only show these slides, scenes or scans: by a file's name, or as a viewer's."""
    stems = {_stem(name).lower() for name in files}
    bare_names = {mask_names.bare_name(_stem(name)) for name in files} if pictures else set()
    own_folders = tuple(name[:-5] + "/" for name in files if name.lower().endswith(".mrxs"))
    has_own_jpegs = any(name.lower().endswith((".vms", ".vmu")) for name in files)
    is_disc = any(name.rpartition("/")[2].upper() == "DICOMDIR" for name in files)

    def is_picture(name: str) -> bool:
        if is_disc or name.startswith(own_folders) or (has_own_jpegs and name.lower().endswith(_JPEGS)):
            return True
        stem = _stem(name).lower()
        if stem in stems or _SUFFIX.sub("", stem) in stems:  # a.png, or a.svs.png
            return True
        marked = mask_names.mark_of_file(_stem(name))
        if marked and mask_names.bare_name(_stem(name)) in bare_names:  # a_label.jpg
            return True
        words = mask_names.words_of(name)
        return bool(_VIEWER_WORD.search(words) or _THUMBNAIL_WORD.search(words))

    return set(filter(is_picture, pictures))


def _judge(root: Path, suspects: _Suspects) -> _Verdict:
    mark, tie = suspects.mark, suspects.tie
    if mark is Mark.THUMBNAILS:
        if tie >= _Tie.CLOSE or _are_smaller(root, suspects):
            return _Verdict.COMPANIONS if tie > _Tie.NONE else _Verdict.UNCLEAR
        return _Verdict.UNCLEAR if tie is _Tie.LOOSE else _Verdict.IMAGES

    own = [look.pixels for look in _looks(root, suspects.names) if look.pixels is not Pixels.NONE]
    if not own:
        return _Verdict.IMAGES
    are_pictures = 2 * own.count(Pixels.COLOUR) > len(own)  # some photographs are grey
    if tie >= _Tie.CLOSE and mark is not Mark.PERHAPS_LABELS:
        return _Verdict.UNCLEAR if are_pictures and tie is _Tie.CLOSE else _Verdict.COMPANIONS
    if 2 * own.count(Pixels.LABELS) >= len(own) and not _have_flat_images(root, suspects):
        is_clear = tie > _Tie.NONE and _are_label_maps(root, suspects)
        return _Verdict.COMPANIONS if is_clear else _Verdict.UNCLEAR
    if mark is Mark.PERHAPS_LABELS or (are_pictures and mark is Mark.LABELS):
        return _Verdict.IMAGES
    return _Verdict.UNCLEAR if tie is _Tie.LOOSE or Pixels.UNKNOWN in own else _Verdict.IMAGES


def _are_label_maps(root: Path, suspects: _Suspects) -> bool:
    """Their pixels are flat where those of the images are not, and each has the size of its image."""
    for name in _some(suspects.names):
        look = look_at(root / name)
        if look.pixels is not Pixels.LABELS:
            return False
        partner = suspects.partners.get(name)
        if partner and look_at(root / partner).size not in (look.size, None):
            return False
    return not _have_flat_images(root, suspects)


def _have_flat_images(root: Path, suspects: _Suspects) -> bool:
    """Among drawings, flat pixels say nothing."""
    looks = _looks(root, suspects.images)
    return 2 * sum(look.pixels is Pixels.LABELS for look in looks) > len(looks)


def _are_smaller(root: Path, suspects: _Suspects) -> bool:
    own = [max(look.size) for look in _looks(root, suspects.names) if look.size]
    others = [max(look.size) for look in _looks(root, suspects.images) if look.size]
    return bool(own and others) and max(own) < min(others)


def _looks(root: Path, names: list[str]) -> list[Look]:
    return [look_at(root / name) for name in _some(names)]


def _some(names: list[str]) -> list[str]:
    return [names[place] for place in spread(len(names), _FILES_LOOKED_AT)]


def _names_with_hints(text: str, names: Sequence[str]) -> list[str]:
    """Most folders have none, which one search of all their names shows."""
    hints = [hint for hint in mask_names.HINTS if hint in text]
    if not hints:
        return []
    pattern = re.compile("|".join(hints))
    return [name for name in names if pattern.search(name.lower()) and not name.lower().endswith(_NIFTIS)]


def _in_marked_folders(hinted: list[str], ordered: list[str]) -> Iterator[_Suspects]:
    by_parent = defaultdict[str, dict[str, Mark]](dict)
    for folder in sorted({_folder_of(name) for name in hinted}):
        parent = ""
        for part in folder.split("/")[:-1]:
            if mark := mask_names.mark_of_folder(part):
                by_parent[parent][f"{parent}{part}/"] = mark
            parent += f"{part}/"

    for parent, marks in by_parent.items():
        # `segmentation/images/` holds images, whatever the folder above is called.
        folders = tuple(folder for folder in marks if not _has_image_folder(_below(ordered, folder), folder))
        images = [name for name in _below(ordered, parent) if not name.startswith(folders)]
        if not images:  # roi/ beside masks/
            folders = tuple(folder for folder in folders if marks[folder] is not Mark.PERHAPS_LABELS)
            images = [name for name in _below(ordered, parent) if not name.startswith(folders)]
        neighbours = _Neighbours(parent, images)
        if not images or neighbours.has_opposite_class:
            continue
        for folder in folders:
            if group := [name for name in _below(ordered, folder) if not name.lower().endswith(_NIFTIS)]:
                yield neighbours.suspects(folder, group, marks[folder])


class _Neighbours:
    """The files beside a folder that may hold their masks."""

    def __init__(self, parent: str, names: list[str]) -> None:
        self._parent = parent
        self._names = names
        folders = _folders_in(names, parent)
        self.has_opposite_class = any(map(mask_names.is_class_name, folders))  # no_mask beside mask
        self._are_image_folders = [mask_names.is_image_folder(folder) for folder in folders]

    @cached_property
    def _by_path(self) -> dict[str, str]:
        return {_bare_path(name).removeprefix(self._parent): name for name in self._names}

    @cached_property
    def _by_inner_path(self) -> dict[str, str]:
        """By the path within each of the folders. Empty if these share their names, as classes that count from 1."""
        inner = {path.partition("/")[2] or path: name for path, name in self._by_path.items()}
        return inner if len(inner) == len(self._by_path) else {}

    def suspects(self, folder: str, group: list[str], mark: Mark) -> _Suspects:
        if self._are_image_folders and all(self._are_image_folders):
            tie = _Tie.CERTAIN if self._has_namesake_in_images(folder, group[0]) else _Tie.CLOSE
            return _Suspects(group, mark, tie, self._names, {})
        if partners := _partners(group, folder, self._by_path):  # masks/a.png beside a.jpg
            return _Suspects(group, mark, _Tie.CLOSE, self._names, partners)
        partners = _partners(group, folder, self._by_inner_path)
        if is_image(group[0]) and all(name.lower().endswith(_CONTAINERS) for name in self._names):
            tie = _Tie.CLOSE
        elif 2 * len(partners) > len(group) or any(self._are_image_folders):
            tie = _Tie.LOOSE
        else:
            tie = _Tie.NONE
        return _Suspects(group, mark, tie, self._names, partners)

    def _has_namesake_in_images(self, folder: str, name: str) -> bool:
        found = _IMAGES_FOLDER.match(self._names[0])
        return bool(found and _namesakes(name, folder, found[0], self._names))


def _partners(group: list[str], folder: str, by_path: dict[str, str]) -> dict[str, str]:
    paths = {name: _bare_path(name).removeprefix(folder) for name in group}
    return {name: by_path[path] for name, path in paths.items() if path in by_path}


def _marked_files(hinted: list[str], ordered: list[str]) -> Iterator[_Suspects]:
    marks = {name: marked.mark for name in hinted if (marked := mask_names.mark_of_file(_stem(name)))}
    images = [name for name in ordered if name not in marks] if marks else []
    if not images:
        return
    folders = {_folder_of(name) for name in marks}
    nearby = [name for name in images if _folder_of(name) in folders]
    by_path = {_bare_path(name): name for name in nearby}
    paths = sorted(by_path)
    with_containers = {_folder_of(name) for name in nearby if name.lower().endswith(_CONTAINERS)}
    for mark in Mark:
        group = sorted(name for name in marks if marks[name] is mark)
        if not group:
            continue
        partners = _partners(group, "", by_path)
        if 2 * len(partners) > len(group) or with_containers.issuperset(map(_folder_of, group)):
            yield _Suspects(group, mark, _Tie.CLOSE, nearby, partners)
            continue
        if partners:
            yield _Suspects(list(partners), mark, _Tie.CLOSE, nearby, partners)
        group = [name for name in group if name not in partners]
        has_relatives = all(_below(paths, _bare_path(name)) for name in _some(group))  # 7_mask.png and 7_sat.jpg
        if has_relatives:
            yield _Suspects(group, mark, _Tie.LOOSE, images, {})
        elif mark is not Mark.PERHAPS_LABELS:
            yield _Suspects(group, mark, _Tie.NONE, images, {})


def _pngs_beside_other_formats(names: list[str]) -> _Suspects:
    """`1.png` or `1.jpg.png` beside `1.jpg` is its mask, or another image."""
    pngs = {name[:-4]: name for name in names if name.endswith((".png", ".PNG"))}
    partners = {}
    for name in names:
        png = pngs.get(name.rpartition(".")[0]) or pngs.get(name, name)
        if png != name and is_image(name):
            partners[png] = name
    return _Suspects(sorted(partners), Mark.PERHAPS_LABELS, _Tie.CLOSE, sorted(partners.values()), partners)


def _beside_image_folders(ordered: list[str]) -> Iterator[_Suspects]:
    """A folder of any name whose files are called like those in `images/`, such as `roads/`."""
    matches = filter(None, map(_IMAGES_FOLDER.match, {_folder_of(name) for name in ordered}))
    for image_folder, parent in {(found[0], found[1]) for found in matches}:
        images = _below(ordered, image_folder)
        for other in _folders_in(_below(ordered, parent), parent):
            folder = f"{parent}{other}/"
            if folder == image_folder:
                continue
            group = _below(ordered, folder)
            partners = {}
            for name in _some(group):
                if namesakes := _namesakes(name, folder, image_folder, images):
                    partners[name] = namesakes[0]
            if partners:
                yield _Suspects(group, Mark.PERHAPS_LABELS, _Tie.LOOSE, images, partners)


def _namesakes(name: str, folder: str, image_folder: str, images: list[str]) -> list[str]:
    """The files that lie in `image_folder` as `name` does in `folder`, whatever their suffix."""
    return _below(images, image_folder + name.removeprefix(folder).rpartition(".")[0] + ".")


def _folders_in(names: list[str], parent: str) -> set[str]:
    paths = (name.removeprefix(parent) for name in names)
    return {path.partition("/")[0] for path in paths if "/" in path}


def _has_image_folder(names: list[str], parent: str) -> bool:
    return any(map(mask_names.is_image_folder, _folders_in(names, parent)))


def _below(ordered: list[str], start: str) -> list[str]:
    first = bisect.bisect_left(ordered, start)
    return ordered[first : bisect.bisect_left(ordered, start + "\U0010ffff", first)]


def _folder_of(name: str) -> str:
    """With its slash, or empty."""
    return name[: name.rfind("/") + 1]


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name.rpartition("/")[2])


def _bare_path(name: str) -> str:
    return _folder_of(name) + mask_names.bare_name(_stem(name))
