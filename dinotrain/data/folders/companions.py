"""Finds companions: files that only accompany images, such as masks, depth maps, thumbnails and a viewer's pictures.

A name alone decides nothing, since a class may be called `mask`. A file is left out only if it also belongs to an
image beside it, and its pixels agree. NIfTI volumes are judged by their reader, which looks at their values.
"""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dinotrain.data.file_types import is_image
from dinotrain.data.folders import companion_names
from dinotrain.data.folders.companion_names import Mark
from dinotrain.data.folders.companion_pixels import Appearance, Content, inspect_file
from dinotrain.data.sources.indices import evenly_spaced

_SUFFIX = re.compile(r"(?:\.ome)?\.[a-z]\w*(?:\.gz)?$", re.IGNORECASE)
_VIEWER_WORD = re.compile(r"\b(?:ihe pdi|viewer|html?|logo|icons?|screenshots?|macro|overview|browse)\b")
_THUMBNAIL_WORD = re.compile(rf"\b(?:{Mark.THUMBNAILS.value})s?\b")
_IMAGES_FOLDER = re.compile(r"^(.*/|)(?:images?|imgs?)/", re.IGNORECASE)  # group 1 is its parent
_JPEGS = (".jpg", ".jpeg")
_MASK_TYPES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".npy")
_NIFTIS = (".nii", ".nii.gz")
_CONTAINERS = (*_NIFTIS, ".h5", ".hdf5", ".zarr", ".svs", ".ndpi", ".mrxs")
_FILES_INSPECTED = 8


class Companions(NamedTuple):
    clear: set[str]
    unclear: set[str]  # these look like companions, but may be images all the same
    unlikely: set[str]  # these are only named like companions


class _Verdict(Enum):
    COMPANIONS = auto()
    UNCLEAR = auto()
    IMAGES = auto()


class _Pairing(IntEnum):
    """How clearly files belong to the images beside them."""

    NONE = auto()
    LOOSE = auto()  # their names repeat those of images, as they also do where each class counts from 1
    CLOSE = auto()  # a_mask.png beside a.jpg, or masks/ beside photos/
    CERTAIN = auto()  # masks/a.png beside images/a.jpg


class _Candidates(NamedTuple):
    """Files that may be companions, and that are judged together."""

    names: list[str]
    mark: Mark
    pairing: _Pairing
    images: list[str]  # the images beside them
    partners: dict[str, str]  # for each file that has one, the image of the same name


def find_companions(root: Path, names: Sequence[str]) -> Companions:
    """`names` are the files below `root`, of all kinds, that could be images."""
    found = Companions(set(), set(), set())
    all_names = "\n".join(names).lower() + "\n"  # one search of this text rules out most checks
    if hinted := _names_with_hints(all_names, names):
        _add_named_companions(found, root, hinted, sorted(names))
    if 0 < all_names.count(".png\n") < len(names):
        candidates = _pngs_beside_other_formats([name for name in names if name not in found.clear])
        if candidates.names and _are_label_maps(root, candidates):
            found.clear.update(candidates.names)
    if any(folder in all_names for folder in ("image/", "images/", "img/", "imgs/")):
        for candidates in _beside_image_folders(sorted(set(names) - found.clear)):
            if _are_label_maps(root, candidates):
                found.unclear.update(candidates.names)
    if names and all_names.count(_file_type(names[0]) + "\n") < len(names):
        for candidates in _namesakes_in_other_formats([name for name in names if name not in found.clear]):
            if _are_label_maps(root, candidates) or _are_grey_maps(root, candidates):
                found.unclear.update(candidates.names)
    found.unclear.difference_update(found.clear)
    return found


def _add_named_companions(found: Companions, root: Path, hinted: list[str], sorted_names: list[str]) -> None:
    """Judges the files that their folder's name marks as companions, and then those that their own name marks."""
    by_verdict = {_Verdict.COMPANIONS: found.clear, _Verdict.UNCLEAR: found.unclear, _Verdict.IMAGES: found.unlikely}
    for candidates in _in_marked_folders(hinted, sorted_names):
        by_verdict[_judge(root, candidates)].update(candidates.names)
    hinted = [name for name in hinted if name not in found.clear]
    sorted_names = [name for name in sorted_names if name not in found.clear]
    for candidates in _with_marked_names(hinted, sorted_names):
        by_verdict[_judge(root, candidates)].update(candidates.names)


