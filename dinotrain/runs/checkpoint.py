"""A checkpoint: named tensors written by torch.distributed.checkpoint, and a manifest that says what they are."""

import errno
import functools
import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from dinotrain.config.fields import from_dict
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.distributed import on_all_ranks, on_main_rank, rank_count, rank_number
from dinotrain.errors import UserError
from dinotrain.runs.files import (
    fresh_staging_folder,
    publish_folder,
    read_manifest,
    remove_folder,
    staging_path,
    write_manifest,
)
from dinotrain.runs.folder import CHECKPOINT_FILES
from dinotrain.runs.history import Change, Origin, Position
from dinotrain.runs.index import INDEX, Reader, Writer, data_files, read_index

FORMAT = 1
MANIFEST = "checkpoint.json"
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT)


class DamagedCheckpoint(UserError):
    """Its bytes are not those that were written. A file that cannot be read just now is an OSError instead."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int  # steps done
    config: Config
    images: int
    data_fingerprint: str
    frozen_teacher: NetworkSpec | None = None
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 by file; known once it is saved
    lineage: list[Origin] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    data_contents: str | None = None  # a digest of samples of the images' bytes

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
        return replace(saved, data_contents=stored.get("data_contents"))

    @contextmanager
    def pinned(self) -> Iterator["Checkpoint"]:
        """The same checkpoint with its files held open, so that a live run may prune it meanwhile."""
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
        """Every rank calls it. The folder gets its name only once it is whole."""
        staging = on_main_rank(self._make_room, group)
        try:
            on_main_rank(lambda: fresh_staging_folder(self.path), group)
            # Copying ahead would make this thread open a context on GPU 0, on every rank.
            dcp.save(tensors, storage_writer=Writer(staging, per_thread_copy_ahead=0), process_group=group)
            # A rank reads back the file that it wrote, which its node still has in memory.
            # The index that torch 2.11 returns does not name the files.
            own = [path.name for path in staging.glob(f"__{rank_number()}_*")]
            parts = on_all_ranks(lambda: _checksums(staging, own if rank_number() else [*own, INDEX]), group)
            on_main_rank(lambda: self._publish({name: value for part in parts for name, value in part.items()}), group)
        except (dcp.CheckpointException, OSError) as error:  # all ranks get it; the former is not an Exception
            if rank_number() == 0:
                shutil.rmtree(staging, ignore_errors=True)
            raise _failure(f"cannot write {self.path}", error, ". Earlier checkpoints are intact") from error

    def verify(self, together: bool = False) -> None:
        """Raises DamagedCheckpoint. With `together`, every rank calls it and they share out the files."""

        def check(names: list[str]) -> None:
            for name in names:
                if Path(name).name != name or not (self.path / name).is_file():
                    raise DamagedCheckpoint(f"{self.path} is damaged: {name} is missing")
                if _checksums(self.path, [name])[name] != self.checksums[name]:
                    raise DamagedCheckpoint(f"{self.path} is damaged: {name} is cut short or altered")

        if together:
            on_all_ranks(lambda: check(sorted(self.checksums)[rank_number() :: rank_count()]))
        else:
            check(sorted(self.checksums))

    def load_into(self, tensors: dict[str, Tensor], exactly: bool = False) -> None:
        """Fill `tensors`, sharded in any way or not at all. With `exactly`, it must hold no others."""
        index = self._index
        stored = index.state_dict_metadata.keys()
        if missing := tensors.keys() - stored:
            raise UserError(f"{self.path} lacks {_some(missing)}, which these settings need")
        if exactly and (unused := stored - tensors.keys()):
            raise UserError(f"{self.path} holds {_some(unused)}, for which these settings have no place")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, storage_reader=Reader(self.path, index), no_dist=True)
        except dcp.CheckpointException as error:
            raise _failure(f"cannot load {self.path}", error) from error

    @functools.cached_property
    def _index(self) -> dcp.Metadata:
        """Read once, because an export loads tensor after tensor and that of 256 ranks takes seconds."""
        try:
            index = read_index(self.path)
            if unlisted := data_files(index) - set(self.checksums):
                raise ValueError(f"it points to {min(unlisted)}, which is not part of the checkpoint")
        except Exception as error:  # a pickle can fail in any way
            raise _failure(f"cannot load {self.path / INDEX}", error) from error
        return index

    def _make_room(self) -> Path:
        """Its name is taken where a student had saved a step that the others had not."""
        if os.path.lexists(self.path):
            remove_folder(self.path, CHECKPOINT_FILES)
        return staging_path(self.path)

    def _publish(self, checksums: dict[str, str]) -> None:
        content = {key: value for key, value in asdict(self).items() if key != "path"} | {"checksums": checksums}
        own_checksum = manifest_checksum({"format": FORMAT, **content})
        write_manifest(staging_path(self.path) / MANIFEST, FORMAT, content | {"checksum": own_checksum})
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


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    checksums = {}
    for name in names:
        with (folder / name).open("rb") as file:
            checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _some(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")


def _failure(what: str, error: BaseException, comfort: str = "") -> Exception:
    """An OSError where the storage may recover, so that the job is requeued."""
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    kind = OSError if isinstance(error, OSError) and error.errno not in _LASTING else UserError
    cause = str(error).partition("\n")[0] or type(error).__name__
    return kind(f"{what}: {cause}{comfort}")
