"""The rule that tells a deleted image from a storage outage.

A deleted image is one bad image, and training draws a replacement sample. An outage stops the command, because
replacement samples would make the result depend on the storage.

1. An image that was already missing when the source was opened is a bad image.
2. A missing or empty folder is an outage, unless it held only one image.
3. A missing file is an outage if its folder has lost more than four images and more than a tenth of its images.
4. Anything missing is an outage if more than four of 32 images from all over the source have gone since the start.

Rule 4 notices losses that are spread over many small folders. It also covers lists and patterns, for which rule 3
cannot always tell what was there at the start.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dinotrain.config.schema.data import DataConfig
from dinotrain.data.errors import MissingData
from dinotrain.data.local_files import MissingFolder, find_missing_folder
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.data.sources.keys import Names
from dinotrain.errors import DataOutage
from dinotrain.utils.parallel import in_threads

# This module uses os.path, because pathlib is slow on millions of paths and interns every name that it sees.
# ruff: noqa: PTH110, PTH114, PTH116, PTH118

_MAX_DELETED_SHARE = 0.1  # of one folder's images
_IMAGES_ALWAYS_TOLERATED = 4
_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class MissingAtStart:
    """What was already missing when a source was opened."""

    paths: frozenset[Path] = frozenset()  # dangling links, and missing or empty folders
    images_by_folder: Mapping[Path, int] = field(default_factory=dict)  # for each missing or empty folder
    has_all_links: bool = False  # whether `paths` has every link that dangled
    # A list may name files that never existed, and checking each would be slow. But a folder whose modification
    # time is still the same has lost no file since.
    folder_times: Mapping[str, int | None] = field(default_factory=dict)

    @classmethod
    def of_links(cls, root: Path, keys: Iterable[str]) -> "MissingAtStart":
        links = [(root / key).absolute() for key in keys]
        links = [link for link in links if not os.path.exists(link)]
        targets = [link.parent / link.readlink() for link in links]
        folders = [find_missing_folder(target.parent) for target in targets]
        return cls(frozenset(links), Counter(filter(None, folders)), has_all_links=True)

    @classmethod
    def of_list(cls, root: Path, keys: Names) -> "MissingAtStart":
        """Looks once at each folder that holds several of the images."""
        counts = _count_by_folder(_paths(root, keys))
        folders = [folder for folder, count in counts.items() if count > 1]
        folder_times = dict(zip(folders, in_threads(_modification_time, folders), strict=True))
        missing = set(filter(None, in_threads(lambda folder: find_missing_folder(Path(folder)), folders)))
        images_by_folder = _images_within(missing, counts) if missing else {}
        return cls(frozenset(images_by_folder), images_by_folder, folder_times=folder_times)


class OutageRule:
    """Applies the four rules to the files `keys` below `root`."""

    def __init__(self, root: Path, keys: Names) -> None:
        self.at_start = MissingAtStart()
        self._root = root
        self._keys = keys
        self._deleted: set[str] = set()  # paths that were judged already
        sampled_keys = (keys[index] for index in evenly_spaced(len(keys), _SAMPLE_SIZE))
        self._sample = list(filter(os.path.exists, _paths(root, sampled_keys)))

    def is_outage(self, path: str, error: MissingFolder, neighbours: Iterable[str]) -> bool:
        """Whether the missing folder that `path` needs is an outage (rules 2 and 4).

        `neighbours` are the paths of the images before and after it.
        """
        if self._is_known_missing(path):
            return False
        if self._has_sample_gone():
            return True
        if not error.is_behind_link:
            return not self._held_only_one_image(error.folder)
        if self.at_start.has_all_links:
            return True
        # Following every link of a long list would take minutes.
        others = {*neighbours, *self._sample} - {path}
        prefix = os.path.realpath(error.folder) + "/"
        return any(os.path.realpath(other).startswith(prefix) for other in others)

    def check_missing_file(self, path: str) -> None:
        """Raises DataOutage unless the missing file `path` counts as deleted (rules 3 and 4)."""
        if self._is_known_missing(path):
            return
        if self._has_sample_gone():
            raise DataOutage(f"{path} has gone, like many of the images; when they are back, run the same command")
        folder = _folder_of(path)
        if self._is_unmodified(folder) or self._may_have_dangled_at_start(path):
            return
        images = self._images_in(folder)
        missing = _missing_among(images, folder)
        if path not in missing:
            raise DataOutage(f"{path} was missing for a moment; run the same command")
        lost = {other for other in missing if not self._may_have_dangled_at_start(other)}
        if _are_many(len(lost), len(images)):
            raise DataOutage(
                f"{path} has gone, like {len(lost) - 1:,} more of the {len(images):,} images in its folder; "
                "when they are back, run the same command"
            )
        self._deleted |= lost

    def _has_sample_gone(self) -> bool:
        lost = sum(not os.path.exists(path) for path in self._sample)
        return _are_many(lost, len(self._sample))

    def _may_have_dangled_at_start(self, path: str) -> bool:
        if self.at_start.has_all_links:
            return Path(path).absolute() in self.at_start.paths
        return os.path.islink(path)

    def _images_in(self, folder: str) -> set[str]:
        """The paths of the source's images that lie directly in `folder`. Keys are absolute or relative."""
        absolute_prefix = os.path.join(folder, "")
        relative_prefix = absolute_prefix.removeprefix(os.path.join(self._root, ""))
        keys = {*self._keys.starting_with(absolute_prefix), *self._keys.starting_with(relative_prefix)}
        return {path for path in _paths(self._root, keys) if _folder_of(path) == folder}

    def _is_known_missing(self, path: str) -> bool:
        absolute = Path(path).absolute()
        return path in self._deleted or not self.at_start.paths.isdisjoint((absolute, *absolute.parents))

    def _is_unmodified(self, folder: str) -> bool:
        time_at_start = self.at_start.folder_times.get(folder)
        return time_at_start is not None and time_at_start == _modification_time(folder)

    def _held_only_one_image(self, folder: Path) -> bool:
        root = self._root.absolute()
        if root.is_relative_to(folder):
            return False
        images = self._keys.count_starting(f"{folder}/")
        if folder.is_relative_to(root):
            images += self._keys.count_starting(f"{folder.relative_to(root)}/")
        return images == 1