def pictures_of(files: Sequence[str], pictures: Sequence[str]) -> set[str]:
    """Those of `pictures` that only show the slides, scenes or scans in `files`, or belong to a viewer."""
    stems = {_stem(name).lower() for name in files}
    bare_names = {companion_names.bare_name(_stem(name)) for name in files} if pictures else set()
    # MIRAX slides keep their data in a folder of the same name, and Hamamatsu's in JPEGs.
    mirax_folders = tuple(name[: -len(".mrxs")] + "/" for name in files if name.lower().endswith(".mrxs"))
    has_hamamatsu = any(name.lower().endswith((".vms", ".vmu")) for name in files)
    is_dicom_disc = any(name.rpartition("/")[2].upper() == "DICOMDIR" for name in files)

    def is_companion(name: str) -> bool:
        if is_dicom_disc or name.startswith(mirax_folders) or (has_hamamatsu and name.lower().endswith(_JPEGS)):
            return True
        stem = _stem(name)
        if stem.lower() in stems or _SUFFIX.sub("", stem.lower()) in stems:  # a.png, or a.svs.png
            return True
        if companion_names.mark_of_file(stem) and companion_names.bare_name(stem) in bare_names:  # a_label.jpg
            return True
        spaced = companion_names.words_of(name)
        return bool(_VIEWER_WORD.search(spaced) or _THUMBNAIL_WORD.search(spaced))

    return set(filter(is_companion, pictures))


# Judging candidates by their pixels


def _judge(root: Path, candidates: _Candidates) -> _Verdict:
    if candidates.mark is Mark.THUMBNAILS:
        return _judge_thumbnails(root, candidates)
    contents = [appearance.content for appearance in _inspect_sample(root, candidates.names)]
    contents = [content for content in contents if content is not Content.UNREADABLE]
    if not contents:
        return _Verdict.IMAGES
    return _judge_masks(root, candidates, contents)


def _judge_thumbnails(root: Path, candidates: _Candidates) -> _Verdict:
    if candidates.pairing >= _Pairing.CLOSE:
        return _Verdict.COMPANIONS
    if candidates.pairing is _Pairing.LOOSE:
        return _Verdict.COMPANIONS if _are_smaller(root, candidates) else _Verdict.UNCLEAR
    return _Verdict.UNCLEAR if _are_smaller(root, candidates) else _Verdict.IMAGES


def _judge_masks(root: Path, candidates: _Candidates, contents: list[Content]) -> _Verdict:
    """For label maps and depth maps. `contents` are those of a sample of the files."""
    mark = candidates.mark
    pairing = candidates.pairing
    are_photographs = 2 * contents.count(Content.COLOUR) > len(contents)  # a majority, since some photographs are grey
    if pairing >= _Pairing.CLOSE and mark is not Mark.PERHAPS_LABELS:
        return _Verdict.UNCLEAR if are_photographs and pairing is _Pairing.CLOSE else _Verdict.COMPANIONS
    if 2 * contents.count(Content.LABELS) >= len(contents) and not _are_images_flat(root, candidates):
        is_clear = pairing > _Pairing.NONE and _are_label_maps(root, candidates)
        return _Verdict.COMPANIONS if is_clear else _Verdict.UNCLEAR
    if mark is Mark.PERHAPS_LABELS or (are_photographs and mark is Mark.LABELS):
        return _Verdict.IMAGES
    return _Verdict.UNCLEAR if pairing is _Pairing.LOOSE or Content.UNKNOWN in contents else _Verdict.IMAGES


