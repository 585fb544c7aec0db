"""A source whose images are separate local files."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dinotrain.data.local_files import MissingFile, MissingFolder, folders_behind, read_file
from dinotrain.data.metadata.columns import number_classes
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.data.sources.keys import Names
from dinotrain.data.sources.missing_files import MissingAtStart, OutageRule, check_missing_folders
from dinotrain.errors import UnreadableImage

_LINKS_FOLLOWED = 1000


class FileSource(Source):
    has_files = True

    def __init__(self, root: Path, keys: Sequence[str], class_names: Sequence[str]) -> None:
        """`keys` are absolute paths, or paths relative to `root`. `class_names` has each image's class."""
        self.root = root
        self._keys = Names(keys)
        self.classes, self._labels = number_classes(class_names)
        self.fingerprint = hashlib.sha256(self._keys.joined).hexdigest()
        self.outage_rule = OutageRule(root, self._keys)

    @classmethod
    def of_folder(cls, root: Path, keys: Sequence[str]) -> "FileSource":
        """Keeps the order of `keys`. The first folder of a path is the image's class."""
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
        return folders_behind(self.root, [self.locate(index) for index in evenly_spaced(len(self), _LINKS_FOLLOWED)])

    def file(self, index: int) -> str:
        return self.locate(index)

    def fetch(self, index: int) -> bytes:
        path = self.locate(index)
        try:
            return read_file(path)
        except MissingFile:
            self.outage_rule.check_missing_file(path)
            raise
        except MissingFolder as error:
            neighbours = [self.locate(other) for other in (index - 1, index + 1) if 0 <= other < len(self)]
            if self.outage_rule.is_outage(path, error, neighbours):
                raise
            raise UnreadableImage(f"{error.folder} is missing or empty") from error

    def note_dangling_links(self, keys: Iterable[str], given: str, max_missing_share: float | None) -> None:
        """For a folder that was just listed: `keys` are all of its images that are dangling links."""
        self._note_missing(MissingAtStart.of_links(self.root, keys), given, max_missing_share)

    def note_missing_folders(self, given: str, max_missing_share: float | None) -> None:
        """For a list that was just read: checks the folders that it names."""
        self._note_missing(MissingAtStart.of_list(self.root, self._keys), given, max_missing_share)

    def _note_missing(self, missing: MissingAtStart, given: str, max_missing_share: float | None) -> None:
        self.outage_rule.at_start = missing
        if missing.images_by_folder:
            notice = check_missing_folders(missing.images_by_folder, len(self), given, max_missing_share)
            self.notices = [*self.notices, notice]
            self.gaps = [*self.gaps, *sorted(map(str, missing.images_by_folder))]
