"""Writes checkpoints while training goes on. Training pauses only for a copy to the host's memory."""

import shutil
import threading
from types import TracebackType

import torch
from torch import Tensor
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from dinotrain.config.schema.operation import CheckpointConfig
from dinotrain.distributed.calls import on_main_rank, on_main_rank_patiently
from dinotrain.distributed.ranks import background_group
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import url_of
from dinotrain.runs.uploads import Uploads


class Saver:
    """Every rank makes one. At most one save is under way, and leaving the `with` block waits for it."""

    def __init__(
        self, folder: RunFolder, settings: CheckpointConfig, device: torch.device, uploads: Uploads | None = None
    ) -> None:
        self.folder, self.settings, self._uploads = folder, settings, uploads
        self._group = background_group()
        self._stager = BlockingAsyncStager(cache_staged_state_dict=device.type == "cuda")  # pinned, and made once
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.wait()
        elif isinstance(error, Exception) and self._thread:  # but not after a second Ctrl-C
            self._thread.join()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def save(self, checkpoint: Checkpoint, tensors: dict[str, Tensor], blocking: bool = False) -> None:
        self.wait()
        if blocking or not self.settings.background:
            self._write(checkpoint, tensors)
            return
        if (self._stager.state_dict_cache or tensors).keys() != tensors.keys():  # a Gram teacher has joined
            self._stager.state_dict_cache = None
        copies = self._stager.stage(tensors)
        self._thread = threading.Thread(target=self._write_or_keep_error, args=(checkpoint, copies), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Raises what the last save raised."""
        if self._thread:
            self._thread.join()
        if self._error:
            raise self._error

    def share(self) -> None:
        """Every rank calls it, and can then read whatever any has saved."""
        self.wait()
        if self._uploads and url_of(self.folder.path):
            on_main_rank_patiently(self._uploads.wait)

    def _write(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
        checkpoint.save(tensors, self._group)
        pruned = on_main_rank(lambda: self.folder.prune(self.settings), self._group)
        for step in pruned if url_of(self.folder.path) else ():  # from the other disks too
            shutil.rmtree(self.folder.checkpoint_path(step), ignore_errors=True)

    def _write_or_keep_error(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
        try:
            self._write(checkpoint, tensors)
        except Exception as error:
            self._error = error