def _are_label_maps(root: Path, candidates: _Candidates) -> bool:
    """Whether the files are flat while the images are not, and each file has the size of its image."""
    for name in _sample_of(candidates.names):
        appearance = inspect_file(root / name)
        if appearance.content is not Content.LABELS:
            return False
        partner = candidates.partners.get(name)
        if partner and inspect_file(root / partner).size not in (appearance.size, None):
            return False
    return not _are_images_flat(root, candidates)


def _are_grey_maps(root: Path, candidates: _Candidates) -> bool:
    """Whether the files are grey and their images, of the same size, in colour, as with depth maps and soft masks."""
    sample = _sample_of(candidates.names)
    grey_maps = 0
    for name in sample:
        appearance = inspect_file(root / name)
        image = inspect_file(root / candidates.partners[name])
        is_grey = appearance.content in (Content.GREY, Content.LABELS)
        grey_maps += is_grey and image.content is Content.COLOUR and image.size == appearance.size
    return 2 * grey_maps > len(sample)


def _are_images_flat(root: Path, candidates: _Candidates) -> bool:
    """If the images are drawings, flat pixels are no sign of a mask."""
    appearances = _inspect_sample(root, candidates.images)
    return 2 * sum(appearance.content is Content.LABELS for appearance in appearances) > len(appearances)


def _are_smaller(root: Path, candidates: _Candidates) -> bool:
    sides = _longer_sides(root, candidates.names)
    image_sides = _longer_sides(root, candidates.images)
    return bool(sides and image_sides) and max(sides) < min(image_sides)


def _longer_sides(root: Path, names: list[str]) -> list[int]:
    return [max(appearance.size) for appearance in _inspect_sample(root, names) if appearance.size]


def _inspect_sample(root: Path, names: list[str]) -> list[Appearance]:
    return [inspect_file(root / name) for name in _sample_of(names)]


def _sample_of(names: list[str]) -> list[str]:
    return [names[position] for position in evenly_spaced(len(names), _FILES_INSPECTED)]


# Finding candidates by their names


def _names_with_hints(all_names: str, names: Sequence[str]) -> list[str]:
    """The names that may have a mark. This test is much quicker than finding the marks."""
    hints = [hint for hint in companion_names.HINTS if hint in all_names]
    if not hints:
        return []
    pattern = re.compile("|".join(hints))
    return [name for name in names if pattern.search(name.lower()) and not name.lower().endswith(_NIFTIS)]


def _in_marked_folders(hinted: list[str], sorted_names: list[str]) -> Iterator[_Candidates]:
    """The files of each folder that is called like `masks/`."""
    for parent, marks in _marked_folders_by_parent(hinted).items():
        # `segmentation/images/` holds images, whatever the folder above is called.
        folders = [folder for folder in marks if not _has_image_folder(_starting_with(sorted_names, folder), folder)]
        below_parent = _starting_with(sorted_names, parent)
        images = _outside(below_parent, folders)
        if not images:  # roi/ beside masks/ holds the images
            folders = [folder for folder in folders if marks[folder] is not Mark.PERHAPS_LABELS]
            images = _outside(below_parent, folders)
        neighbours = _Neighbours(parent, images)
        if not images or neighbours.has_opposite_class:
            continue
        for folder in folders:
            names = [name for name in _starting_with(sorted_names, folder) if not name.lower().endswith(_NIFTIS)]
            if names:
                yield neighbours.pair_with(folder, names, marks[folder])


def _marked_folders_by_parent(hinted: list[str]) -> dict[str, dict[str, Mark]]:
    by_parent = defaultdict[str, dict[str, Mark]](dict)
    for folder in sorted({_folder_of(name) for name in hinted}):
        parent = ""
        for part in folder.split("/")[:-1]:
            if mark := companion_names.mark_of_folder(part):
                by_parent[parent][f"{parent}{part}/"] = mark
            parent += f"{part}/"
    return by_parent


