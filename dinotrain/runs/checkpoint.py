"""A checkpoint: named tensors in the format of torch.distributed.checkpoint, and a manifest that describes the run."""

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
from dinotrain.runs.index import INDEX, TABLE, CheckpointIndex
from dinotrain.runs.remote import store_of, url_of
from dinotrain.runs.tensor_shards import Written, index_of, read_shards, write_all_shards, write_shard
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
_CONCURRENT_REMOTE_READS = 8
_PERMANENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT)


class DamagedCheckpoint(UserError):
    """A checkpoint's bytes differ from those that were written. A storage outage raises an OSError instead."""


@dataclass(frozen=True)
class Checkpoint:
    """The manifest of a checkpoint, with the methods that save and load its tensors."""

    path: Path
    step: int  # the number of steps done
    config: Config
    images: int
    data_fingerprint: str  # empty for an imported run, which adopts the dataset of its first resume
    frozen_teacher: NetworkSpec | None = None
    checksums: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file; empty until it is saved
    lineage: list[Origin] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    data_contents: str | None = None  # older releases stored this in place of `data_identity`
    data_identity: dict[str, Any] | None = None  # see `dinotrain.data.identity`

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Reads and checks the manifest. `verify` checks the other files."""
        _check_manifest(path)
        stored = read_manifest(path / MANIFEST, FORMAT)
        frozen_teacher = stored["frozen_teacher"]
        return cls(
            path=path,
            step=stored["step"],
            config=from_dict(Config, stored["config"]),
            images=stored["images"],
            data_fingerprint=stored["data_fingerprint"],
            frozen_teacher=from_dict(NetworkSpec, frozen_teacher) if frozen_teacher else None,
            checksums=stored["checksums"],
            lineage=[Origin(*fields) for fields in stored.get("lineage", [])],
            changes=[Change(*fields) for fields in stored.get("changes", [])],
            positions=[Position(*fields) for fields in stored.get("positions", [])],
            data_contents=stored.get("data_contents"),
            data_identity=stored.get("data_identity"),
        )

    @contextmanager
    def pinned(self) -> Iterator["Checkpoint"]:
        """Yields this checkpoint with its files held open, so that it stays readable if a live run prunes it."""
        if url_of(self.path):
            yield self
            return
        with ExitStack() as stack:
            links = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for name in self.checksums:
                if _is_plain_name(name) and (self.path / name).exists():
                    file = stack.enter_context((self.path / name).open("rb"))
                    (links / name).symlink_to(f"/proc/self/fd/{file.fileno()}")
            try:
                yield replace(self, path=links)
            except UserError as error:
                # The message must name the real checkpoint, and not the temporary folder of links.
                raise UserError(str(error).replace(str(links), str(self.path))) from error

    def save(self, tensors: dict[str, Tensor], group: dist.ProcessGroup | None = None) -> None:
        """Writes the checkpoint. Every rank must call this.

        A local checkpoint is written to a staging folder, which is renamed when it is complete. The checkpoint of a
        remote run is written in place, and `Uploads` makes it appear in the bucket only when it is complete.
        """
        is_remote = url_of(self.path) is not None
        folder = self.path if is_remote else on_main_rank(self._remove_existing, group)

        def write() -> Written:
            if is_remote:  # the ranks need not share a disk
                folder.mkdir(parents=True, exist_ok=True)
            return write_shard(folder, tensors, group_rank())

        try:
            if not is_remote:
                on_main_rank(lambda: fresh_staging_folder(self.path), group)
            parts = on_all_ranks(write, group)
            on_main_rank(lambda: self.publish(folder, tensors, parts), group)
        except OSError as error:  # the error of any rank is raised on all ranks
            if group_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
            raise _storage_error(f"cannot write {self.path}", error, ". Earlier checkpoints are intact") from error

    def save_one_by_one(self, shapes: Mapping[str, Sequence[int]], get: Callable[[str], Tensor]) -> None:
        """Writes the checkpoint from a single process, which holds only one tensor at a time."""
        fresh_staging_folder(self.path)
        folder = staging_path(self.path)
        parts = write_all_shards(folder, shapes, get)
        placeholders = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        self.publish(folder, placeholders, parts)

    def publish(self, folder: Path, tensors: dict[str, Tensor], parts: list[Written]) -> None:
        """Adds the index and the manifest to the shard files in `folder`, and gives the folder its final name."""
        checksums = {part.file: part.checksum for part in parts}
        for name, data in index_of(tensors, parts).serialised().items():
            checksums[name] = hashlib.sha256(data).hexdigest()
            with replacing(folder / name) as file:
                file.write(data)
        content = asdict(self)
        del content["path"]
        content["checksums"] = checksums
        content["checksum"] = manifest_checksum({"format": FORMAT, **content})
        write_manifest(folder / MANIFEST, FORMAT, content)
        if folder != self.path:
            publish_folder(self.path)

    def verify(self, together: bool = False) -> None:
        """Raises DamagedCheckpoint unless each file matches its checksum.

        With `together`, every rank must call this, and the ranks divide the files among themselves.
        """
        names = sorted(self.checksums)
        if together:
            on_all_ranks(lambda: self._verify_files(names[group_rank() :: group_world_size()]))
        else:
            self._verify_files(names)

    def load_into(
        self, tensors: dict[str, Tensor], exactly: bool = False, but: Callable[[str], bool] = lambda name: False
    ) -> None:
        """Fills `tensors` in place. They may be sharded differently from the stored tensors, or not at all.

        With `exactly`, a stored tensor that is not in `tensors` is an error, unless `but` is true for its name.
        """
        stored = self.index.shapes.keys()
        if missing := tensors.keys() - stored:
            raise UserError(f"{self.path} lacks {_summarise(missing)}, which these settings need")
        if exactly:
            unused = {name for name in stored - tensors.keys() if not but(name)}
            if unused:
                raise UserError(f"{self.path} holds {_summarise(unused)}, for which these settings have no place")
        concurrent_reads = _CONCURRENT_REMOTE_READS if url_of(self.path) else 1
        try:
            read_shards(self.index, tensors, self._read_range, concurrent_reads)
        except Exception as error:  # a file from elsewhere can make `torch.load` fail in any way
            if is_out_of_memory(error):
                raise
            raise _storage_error(f"cannot load {self.path}", error) from error

    @functools.cached_property
    def index(self) -> CheckpointIndex:
        """Says where each tensor is stored. Older checkpoints lack the fast table, and have only the pickle."""
        has_table = TABLE in self.checksums
        name = TABLE if has_table else INDEX
        try:
            with self._open_file(name) as file:
                data = file.read()
            index = CheckpointIndex.from_table(data) if has_table else CheckpointIndex.from_pickle(data)
            if unlisted := set(index.files) - set(self.checksums):
                raise ValueError(f"it points to {min(unlisted)}, which is not part of the checkpoint")
        except Exception as error:  # a pickle can fail in any way
            raise _storage_error(f"cannot load {self.path / name}", error) from error
        return index

    def _verify_files(self, names: list[str]) -> None:
        for name in names:
            try:
                with self._open_file(name) as file:
                    checksum = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            except (FileNotFoundError, IsADirectoryError) as error:
                raise DamagedCheckpoint(f"{self.path} is damaged: {name} is missing") from error
            if checksum != self.checksums[name]:
                raise DamagedCheckpoint(f"{self.path} is damaged: {name} is cut short or altered")

    def _open_file(self, name: str) -> IO[bytes]:
        if not _is_plain_name(name):
            raise FileNotFoundError(name)
        if url_of(self.path):
            store = store_of(self.path)
            return store.open(name, store.size(name))
        return (self.path / name).open("rb")

    def _read_range(self, name: str, offset: int, length: int) -> bytes:
        if url_of(self.path):
            return store_of(self.path).read(name, offset, length)
        with self._open_file(name) as file:
            file.seek(offset)
            return file.read(length)

    def _remove_existing(self) -> Path:
        """Frees the checkpoint's name, and returns its staging path.

        The name is taken if this student saved a step that the other students did not, and has now repeated that step.
        """
        if os.path.lexists(self.path):
            remove_folder(self.path, CHECKPOINT_FILES)
        return staging_path(self.path)


def manifest_checksum(manifest: dict[str, Any]) -> str:
    """Later formats must keep this formula. Otherwise older releases would set their checkpoints aside as damaged."""
    covered = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def _check_manifest(folder: Path) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_valid = manifest["checksum"] == manifest_checksum(manifest)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        is_valid = False
    if not is_valid:
        raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} is missing, cut short or altered")


def _is_plain_name(name: str) -> bool:
    """A manifest must not point to files outside its folder."""
    return Path(name).name == name


def _summarise(tensor_names: set[str]) -> str:
    first = min(tensor_names)
    if len(tensor_names) == 1:
        return first
    return f"{first} and {len(tensor_names) - 1} more tensors"


def _storage_error(what: str, error: BaseException, remark: str = "") -> Exception:
    """An OSError if the storage may recover, so that the job is requeued. Otherwise a UserError, which ends the job."""
    cause = str(error).partition("\n")[0] or type(error).__name__
    message = f"{what}: {cause}{remark}"
    if isinstance(error, OSError) and error.errno not in _PERMANENT_ERRORS:
        return OSError(message)
    return UserError(message)
