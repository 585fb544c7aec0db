"""A checkpoint: named tensors written by torch.distributed.checkpoint, and a manifest that says what they are."""

import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from dinotrain.config.fields import from_dict
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.distributed import barrier, is_main
from dinotrain.errors import UserError
from dinotrain.runs.files import fresh_staging_folder, publish_folder, read_manifest, staging_path, write_manifest

FORMAT = 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int  # steps done
    config: Config
    images: int
    data_fingerprint: str
    frozen_teacher: NetworkSpec | None = None

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        stored = read_manifest(path / MANIFEST, FORMAT)
        frozen = stored["frozen_teacher"] and from_dict(NetworkSpec, stored["frozen_teacher"])
        config = from_dict(Config, stored["config"])
        return cls(path, stored["step"], config, stored["images"], stored["data_fingerprint"], frozen)

    def save(self, tensors: dict[str, Tensor]) -> None:
        """Every rank calls it. The folder gets its name only once it is whole."""
        if is_main():
            fresh_staging_folder(self.path)
        barrier()
        try:
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(staging_path(self.path)))
        except dcp.CheckpointException as error:
            raise UserError(f"cannot write {self.path}: {_first_cause(error)}") from error
        if is_main():
            content = {key: value for key, value in asdict(self).items() if key != "path"}
            write_manifest(staging_path(self.path) / MANIFEST, FORMAT, content)
            publish_folder(self.path)
        barrier()

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        """Fill `tensors`, sharded in any way or not at all, with the stored ones of the same names."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, storage_reader=dcp.FileSystemReader(self.path), no_dist=True)
        except dcp.CheckpointException as error:  # not an Exception
            raise UserError(f"cannot load {self.path}: {_first_cause(error)}") from error


def _first_cause(error: dcp.CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).partition("\n")[0] or type(cause).__name__