class _Neighbours:
    """The images below `parent`, whose masks a marked folder there may hold."""

    def __init__(self, parent: str, images: list[str]) -> None:
        self._parent = parent
        self._images = images
        folders = _subfolders(images, parent)
        self.has_opposite_class = any(map(companion_names.is_class_name, folders))  # no_mask/ beside mask/
        self._are_image_folders = [companion_names.is_image_folder(folder) for folder in folders]

    @cached_property
    def _by_path(self) -> dict[str, str]:
        return {_bare_path(name).removeprefix(self._parent): name for name in self._images}

    @cached_property
    def _by_inner_path(self) -> dict[str, str]:
        """By the path within each subfolder. Empty if the subfolders repeat names, like classes that count from 1."""
        inner = {path.partition("/")[2] or path: name for path, name in self._by_path.items()}
        return inner if len(inner) == len(self._by_path) else {}

    def pair_with(self, folder: str, names: list[str], mark: Mark) -> _Candidates:
        """Finds how clearly `names`, the files in `folder`, belong to the images."""
        if self._are_image_folders and all(self._are_image_folders):
            pairing = _Pairing.CERTAIN if self._has_namesake_in_images(folder, names[0]) else _Pairing.CLOSE
            return _Candidates(names, mark, pairing, self._images, {})
        if partners := _find_partners(names, folder, self._by_path):  # masks/a.png beside a.jpg
            return _Candidates(names, mark, _Pairing.CLOSE, self._images, partners)
        partners = _find_partners(names, folder, self._by_inner_path)
        if is_image(names[0]) and all(name.lower().endswith(_CONTAINERS) for name in self._images):
            pairing = _Pairing.CLOSE
        elif 2 * len(partners) > len(names) or any(self._are_image_folders):
            pairing = _Pairing.LOOSE
        else:
            pairing = _Pairing.NONE
        return _Candidates(names, mark, pairing, self._images, partners)

    def _has_namesake_in_images(self, folder: str, name: str) -> bool:
        image_folder = _IMAGES_FOLDER.match(self._images[0])
        return bool(image_folder and _namesakes(name, folder, image_folder[0], self._images))


def _find_partners(names: list[str], folder: str, images_by_path: dict[str, str]) -> dict[str, str]:
    paths = {name: _bare_path(name).removeprefix(folder) for name in names}
    return {name: images_by_path[path] for name, path in paths.items() if path in images_by_path}


def _with_marked_names(hinted: list[str], sorted_names: list[str]) -> Iterator[_Candidates]:
    """The files that are called like `1_mask.png`, by their mark."""
    names_by_mark = defaultdict[Mark, list[str]](list)
    for name in hinted:
        if marked := companion_names.mark_of_file(_stem(name)):
            names_by_mark[marked.mark].append(name)
    if not names_by_mark:
        return
    marked_names = set().union(*names_by_mark.values())
    images = [name for name in sorted_names if name not in marked_names]
    if not images:
        return
    folders = set(map(_folder_of, marked_names))
    nearby = [name for name in images if _folder_of(name) in folders]
    nearby_by_path = {_bare_path(name): name for name in nearby}
    for mark in Mark:
        if mark in names_by_mark:
            yield from _pair_marked_names(sorted(names_by_mark[mark]), mark, images, nearby, nearby_by_path)


def _pair_marked_names(
    names: list[str], mark: Mark, images: list[str], nearby: list[str], nearby_by_path: dict[str, str]
) -> Iterator[_Candidates]:
    """`nearby` are the `images` that share a folder with a marked file."""
    partners = _find_partners(names, "", nearby_by_path)
    container_folders = {_folder_of(name) for name in nearby if name.lower().endswith(_CONTAINERS)}
    if 2 * len(partners) > len(names) or container_folders.issuperset(map(_folder_of, names)):
        yield _Candidates(names, mark, _Pairing.CLOSE, nearby, partners)
        return
    if partners:
        yield _Candidates(list(partners), mark, _Pairing.CLOSE, nearby, partners)
    unpaired = [name for name in names if name not in partners]
    nearby_paths = sorted(nearby_by_path)
    # As for 7_mask.png beside 7_sat.jpg.
    have_relatives = all(_starting_with(nearby_paths, _bare_path(name)) for name in _sample_of(unpaired))
    if have_relatives:
        yield _Candidates(unpaired, mark, _Pairing.LOOSE, images, {})
    elif mark is not Mark.PERHAPS_LABELS:
        yield _Candidates(unpaired, mark, _Pairing.NONE, images, {})


