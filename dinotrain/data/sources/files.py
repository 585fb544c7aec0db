"""Images that are files of their own."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from dinotrain.config.schema.data import DataConfig
from dinotrain.data.file_types import MissingData
from dinotrain.data.reach import LostFile, LostFolder, lost_folder, read_file
from dinotrain.data.sources.base import Names, Source, folders_behind, number_classes, spread
from dinotrain.errors import DataOutage, UnreadableImage
from dinotrain.utils.parallel import in_threads

_FEW_IMAGES, _LINKS_COMPARED, _WITNESSES = 4, 32, 32
_LINKS_FOLLOWED = 1000
SECOND_LOOK_S = 1.0


class FileSource(Source):
    has_files = True

    def __init__(self, root: Path, keys: Sequence[str], class_names: Sequence[str]) -> None:
        """`keys` are absolute paths, or relative to `root`."""
        self.root, self._keys = root, Names(keys)
        self.classes, self._labels = number_classes(class_names)
        self.fingerprint = hashlib.sha256(self._keys.joined).hexdigest()
        self.absent: frozenset[Path] = frozenset()  # folders and links that led nowhere from the start
        self.knows_links = False  # whether every such link is among them
        paths = map(self.locate, spread(len(self), _WITNESSES))
        self._witnesses = list(filter(os.path.exists, paths))  # their loss tells an outage from a deletion
        self._deleted: set[int] = set()

    @classmethod
    def of_folder(cls, root: Path, keys: Sequence[str]) -> "FileSource":
        """In the order of their paths. The first folder of a path is its class."""
        keys = sorted(keys)
        return cls(root, keys, [key.partition("/")[0] if "/" in key else "" for key in keys])

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> str:
        return self._keys[index]

    def keys(self) -> Iterator[str]:
        return iter(self._keys)

    def label(self, index: int) -> int:
        return int(self._labels[index])

    def labelling(self) -> str:
        return hashlib.sha256(super().labelling().encode() + self._labels.tobytes()).hexdigest()

    def locate(self, index: int) -> str:
        return os.path.join(self.root, self._keys[index])  # noqa: PTH118 (pathlib interns every name that it sees)

    def folders(self) -> list[Path]:
        return folders_behind(self.root, [self.locate(index) for index in spread(len(self), _LINKS_FOLLOWED)])

    def file(self, index: int) -> str:
        return self.locate(index)

    def fetch(self, index: int) -> bytes:
        """Files that are being moved go one by one, so one that has only just gone gets a second look."""
        path = self.locate(index)
        try:
            return self._read(index)
        except LostFile:
            if index in self._deleted or Path(path).absolute() in self.absent:
                raise
            if not self.knows_links and all(map(os.path.exists, self._witnesses)):  # a list may name what never was
                return self._read(index)
        time.sleep(SECOND_LOOK_S)
        gone = sum(not os.path.exists(one) for one in self._witnesses if one != path)  # noqa: PTH110
        try:
            return self._read(index)
        except LostFile as error:
            if gone > min(_FEW_IMAGES, len(self._witnesses) // 2):
                many = f"{path} has gone, like many of the images; when they are back, run the same command"
                raise DataOutage(many) from error
            self._deleted.add(index)
            raise

    def _read(self, index: int) -> bytes:
        try:
            return read_file(self.locate(index))
        except LostFolder as outage:
            path = Path(self.locate(index)).absolute()
            if self.absent.isdisjoint((path, *path.parents)) and self._loses_others(index, outage):
                raise  # a stand-in would make the run depend on the storage
            raise UnreadableImage(f"{outage.folder} is missing or empty") from outage

    def note_dangling(self, links: Iterable[str], given: str, tolerated: float | None) -> None:
        """`links` are all the keys that led nowhere when the folder was listed."""
        paths = [path for key in links if not os.path.exists(path := (self.root / key).absolute())]  # noqa: PTH110
        lost = (lost_folder((path.parent / path.readlink()).parent) for path in paths)
        self.absent, self.knows_links = frozenset(paths), True
        self._judge(Counter(filter(None, lost)), given, tolerated)

    def note_absent_folders(self, given: str, tolerated: float | None) -> None:
        """Looks once at each folder that holds several of the images."""
        folders = Counter(self.locate(index).rpartition("/")[0] or "/" for index in range(len(self)))
        while lone := [name for name, count in folders.items() if count == 1 and "/" in name[1:]]:
            for name in lone:
                folders[name.rpartition("/")[0]] += folders.pop(name)
        shared = [name for name, count in folders.items() if count > 1]
        gone, lost = set(in_threads(lambda name: lost_folder(Path(name)), shared)) - {None}, Counter[Path]()
        for name, count in folders.items() if gone else ():  # also those that were seen before it went
            path = Path(name).absolute()
            if folder := next((one for one in (*reversed(path.parents), path) if one in gone), None):
                lost[folder] += count
        self._judge(lost, given, tolerated)
        self.absent = frozenset(lost)

    def _judge(self, lost: Mapping[Path, int], given: str, tolerated: float | None) -> None:
        """An empty folder or a dangling link is what an unmounted share leaves behind."""
        if not lost:
            return
        count, worst = sum(lost.values()), max(lost, key=lost.__getitem__)
        problem = f"{given} has {count:,} images in folders that are missing or empty, such as {worst}"
        unmounted = sum(images for folder, images in lost.items() if os.path.lexists(folder))
        most = max((DataConfig().max_unreadable if tolerated is None else tolerated) * len(self), _FEW_IMAGES)
        if count > most or (tolerated is None and unmounted > _FEW_IMAGES):
            raise MissingData(f"{problem}; restore those, or take their images out")
        self.gaps = [*self.gaps, *sorted(map(str, lost))]
        self.notices = [*self.notices, f"{problem}; they count as unreadable"]

    def _loses_others(self, index: int, outage: LostFolder) -> bool:
        """A folder that went with its only image is one bad image."""
        if outage.is_behind_link:
            others = {index - 1, (index + 1) % len(self), *spread(len(self), _LINKS_COMPARED)} - {index, -1}
            lost, targets = os.path.realpath(outage.folder), (os.path.realpath(self.locate(one)) for one in others)
            return self.knows_links or any(target.startswith(f"{lost}/") for target in targets)
        root = self.root.absolute()
        if root.is_relative_to(outage.folder):
            return True
        starts = [outage.folder, *([outage.folder.relative_to(root)] if outage.folder.is_relative_to(root) else [])]
        return sum(self._keys.count_starting(f"{start}/") for start in starts) != 1
