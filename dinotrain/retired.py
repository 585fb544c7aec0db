"""Functions and classes of release 0.1 that have no successor of the same form. Only `compat.py` leads here."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, Metadata, TensorStorageMetadata

from dinotrain.distributed import all_gather, group_rank
from dinotrain.objectives.losses import koleo_loss
from dinotrain.runs.index import INDEX, load_metadata


def read_index(folder: Path) -> Metadata:
    with (folder / INDEX).open("rb") as file:
        index: Metadata = load_metadata(file)
    # PyTorch would go on to unpickle anything else in full.
    if not all(type(entry) is TensorStorageMetadata for entry in index.state_dict_metadata.values()):
        raise pickle.UnpicklingError("it lists something that is not a tensor")
    return index


def data_files(index: Metadata) -> set[str]:
    return {place.relative_path for place in index.storage_data.values()}


class Reader(FileSystemReader):
    """Takes the index from `read_index`. The tensors themselves are loaded with `weights_only`."""

    def __init__(self, folder: Path, index: Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Metadata:
        return self._index


class Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """None, so that a checkpoint does not give away the path that it was written to."""


def grouped_koleo_loss(cls: Tensor, ranks: int) -> Tensor:
    """The group is the `cls` of so many neighbouring ranks. Each works out the whole term, with its own rows live."""
    if ranks == 1:
        return koleo_loss(cls)
    place = group_rank() % ranks
    group = list(all_gather(cls.detach()[None])[group_rank() - place :][:ranks])
    term = koleo_loss(torch.cat([*group[:place], cls, *group[place + 1 :]], dim=1))
    return term + (ranks - 1) * (term - term.detach())  # gradients are averaged over ranks, and these must add up
