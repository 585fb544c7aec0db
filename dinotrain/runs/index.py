"""The index of torch.distributed.checkpoint is a pickle. This reads it without running anything that it names."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, Metadata, TensorStorageMetadata

from dinotrain.errors import os_error_behind

INDEX = ".metadata"
_RECORDS = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
    *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
)
_HARMLESS = {
    *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}


class _RecordsOnly(pickle.Unpickler):
    # Not on the list: the record of a stored Python object, which PyTorch would go on to unpickle in full.
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _HARMLESS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no checkpoint may run code")
        return super().find_class(module, name)


def read_index(folder: Path) -> Metadata:
    with (folder / INDEX).open("rb") as file:
        index = _RecordsOnly(file).load()
    if not all(type(entry) is TensorStorageMetadata for entry in index.state_dict_metadata.values()):
        raise pickle.UnpicklingError("it lists something that is not a tensor")
    return index


def data_files(index: Metadata) -> set[str]:
    return {place.relative_path for place in index.storage_data.values()}


class Reader(FileSystemReader):
    """Takes the index as read above. The tensors themselves are loaded with `weights_only`."""

    def __init__(self, folder: Path, index: Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Metadata:
        return self._index


class Writer(FileSystemWriter):
    def write_data(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().write_data(*arguments, **keywords)
        except RuntimeError as error:  # its cause would not survive the way to the other ranks
            raise os_error_behind(error) or error from None

    def storage_meta(self) -> None:
        """None, so that a checkpoint does not give away the path that it was written to."""
