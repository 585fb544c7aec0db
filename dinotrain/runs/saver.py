"""Writes checkpoints while training goes on. Training pauses only for a copy to the host's memory."""

import threading
from types import TracebackType

import torch
from torch import Tensor
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from dinotrain.config.schema import CheckpointConfig
from dinotrain.distributed import background_group, on_main_rank
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder


class Saver:
    """Every rank makes one. At most one save is under way, and leaving the `with` block waits for it."""

    def __init__(self, folder: RunFolder, settings: CheckpointConfig, device: torch.device) -> None:
        self.folder, self.settings = folder, settings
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

    def _write(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
        checkpoint.save(tensors, self._group)
        on_main_rank(lambda: self.folder.prune(self.settings), self._group)

    def _write_or_keep_error(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
        try:
            self._write(checkpoint, tensors)
        except Exception as error:
            self._error = error
