"""Reads one tar from start to end, and finds its images and their labels. Nothing is unpacked or unpickled."""

import tarfile
import zlib
from collections.abc import Iterable
from typing import IO, NamedTuple

from dinotrain.data.file_types import FIRST_SUFFIXES, MAX_FILE_BYTES, is_image, is_stray
from dinotrain.data.shards.samples import Label, LabelledImage, TarEntry, choose_images, read_label
from dinotrain.errors import UserError
from dinotrain.utils.storage import Store

FOLDER_MARK = "\0"  # starts a class name that is really the image's folder
_MAX_SIDECAR_BYTES = 1 << 20
_READ_BYTES = 1 << 20


class Member(NamedTuple):
    """An image in a shard, with all that the index stores about it."""

    key: str
    offset: int
    size: int
    checksum: int
    class_name: str = ""  # or FOLDER_MARK and the image's folder, if the shard has no labels
    notice: str = ""


class TarContents(NamedTuple):
    entries: list[TarEntry]
    images: list[LabelledImage]  # the entries that count as images
    has_labels: bool
    notice: str  # a line for each way in which the choice departs from the webdataset library's

    def members(self) -> list[Member]:
        return [self.member(entry, label) for entry, label in self.images]

    def member(self, entry: TarEntry, label: Label | None) -> Member:
        key = entry.key
        class_name = ""
        if label:
            key = label.key or entry.key
            class_name = label.class_name
        elif "/" in key and not self.has_labels:
            class_name = FOLDER_MARK + key.rpartition("/")[0]
        return Member(key, entry.offset, entry.size, entry.checksum, class_name, self.notice)


def scan(store: Store, name: str, size: int) -> list[Member]:
    """The images of the shard `name`, which has `size` bytes."""
    return read_tar(store, name, size).members()


def read_tar(store: Store, name: str, size: int) -> TarContents:
    with store.open(name, size) as file:
        reader = _EntryReader(file)
        try:
            reader.read_all()
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"the shard {store.locate(name)} is damaged or cut short: {error}") from error
    images, departures = choose_images(reader.entries)
    notices = sorted({*reader.notices, *departures.values()})
    has_labels = any(image.label for image in images)
    return TarContents(reader.entries, images, has_labels, "\n".join(notices))


class _EntryReader:
    """Collects a tar's files, with the checksums of the images and the labels in the sidecars."""

    def __init__(self, file: IO[bytes]) -> None:
        self.entries: list[TarEntry] = []
        self.notices: set[str] = set()
        self._file = file
        self._images: dict[str, TarEntry] = {}  # by key, as targets of hard links

    def read_all(self) -> None:
        with tarfile.open(fileobj=self._file, mode="r:") as tar:
            while (header := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header in memory
                self._add(header)
            _check_end(self._file, tar.offset)

    def _add(self, header: tarfile.TarInfo) -> None:
        entry = TarEntry(_normalise(header.name), header.name, len(self.entries))
        parts = entry.key.split("/")
        if any(map(is_stray, parts)):
            is_resource_fork = parts[-1].startswith("._")  # macOS adds one for each file
            if header.isfile() and is_image(entry.key) and not is_resource_fork:
                self.notices.add("hidden images are left out")
        elif is_image(entry.key):
            self._add_image(header, entry)
        elif header.isfile():
            suffix = entry.key.rpartition(".")[2].lower()
            if suffix in ("cls", "json") and header.size <= _MAX_SIDECAR_BYTES:
                self._file.seek(header.offset_data)
                entry = entry._replace(is_sidecar=True, label=read_label(suffix, self._file.read(header.size)))
            self.entries.append(entry)

    def _add_image(self, header: tarfile.TarInfo, entry: TarEntry) -> None:
        if header.issym() or header.issparse():
            if is_image(entry.key, FIRST_SUFFIXES):
                raise tarfile.TarError(f"{entry.key} is a link or a sparse file, not an image; make it with `tar -h`")
            # The first release accepted links with other suffixes, so such shards must still open.
            self.notices.add("images that are links or sparse files are left out; `tar -h` avoids that")
        elif header.islnk():
            target = self._images.get(_normalise(header.linkname))
            if target:
                self.notices.add("hard links count as images, though the webdataset library skips them")
                self.entries.append(entry._replace(offset=target.offset, size=target.size, checksum=target.checksum))
        elif header.isfile():
            size = min(header.size, MAX_FILE_BYTES + 1)  # large enough to be refused, and small enough for a record
            checksum = _checksum(self._file, header.offset_data, size)
            entry = entry._replace(offset=header.offset_data, size=size, checksum=checksum)
            self._images[entry.key] = entry
            self.entries.append(entry)


def _normalise(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def _checksum(file: IO[bytes], start: int, size: int) -> int:
    file.seek(start)
    checksum = 0
    for done in range(0, size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, size - done)), checksum)
    return checksum


def _check_end(file: IO[bytes], offset: int) -> None:
    """`tarfile` takes a cut or a broken header for the end. A real end is followed by nothing but zeros."""
    file.seek(offset)
    zeros = 0
    while piece := file.read(_READ_BYTES):
        if piece.count(0) < len(piece):
            raise tarfile.TarError(f"there is no valid header at byte {offset:,}")
        zeros += len(piece)
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.TarError(f"it has no end mark at byte {offset:,}")


def common_wrapper(folders: Iterable[str]) -> str:
    """The leading path that all `folders` share, such as `train/`. Each keeps at least its last part."""
    levels = list(zip(*(folder.split("/") for folder in folders), strict=False))
    wrapper = ""
    for names in levels[:-1]:
        if len(set(names)) > 1:
            break
        wrapper += names[0] + "/"
    return wrapper
