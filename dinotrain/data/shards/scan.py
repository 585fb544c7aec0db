"""Reads one tar from start to end, and finds its images and their labels. It unpacks and unpickles nothing."""

import itertools
import json
import re
import tarfile
import zlib
from collections.abc import Iterable
from typing import IO, NamedTuple

from dinotrain.data.formats import MAX_FILE_BYTES, SUFFIXES, is_image, is_stray
from dinotrain.data.shards.storage import Store
from dinotrain.errors import UserError

KEY_FIELD, CLASS_FIELD = "source_key", "class_name"  # in the JSON that `pack` writes
FOLDER_MARK = "\0"
_PICTURE_FIELDS, _OTHER_FIELDS = re.compile(r"rgb|image|img|colou?r"), re.compile(r"mask|seg|depth|label|normal|npy$")
_MAX_SIDECAR_BYTES = 1 << 20
_PIECE = 1 << 20


class Member(NamedTuple):
    key: str
    offset: int
    size: int
    checksum: int
    class_name: str = ""  # or, after FOLDER_MARK, the folder that it lies in
    notice: str = ""


class _Sidecar(NamedTuple):
    key: str | None = None
    class_name: str | None = None
    is_final: bool = False


def scan(store: Store, name: str, size: int) -> list[Member]:
    with store.open(name, size) as file:
        try:
            images, sidecars = _read(file)
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"the shard {store.locate(name)} is damaged or cut short: {error}") from error
    if not sidecars:  # as on unpacking, a file that was appended replaces the earlier one of that name
        images = list({image.key: image for image in images}.values())
    described = []
    for image in _one_for_each_sample(images, sidecars):
        folder = FOLDER_MARK + image.key.rpartition("/")[0] if "/" in image.key else ""
        sidecar = sidecars.get(image.key.rpartition(".")[0]) or sidecars.get(_sample(image.key)) or _Sidecar()
        class_name = folder if sidecar.class_name is None else sidecar.class_name
        described.append(image._replace(key=sidecar.key or image.key, class_name=class_name))
    return described


def _read(file: IO[bytes]) -> tuple[list[Member], dict[str, _Sidecar]]:
    images: dict[str, Member] = {}
    ordered: list[Member] = []
    sidecars: dict[str, _Sidecar] = {}
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while (entry := tar.next()) is not None:
            tar.members.clear()  # type: ignore[attr-defined]
            key = _key(entry.name)
            if any(map(is_stray, key.split("/"))):
                continue
            stem, _, suffix = key.rpartition(".")
            if is_image(key) and (entry.issym() or entry.issparse()):
                raise tarfile.TarError(f"{key} is a link or a sparse file, not an image; make it with `tar -h`")
            if is_image(key) and entry.islnk() and _key(entry.linkname) in images:
                ordered.append(images[_key(entry.linkname)]._replace(key=key))
            elif is_image(key) and entry.isfile():
                size = min(entry.size, MAX_FILE_BYTES + 1)  # enough to be refused, and it fits a record
                images[key] = Member(key, entry.offset_data, size, _checksum(file, entry.offset_data, size))
                ordered.append(images[key])
            elif suffix.lower() in ("cls", "json") and entry.isfile() and entry.size <= _MAX_SIDECAR_BYTES:
                file.seek(entry.offset_data)
                sidecars[stem] = _with_field(sidecars.get(stem, _Sidecar()), suffix.lower(), file.read(entry.size))
        _check_end(file, tar.offset)
    return ordered, sidecars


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


def _with_field(known: _Sidecar, suffix: str, data: bytes) -> _Sidecar:
    """The class is the name that `pack` wrote, else the `.cls` file, else the JSON's `label`."""
    if suffix == "cls":
        return known if known.is_final else known._replace(class_name=data.decode("utf-8-sig", "replace").strip())
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return known
    if not isinstance(fields, dict):
        return known
    if isinstance(fields.get(KEY_FIELD), str) and isinstance(fields.get(CLASS_FIELD), str):
        return _Sidecar(fields[KEY_FIELD], fields[CLASS_FIELD], is_final=True)
    if known.class_name is None and isinstance(fields.get("label"), int | str):
        return known._replace(class_name=str(fields["label"]))
    return known


def _sample(key: str) -> str:
    """WebDataset's name for the sample: it ends at the first dot of the file's name."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _one_for_each_sample(images: list[Member], sidecars: dict[str, _Sidecar]) -> list[Member]:
    """`a.jpg` and `a.seg.png` may be one sample's fields, or two photographs.

    They are fields if the sample has a sidecar, or if every sample of the shard has the same ones; but never if they
    are numbered, like `cat.1.jpg` and `cat.2.jpg`.
    """
    groups = [(sample, list(group)) for sample, group in itertools.groupby(images, lambda image: _sample(image.key))]
    names = [[image.key[len(sample) :].lower() for image in group] for sample, group in groups]
    are_alike = len(groups) > 1 and len(set(map(frozenset, names))) == 1

    def rank(field: str) -> tuple[bool, bool, int]:
        suffix = SUFFIXES.index("." + field.rpartition(".")[2])
        return bool(_OTHER_FIELDS.search(field)), not _PICTURE_FIELDS.search(field), suffix

    chosen = []
    for (sample, group), fields in zip(groups, names, strict=True):
        is_numbered = any(character.isdigit() for field in fields for character in field)
        if len(group) == 1 or is_numbered or not (are_alike or sample in sidecars):
            chosen += group
            continue
        best, *others = sorted(fields, key=lambda field: (rank(field), len(field)))
        chosen.append(
            group[fields.index(best)]._replace(notice=f"of a sample, {best} is used and not {', '.join(others)}")
        )
    return chosen


def wrapper(folders: Iterable[str]) -> str:
    """The leading folders that all share and that still leave each a folder of its own, such as `train/`."""
    levels = list(zip(*(folder.split("/") for folder in folders), strict=False))[:-1]
    return "".join(names[0] + "/" for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