def check_missing_folders(
    images_by_folder: Mapping[Path, int], images: int, given: str, max_missing_share: float | None
) -> str:
    """Refuses a source that has too many of its `images` in missing folders at the start. Otherwise returns a notice.

    `max_missing_share` is None outside training. Then even a few images are refused if their folder is empty or is a
    dangling link, because that is what an unmounted share leaves behind.
    """
    missing = sum(images_by_folder.values())
    largest = max(images_by_folder, key=images_by_folder.__getitem__)
    problem = f"{given} has {missing:,} images in folders that are missing or empty, such as {largest}"
    unmounted = 0
    if max_missing_share is None:
        max_missing_share = DataConfig().max_unreadable
        unmounted = sum(count for folder, count in images_by_folder.items() if os.path.lexists(folder))
    if missing > max(max_missing_share * images, _IMAGES_ALWAYS_TOLERATED) or unmounted > _IMAGES_ALWAYS_TOLERATED:
        raise MissingData(f"{problem}; restore those, or take their images out")
    return f"{problem}; they count as unreadable"


def _are_many(lost: int, images: int) -> bool:
    return lost > max(_IMAGES_ALWAYS_TOLERATED, _MAX_DELETED_SHARE * images)


def _paths(root: Path, keys: Iterable[str]) -> Iterator[str]:
    prefix = os.path.join(root, "")
    return (key if key.startswith("/") else prefix + key for key in keys)


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def _modification_time(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def _missing_among(paths: set[str], folder: str) -> set[str]:
    """Which of these paths in `folder` lead to no file. One listing spares a request for each plain file."""
    try:
        with os.scandir(folder) as entries:
            plain_files = {entry.path for entry in entries if not entry.is_symlink()}
    except OSError:  # the folder may be entered but not listed, or it has gone too
        plain_files = set()
    return {path for path in paths - plain_files if not os.path.exists(path)}


def _count_by_folder(paths: Iterable[str]) -> Counter[str]:
    """The number of images in each folder. An image that is alone in its folder counts for the folder above."""
    counts = Counter(map(_folder_of, paths))
    while True:
        with_one_image = [folder for folder, count in counts.items() if count == 1 and "/" in folder[1:]]
        if not with_one_image:
            return counts
        for folder in with_one_image:
            counts[folder.rpartition("/")[0]] += counts.pop(folder)


def _images_within(missing: set[Path], counts: Mapping[str, int]) -> Counter[Path]:
    """The number of images below each missing folder, including subfolders that were checked before it vanished."""
    images: Counter[Path] = Counter()
    for folder, count in counts.items():
        path = Path(folder).absolute()
        for ancestor in (*reversed(path.parents), path):
            if ancestor in missing:
                images[ancestor] += count
                break
    return images
