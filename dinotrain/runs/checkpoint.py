"""A checkpoint: named tensors in torch.distributed.checkpoint's format, and a manifest that says what they are."""

import errno
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from dinotrain.config.fields import from_dict
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.ranks import group_rank, group_world_size
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.runs.folder import CHECKPOINT_FILES
from dinotrain.runs.history import Change, Origin, Position
from dinotrain.runs.index import INDEX, TABLE, Index
from dinotrain.runs.remote import store_of, url_of
from dinotrain.runs.shards import Written, index_of, read_shards, write_pieces, write_shard
from dinotrain.utils.files import (
    fresh_staging_folder,
    publish_folder,
    read_manifest,
    remove_folder,
    replacing,
    staging_path,
    write_manifest,
)

FORMAT = 1
MANIFEST = "checkpoint.json"
_REMOTE_READS = 8  # under way at once
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT)


class DamagedCheckpoint(UserError):
    """Its bytes are not those that were written. A file that cannot be read just now is an OSError instead."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int  # steps done
    config: Config
    images: int
    data_fingerprint: str  # empty for an imported run, which takes the images that it is first resumed with
    frozen_teacher: NetworkSpec | None = None
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 by file; known once it is saved
    lineage: list[Origin] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    data_contents: str | None = None  # what older releases stored in place of the next
    data_identity: dict[str, Any] | None = None  # see `data/identity/record.py`

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Checks only the manifest; `verify` checks the rest."""
        _check_manifest(path)
        stored = read_manifest(path / MANIFEST, FORMAT)
        frozen = stored["frozen_teacher"] and from_dict(NetworkSpec, stored["frozen_teacher"])
        data = stored["images"], stored["data_fingerprint"]
        kinds = {"lineage": Origin, "changes": Change, "positions": Position}
        past: Any = ([kind(*one) for one in stored.get(name, [])] for name, kind in kinds.items())
        saved = cls(
            path, stored["step"], from_dict(Config, stored["config"]), *data, frozen, stored["checksums"], *past
        )
        return replace(saved, data_contents=stored.get("data_contents"), data_identity=stored.get("data_identity"))

    @contextmanager
    def pinned(self) -> Iterator["Checkpoint"]:
        """The same checkpoint with its files held open, so that a live run may prune it meanwhile."""
        if url_of(self.path):
            yield self
            return
        with ExitStack() as held:
            links = Path(held.enter_context(tempfile.TemporaryDirectory()))
            for name in (name for name in self.checksums if Path(name).name == name and (self.path / name).exists()):
                file = held.enter_context((self.path / name).open("rb"))
                (links / name).symlink_to(f"/proc/self/fd/{file.fileno()}")
            try:
                yield replace(self, path=links)
            except UserError as error:
                raise UserError(str(error).replace(str(links), str(self.path))) from error

    def save(self, tensors: dict[str, Tensor], group: dist.ProcessGroup | None = None) -> None:
        """Every rank calls it. The folder gets its name only once it is whole; at a URL, `Uploads` sees to that."""
        folder = self.path if url_of(self.path) else on_main_rank(self._make_room, group)

        def write() -> Written:
            if folder == self.path:  # each rank may have a disk of its own
                folder.mkdir(parents=True, exist_ok=True)
            return write_shard(folder, tensors, group_rank())

        try:
            if folder != self.path:
                on_main_rank(lambda: fresh_staging_folder(self.path), group)
            parts = on_all_ranks(write, group)
            on_main_rank(lambda: self.publish(folder, tensors, parts), group)
        except OSError as error:  # all ranks get it
            if group_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
            raise _failure(f"cannot write {self.path}", error, ". Earlier checkpoints are intact") from error

    def save_one_by_one(self, shapes: Mapping[str, Sequence[int]], get: Callable[[str], Tensor]) -> None:
        """In one process, which never holds more than a tensor."""
        fresh_staging_folder(self.path)
        parts = write_pieces(folder := staging_path(self.path), shapes, get)
        self.publish(folder, {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}, parts)

    def verify(self, together: bool = False) -> None:
        """Raises DamagedCheckpoint. With `together`, every rank calls it and they share out the files."""

        def check(names: list[str]) -> None:
            for name in names:
                try:
                    with self._open(name) as file:
                        checksum = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
                except (FileNotFoundError, IsADirectoryError) as error:
                    raise DamagedCheckpoint(f"{self.path} is damaged: {name} is missing") from error
                if checksum != self.checksums[name]:
                    raise DamagedCheckpoint(f"{self.path} is damaged: {name} is cut short or altered")

        if together:
            on_all_ranks(lambda: check(sorted(self.checksums)[group_rank() :: group_world_size()]))
        else:
            check(sorted(self.checksums))

    def load_into(
        self, tensors: dict[str, Tensor], exactly: bool = False, but: Callable[[str], bool] = lambda name: False
    ) -> None:
        """Fill `tensors`, sharded in any way or not at all. With `exactly`, it must hold no others `but` some."""
        stored = self.index.shapes.keys()
        if missing := tensors.keys() - stored:
            raise UserError(f"{self.path} lacks {_some(missing)}, which these settings need")
        if exactly and (unused := {name for name in stored - tensors.keys() if not but(name)}):
            raise UserError(f"{self.path} holds {_some(unused)}, for which these settings have no place")
        try:
            read_shards(self.index, tensors, self._read, _REMOTE_READS if url_of(self.path) else 1)
        except Exception as error:  # a stranger's tensor can fail in any way
            if is_out_of_memory(error):
                raise
            raise _failure(f"cannot load {self.path}", error) from error

    @functools.cached_property
    def index(self) -> Index:
        name, parse = (TABLE, Index.from_table) if TABLE in self.checksums else (INDEX, Index.from_pickle)
        try:
            with self._open(name) as file:
                index = parse(file.read())
            if unlisted := set(index.files) - set(self.checksums):
                raise ValueError(f"it points to {min(unlisted)}, which is not part of the checkpoint")
        except Exception as error:  # a pickle can fail in any way
            raise _failure(f"cannot load {self.path / name}", error) from error
        return index

    def _open(self, name: str) -> IO[bytes]:
        if Path(name).name != name:
            raise FileNotFoundError(name)
        if not url_of(self.path):
            return (self.path / name).open("rb")
        return (store := store_of(self.path)).open(name, store.size(name))

    def _read(self, name: str, offset: int, length: int) -> bytes:
        if url_of(self.path):
            return store_of(self.path).read(name, offset, length)
        with self._open(name) as file:
            file.seek(offset)
            return file.read(length)

    def _make_room(self) -> Path:
        """Its name is taken where a student had saved a step that the others had not."""
        if os.path.lexists(self.path):
            remove_folder(self.path, CHECKPOINT_FILES)
        return staging_path(self.path)

    def publish(self, folder: Path, tensors: dict[str, Tensor], parts: list[Written]) -> None:
        checksums = {part.file: part.checksum for part in parts}
        for name, data in index_of(tensors, parts).serialised().items():
            checksums[name] = hashlib.sha256(data).hexdigest()
            with replacing(folder / name) as file:
                file.write(data)
        content = {key: value for key, value in asdict(self).items() if key != "path"} | {"checksums": checksums}
        own_checksum = manifest_checksum({"format": FORMAT, **content})
        write_manifest(folder / MANIFEST, FORMAT, content | {"checksum": own_checksum})
        if folder != self.path:
            publish_folder(self.path)


def manifest_checksum(manifest: dict[str, Any]) -> str:
    """Later formats must keep this rule, or older code would take them for damaged and set them aside."""
    covered = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def _check_manifest(folder: Path) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_sound = manifest["checksum"] == manifest_checksum(manifest)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} is missing, cut short or altered")


def _some(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")


def _failure(what: str, error: BaseException, comfort: str = "") -> Exception:
    """An OSError where the storage may recover, so that the job is requeued."""
    kind = OSError if isinstance(error, OSError) and error.errno not in _LASTING else UserError
    cause = str(error).partition("\n")[0] or type(error).__name__
    return kind(f"{what}: {cause}{comfort}")
