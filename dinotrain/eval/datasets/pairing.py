"""Decides by their names which files are images, and which mask or depth map belongs to each."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dinotrain.data.errors import MissingData
from dinotrain.data.file_types import FIRST_SUFFIXES, is_image, is_stray
from dinotrain.data.folders.listing import files_below
from dinotrain.data.sources.path_lists import PathList, path_list
from dinotrain.errors import UserError

_IMAGE_FOLDERS = ("images", "imgs", "rgb", "JPEGImages")
_TARGET_FOLDERS = {
    "segmentation": ("annotations", "masks", "labels", "SegmentationClass"),
    "depth": ("depth", "depths", "depth_maps"),
}
_SPLIT_FOLDERS = {"train": ("training", "train"), "val": ("validation", "val", "test")}
# These tell the two apart within one folder: NYUv2's rgb_1.jpg and sync_depth_1.png, or 1_colors.png and 1_depth.png.
_TARGET_AFFIX = re.compile(r"^(sync_)?(depth|mask)_|_(depth|mask|seg)$")
_IMAGE_AFFIX = re.compile(r"^rgb_|_(colors|rgb)$")
_LOSSY_TYPES = (".jpg", ".jpeg", ".avif")

_ByStem = dict[str, list[Path]]


class AmbiguousPairs(UserError):
    """The names leave open which file is the image, or which is its target."""


class _Layout(NamedTuple):
    """The files that may be images and those that may be targets, by the part of the path that a pair shares."""

    images: _ByStem
    targets: _ByStem
    is_one_folder: bool


class Pairing:
    def __init__(self, path: str, task: str, split: str, mask_suffix: str | None) -> None:
        """`split` is the setting that gave `path`, such as `train` or `eval.dense`."""
        self._path = path
        self._task = task
        self._split = split
        self._given = f"{split}={path}"
        self._suffix_key = "eval.mask_suffix" if split.startswith("eval.") else "mask_suffix"
        self._suffix = None if mask_suffix is None else self._normal_suffix(mask_suffix)

    def find(self) -> list[tuple[Path, Path]]:
        """Returns each image with its target. A folder's are sorted, and a list's keep their order."""
        if paths := path_list(self._path):
            return self._in_list(paths)
        root = Path(self._path).expanduser().absolute()
        if not root.is_dir():
            raise MissingData(f"{self._given} {'is not a folder' if root.exists() else 'does not exist'}")
        layout = self._layout_below(root)
        self._check_layout(layout)
        return self._pairs(layout)

    def _normal_suffix(self, given: str) -> str:
        suffix = given.lower() if "." in given else f".{given.lower()}"
        if not is_image(suffix) or "/" in suffix:
            raise UserError(
                f"{self._suffix_key}={given} must be the end of a file's name with its type, like .png or _gt.png"
            )
        return suffix

    # Layouts

    def _layout_below(self, root: Path) -> _Layout:
        candidates = []
        for name in _IMAGE_FOLDERS:
            candidates += [root / name / split_name for split_name in _SPLIT_FOLDERS.get(self._split, ())]
            candidates.append(root / name)
        candidates.append(root)
        for images in candidates:
            if images.is_dir() and (targets := self._parallel_folder(images)):
                return self._in_parallel_folders(images, _names_below(images), targets, _names_below(targets))
        return self._in_one_folder(root, _names_below(root))

    def _layout_of(self, folder: Path) -> _Layout:
        """Like `_layout_below`, without the subfolders."""
        if targets := self._parallel_folder(folder):
            return self._in_parallel_folders(folder, _names_in(folder), targets, _names_in(targets))
        return self._in_one_folder(folder, _names_in(folder))

    def _parallel_folder(self, images: Path) -> Path | None:
        """Returns masks/val/ for images/val/."""
        depths = [depth for depth, name in enumerate(images.parts) if name in _IMAGE_FOLDERS]
        if not depths:
            return None
        for name in _TARGET_FOLDERS[self._task]:
            parts = list(images.parts)
            parts[depths[-1]] = name
            if Path(*parts).is_dir():
                return Path(*parts)
        return None

    def _in_parallel_folders(
        self, images: Path, image_names: list[str], targets: Path, target_names: list[str]
    ) -> _Layout:
        if self._suffix:
            target_names = [name for name in target_names if name.lower().endswith(self._suffix)]
        return _Layout(_by_stem(images, image_names), _by_stem(targets, target_names, self._suffix), False)

    def _in_one_folder(self, folder: Path, names: list[str]) -> _Layout:
        """The targets have the user's suffix, or else an affix, or else they are the files that are lossless."""
        if self._suffix:
            target_names = [name for name in names if name.lower().endswith(self._suffix)]
        else:
            target_names = [name for name in names if _has_target_affix(name)]
            target_names = target_names or [name for name in names if not name.lower().endswith(_LOSSY_TYPES)]
        targets = set(target_names)
        images = _by_stem(folder, [name for name in names if name not in targets])
        if self._suffix:  # 1_mask.png is no image if it lies beside 1.jpg and 1_depth.png
            for stem, files in images.items():
                images[stem] = [file for file in files if not _has_target_affix(file.name)] or files
        return _Layout(images, _by_stem(folder, target_names, self._suffix), True)

    def _check_layout(self, layout: _Layout) -> None:
        self._refuse_namesakes(layout)
        if self._suffix and layout.images and not layout.targets:
            raise UserError(f"{self._suffix_key}={self._suffix} matches none of the possible masks of {self._given}")
        if self._suffix and layout.targets and not layout.images:
            raise UserError(
                f"{self._suffix_key}={self._suffix} matches every file of {self._given}, so none is an image"
            )
        if not layout.images or not layout.targets:
            folders = "/, ".join(_TARGET_FOLDERS[self._task])
            raise MissingData(
                f"{self._given} holds no pairs; looked for images/ beside {folders}/, and for files such as rgb_1.jpg "
                f"with sync_depth_1.png, or 1.jpg with 1.png. For other names give {self._suffix_key}=, like _gt.png"
            )

    def _refuse_namesakes(self, layout: _Layout) -> None:
        """Both 1.bmp and 1.png are lossless, so either may be the image."""
        if not layout.is_one_folder or self._suffix:
            return
        for stem, files in layout.targets.items():
            if len(files) > 1 and stem not in layout.images:
                raise self._which_target(files)

    # Pairs

    def _pairs(self, layout: _Layout) -> list[tuple[Path, Path]]:
        unpaired = sorted(layout.images.keys() - layout.targets.keys())
        if unpaired:
            example = layout.images[unpaired[0]][0]
            raise UserError(f"{len(unpaired)} images of {self._given} have no target, such as {example}")
        pairs = []
        for stem in sorted(layout.images):
            images = _in_common_formats(layout.images[stem])
            targets = _in_common_formats(layout.targets[stem])
            if len(targets) > 1:
                raise self._which_target(targets)
            if len(images) > 1:
                raise AmbiguousPairs(
                    f"in {self._given}, both {images[0]} and {images[1].name} could be the image of {targets[0].name}; "
                    "move one of them away"
                )
            pairs.append((images[0], targets[0]))
        return pairs

    def _which_target(self, files: list[Path]) -> AmbiguousPairs:
        target = "mask" if self._task == "segmentation" else "depth map"
        endings = " or ".join(f"{self._suffix_key}={ending}" for ending in _endings(files[0].name, files[1].name))
        advice = f"say which with {endings}" if endings else "move one of them away"
        return AmbiguousPairs(f"in {self._given}, either {files[0]} or {files[1].name} could be the {target}; {advice}")

    def _in_list(self, paths: PathList) -> list[tuple[Path, Path]]:
        """Each file must be an image whose target lies where it would in a folder, or the target of such an image."""
        paths.require_files(self._given)
        files = [paths.root / name for name in paths.names]
        by_folder = defaultdict[Path, set[Path]](set)
        for file in files:
            by_folder[file.parent].add(file)

        targets: dict[Path, Path] = {}  # by image
        for folder, listed in by_folder.items():
            if not self._is_target_folder(folder):
                layout = self._layout_of(folder)
                self._check_layout(layout)
                targets.update(self._pairs(layout._replace(images=_only(layout.images, listed))))

        used = {*targets, *targets.values()}
        unused = [file for file in files if file not in used]
        if unused:
            raise UserError(
                f"{self._given} has {len(unused):,} files that are neither an image with a target nor the target of a "
                f"listed image, such as {unused[0]}; take them out of the list"
            )
        return [(file, targets[file]) for file in files if file in targets]

    def _is_target_folder(self, folder: Path) -> bool:
        """Whether it is the parallel folder of a folder of images."""
        for depth, part in enumerate(folder.parts):
            if part not in _TARGET_FOLDERS[self._task]:
                continue
            for name in _IMAGE_FOLDERS:
                if Path(*folder.parts[:depth], name, *folder.parts[depth + 1 :]).is_dir():
                    return True
        return False


