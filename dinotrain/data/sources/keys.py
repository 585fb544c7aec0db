"""The names of images. A key is an image's name within its source, such as `cats/1.jpg` or `a.svs#x0_y224`."""

import os
import re
from collections.abc import Iterable, Iterator

import numpy as np

_BYTES_DECODED_AT_ONCE = 1 << 20
_PLACE_IN_FILE = re.compile(r"#(\d+|x\d+_y\d+)$")


def file_of(key: str) -> str:
    """The key without the slice number or tile position that may follow its file's name."""
    return _PLACE_IN_FILE.sub("", key) if "#" in key else key


class Names:
    """A read-only list of strings, stored as one string of bytes.

    A forked worker that touches the items of a Python list updates their reference counts, which copies their pages.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.joined = os.fsencode("".join(name + "\0" for name in names))
        self._ends = np.flatnonzero(np.frombuffer(self.joined, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return os.fsdecode(self.joined[start : self._ends[index]])

    def __iter__(self) -> Iterator[str]:
        start = 0
        while start < len(self.joined):
            end = self.joined.find(b"\0", start + _BYTES_DECODED_AT_ONCE)
            if end == -1:
                end = len(self.joined) - 1
            yield from os.fsdecode(self.joined[start:end]).split("\0")
            start = end + 1

    def starting_with(self, prefix: str) -> Iterator[str]:
        """The names that start with `prefix`. This searches the bytes, which is much faster than a loop over names."""
        encoded = os.fsencode(prefix)
        if self.joined.startswith(encoded) and len(self):
            yield self[0]
        for match in re.finditer(b"\0(" + re.escape(encoded) + b"[^\0]*)(?=\0)", self.joined):
            yield os.fsdecode(match[1])

    def count_starting(self, prefix: str) -> int:
        """How many of the names start with `prefix`."""
        encoded = os.fsencode(prefix)
        return self.joined.startswith(encoded) + self.joined.count(b"\0" + encoded)