def _pngs_beside_other_formats(names: list[str]) -> _Candidates:
    """`1.png` or `1.jpg.png` beside `1.jpg` is either its mask or another image."""
    pngs = {name[: -len(".png")]: name for name in names if name.endswith((".png", ".PNG"))}
    partners = {}
    for name in names:
        png = pngs.get(name.rpartition(".")[0]) or pngs.get(name)
        if png and png != name and is_image(name):
            partners[png] = name
    return _Candidates(sorted(partners), Mark.PERHAPS_LABELS, _Pairing.CLOSE, sorted(partners.values()), partners)


def _namesakes_in_other_formats(names: list[str]) -> Iterator[_Candidates]:
    """For each lossless format, its files that lie beside an image of the same name, as `1.bmp` beside `1.png`."""
    by_type = defaultdict[str, dict[str, str]](dict)  # by the file type, and then by the rest of the path
    for name in filter(is_image, names):
        by_type[_file_type(name)][name.rpartition(".")[0]] = name
    for mask_type, image_type in itertools.permutations(sorted(by_type), 2):
        if mask_type not in _MASK_TYPES:
            continue
        masks = by_type[mask_type]
        images = by_type[image_type]
        partners = {masks[stem]: images[stem] for stem in masks.keys() & images.keys()}
        if partners:
            images_beside = sorted(partners.values())
            yield _Candidates(sorted(partners), Mark.PERHAPS_LABELS, _Pairing.CLOSE, images_beside, partners)


def _beside_image_folders(sorted_names: list[str]) -> Iterator[_Candidates]:
    """Folders of any name, such as `roads/`, whose files are called like those in `images/` beside them."""
    parents = {}  # of each folder of images
    for folder in set(map(_folder_of, sorted_names)):
        if match := _IMAGES_FOLDER.match(folder):
            parents[match[0]] = match[1]
    for image_folder, parent in parents.items():
        images = _starting_with(sorted_names, image_folder)
        for sibling in _subfolders(_starting_with(sorted_names, parent), parent):
            folder = f"{parent}{sibling}/"
            if folder == image_folder:
                continue
            names = _starting_with(sorted_names, folder)
            partners = {}
            for name in _sample_of(names):
                if namesakes := _namesakes(name, folder, image_folder, images):
                    partners[name] = namesakes[0]
            if partners:
                yield _Candidates(names, Mark.PERHAPS_LABELS, _Pairing.LOOSE, images, partners)


# Paths. A folder ends in a slash, and the root is the empty string.


def _namesakes(name: str, folder: str, image_folder: str, sorted_images: list[str]) -> list[str]:
    """The files that have the same path in `image_folder` as `name` has in `folder`, whatever their suffix."""
    stem = name.removeprefix(folder).rpartition(".")[0]
    return _starting_with(sorted_images, f"{image_folder}{stem}.")


def _subfolders(names: list[str], parent: str) -> set[str]:
    paths = (name.removeprefix(parent) for name in names)
    return {path.partition("/")[0] for path in paths if "/" in path}


def _has_image_folder(names: list[str], parent: str) -> bool:
    return any(map(companion_names.is_image_folder, _subfolders(names, parent)))


def _outside(names: list[str], folders: list[str]) -> list[str]:
    prefixes = tuple(folders)
    return [name for name in names if not name.startswith(prefixes)]


def _starting_with(sorted_names: list[str], prefix: str) -> list[str]:
    start = bisect.bisect_left(sorted_names, prefix)
    end = bisect.bisect_left(sorted_names, prefix + "\U0010ffff", start)  # the highest code point
    return sorted_names[start:end]


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _file_type(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name.rpartition("/")[2])


def _bare_path(name: str) -> str:
    return _folder_of(name) + companion_names.bare_name(_stem(name))
