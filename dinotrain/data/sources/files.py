"""Images that are files of their own."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from dinotrain.data.formats import UnreadableImage, check_file_size
from dinotrain.data.sources.base import Names, Source, number_classes


class FileSource(Source):
    def __init__(self, root: Path, keys: Sequence[str], class_names: Sequence[str]) -> None:
        """`keys` are absolute paths, or relative to `root`."""
        self.root, self._keys = root, Names(keys)
        self.classes, self._labels = number_classes(class_names)
        self.fingerprint = hashlib.sha256(self._keys.joined).hexdigest()

    @classmethod
    def of_folder(cls, root: Path, keys: Sequence[str]) -> "FileSource":
        """In the order of their paths. The first folder of a path is its class."""
        keys = sorted(keys)
        return cls(root, keys, [key.partition("/")[0] if "/" in key else "" for key in keys])

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> str:
        return self._keys[index]

    def label(self, index: int) -> int:
        return int(self._labels[index])

    def labelling(self) -> str:
        return hashlib.sha256(super().labelling().encode() + self._labels.tobytes()).hexdigest()

    def locate(self, index: int) -> str:
        return os.path.join(self.root, self._keys[index])  # noqa: PTH118 (pathlib interns every name that it sees)

    def fetch(self, index: int) -> bytes:
        try:
            with open(self.locate(index), "rb", buffering=0) as file:  # noqa: PTH123
                check_file_size(os.fstat(file.fileno()).st_size)
                return file.readall()
        # Any other error is the storage's, and a stand-in would make the run depend on it.
        except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise UnreadableImage(error.strerror) from error
