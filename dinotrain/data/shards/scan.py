"""Reads one tar from start to end, and finds its images and their labels. It unpacks and unpickles nothing."""

import itertools
import tarfile
import zlib
from collections.abc import Iterable
from typing import IO, NamedTuple

from dinotrain.data.file_types import FIRST_SUFFIXES, MAX_FILE_BYTES, is_image, is_stray
from dinotrain.data.shards.samples import FOLDER_MARK, File, Label, choose_by_first_rules, choose_images, read_label
from dinotrain.errors import UserError
from dinotrain.utils.storage import Store

_MAX_SIDECAR_BYTES = 1 << 20
_PIECE = 1 << 20


class Member(NamedTuple):
    key: str
    offset: int
    size: int
    checksum: int
    class_name: str = ""  # or, after FOLDER_MARK, the folder that it lies in
    notice: str = ""


def scan(store: Store, name: str, size: int) -> list[Member]:
    return scan_by_both_rules(store, name, size)[0]


def scan_by_both_rules(store: Store, name: str, size: int) -> tuple[list[Member], list[Member]]:
    """Its images, and those that the first release took for them."""
    with store.open(name, size) as file:
        try:
            files, notices = _read(file)
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"the shard {store.locate(name)} is damaged or cut short: {error}") from error
    images, departures = choose_images(files)
    notice, has_labels = "\n".join(sorted({*notices, *departures.values()})), any(label for _, label in images)

    def member(file: File, label: Label | None) -> Member:
        folder = FOLDER_MARK + file.key.rpartition("/")[0] if "/" in file.key and not has_labels else ""
        key, class_name = (label.key or file.key, label.class_name) if label else (file.key, folder)
        return Member(key, file.offset, file.size, file.checksum, class_name, notice)

    labels = {(file.key, file.offset): label for file, label in images}
    first = [member(file, labels.get((file.key, file.offset))) for file in choose_by_first_rules(files)]
    return [member(*image) for image in images], first


def _read(file: IO[bytes]) -> tuple[list[File], set[str]]:
    files, images, notices = list[File](), dict[str, File](), set[str]()
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while (entry := tar.next()) is not None:
            tar.members.clear()  # type: ignore[attr-defined]
            key = _key(entry.name)
            if any(map(is_stray, parts := key.split("/"))):
                if entry.isfile() and is_image(key) and not parts[-1].startswith("._"):
                    notices.add("hidden images are left out")
                continue
            found, suffix = File(key, entry.name, len(files)), key.rpartition(".")[2].lower()
            if is_image(key, FIRST_SUFFIXES) and (entry.issym() or entry.issparse()):
                raise tarfile.TarError(f"{key} is a link or a sparse file, not an image; make it with `tar -h`")
            if is_image(key) and (entry.issym() or entry.issparse()):  # the first release took such a shard
                notices.add("images that are links or sparse files are left out; `tar -h` avoids that")
            elif is_image(key) and entry.islnk() and (target := images.get(_key(entry.linkname))):
                notices.add("hard links count as images, though the webdataset library skips them")
                files.append(target._replace(key=key, name=entry.name, place=len(files)))
            elif is_image(key) and entry.isfile():
                size = min(entry.size, MAX_FILE_BYTES + 1)  # enough to be refused, and it fits a record
                checksum = _checksum(file, entry.offset_data, size)
                images[key] = found._replace(offset=entry.offset_data, size=size, checksum=checksum)
                files.append(images[key])
            elif suffix in ("cls", "json") and entry.isfile() and entry.size <= _MAX_SIDECAR_BYTES:
                file.seek(entry.offset_data)
                files.append(found._replace(is_sidecar=True, label=read_label(suffix, file.read(entry.size))))
            elif entry.isfile():
                files.append(found)
        _check_end(file, tar.offset)
    return files, notices


def _key(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def _checksum(file: IO[bytes], start: int, size: int) -> int:
    file.seek(start)
    checksum = 0
    for done in range(0, size, _PIECE):
        checksum = zlib.crc32(file.read(min(_PIECE, size - done)), checksum)
    return checksum


def _check_end(file: IO[bytes], offset: int) -> None:
    """`tarfile` takes a cut or a broken header for the end. A real end is zeros, and nothing else."""
    file.seek(offset)
    zeros = 0
    while piece := file.read(_PIECE):
        if piece.count(0) < len(piece):
            raise tarfile.TarError(f"there is no sound header at byte {offset:,}")
        zeros += len(piece)
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.TarError(f"it has no end mark at byte {offset:,}")


def wrapper(folders: Iterable[str]) -> str:
    """The leading folders that all share and that still leave each a folder of its own, such as `train/`."""
    levels = list(zip(*(folder.split("/") for folder in folders), strict=False))[:-1]
    return "".join(names[0] + "/" for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