def _names_below(folder: Path) -> list[str]:
    return sorted(name for name in files_below(folder) if is_image(name))


def _names_in(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.iterdir() if is_image(file.name) and not is_stray(file.name))


def _only(by_stem: _ByStem, wanted: set[Path]) -> _ByStem:
    kept = {stem: [file for file in files if file in wanted] for stem, files in by_stem.items()}
    return {stem: files for stem, files in kept.items() if files}


def _in_common_formats(files: list[Path]) -> list[Path]:
    """Prefers a.jpg to the a.psd that it was made from."""
    return [file for file in files if is_image(file.name, FIRST_SUFFIXES)] or files


def _has_target_affix(name: str) -> bool:
    return _TARGET_AFFIX.search(Path(name).stem) is not None


def _by_stem(folder: Path, names: list[str], suffix: str | None = None) -> _ByStem:
    """If a `suffix` is given, all the names end in it."""
    by_stem = defaultdict[str, list[Path]](list)
    for name in names:
        without_suffix = name[: -len(suffix)] if suffix else name.rpartition(".")[0]
        by_stem[_shared_stem(without_suffix)].append(folder / name)
    return dict(by_stem)


def _shared_stem(without_suffix: str) -> str:
    """Returns the part of a relative path that an image and its target have in common."""
    folder, _, stem = without_suffix.rpartition("/")
    stem = _TARGET_AFFIX.sub("", stem)
    stem = _IMAGE_AFFIX.sub("", stem)
    return f"{folder}/{stem}"


def _endings(first: str, second: str) -> list[str]:
    """The suffixes that tell two files of one stem apart, such as `.bmp` and `.png`, or `_mask.png`."""
    endings = []
    for name, other in ((first, second), (second, first)):
        stem = _shared_stem(name.rpartition(".")[0]).removeprefix("/")
        ending = name[name.rfind(".") :]
        if other.lower().endswith(ending.lower()) and name.startswith(stem):
            ending = name.removeprefix(stem)
        if not other.lower().endswith(ending.lower()):
            endings.append(ending)
    return endings
