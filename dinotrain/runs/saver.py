"""Writes checkpoints in the background. Training pauses only while the tensors are copied to the host's memory."""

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
    """Saves and prunes checkpoints. Every rank has a saver.

    At most one save is under way at a time, and leaving the `with` block waits for it.
    """

    def __init__(
        self, folder: RunFolder, settings: CheckpointConfig, device: torch.device, uploads: Uploads | None = None
    ) -> None:
        self.folder = folder
        self.settings = settings
        self._uploads = uploads
        self._group = background_group()
        # On a GPU the stager allocates pinned buffers once, and reuses them for each save.
        self._stager = BlockingAsyncStager(cache_staged_state_dict=device.type == "cuda")
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.wait()
        elif isinstance(error, Exception) and self._thread:  # a second Ctrl-C is no Exception, and does not wait
            self._thread.join()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def save(self, checkpoint: Checkpoint, tensors: dict[str, Tensor], blocking: bool = False) -> None:
        self.wait()
        if blocking or not self.settings.background:
            self._write(checkpoint, tensors)
            return
        buffers = self._stager.state_dict_cache
        if buffers and buffers.keys() != tensors.keys():  # a Gram teacher has been added since the last save
            self._stager.state_dict_cache = None
        copies = self._stager.stage(tensors)
        self._thread = threading.Thread(target=self._write_in_background, args=(checkpoint, copies), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its error if it failed."""
        if self._thread:
            self._thread.join()
        if self._error:
            raise self._error

    def share(self) -> None:
        """Waits until every rank can read what any rank has saved or is uploading. Every rank must call this."""
        self.wait()
        if self._uploads and url_of(self.folder.path):
            on_main_rank_patiently(self._uploads.wait)

    def _write(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
        checkpoint.save(tensors, self._group)
        pruned_steps = on_main_rank(lambda: self.folder.prune(self.settings), self._group)
        if url_of(self.folder.path):
            # Each machine has a working copy, and the main rank could prune only the copy on its disk.
            for step in pruned_steps:
                shutil.rmtree(self.folder.checkpoint_path(step), ignore_errors=True)

    def _write_in_background(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
        try:
            self._write(checkpoint, tensors)
        except Exception as error:
            self._error = error
