"""Saves the partial results of an evaluation, so that the same command can resume after an interruption."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from dinotrain.utils.files import replacing

PROGRESS_FOLDER = ".interim"
SAVE_EVERY_S = 120.0


@dataclass
class SavedProgress:
    """A folder of tensor files. Each is found by the evaluation's identity and by a name that the caller chooses."""

    folder: Path
    identity: str  # Describes the model, images and settings. Files that were saved with another are never read.
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= SAVE_EVERY_S

    def read(self, *name: object) -> dict[str, Tensor] | None:
        """Returns None if the file is missing or damaged."""
        try:
            return load(self._path(name).read_bytes())
        except (OSError, SafetensorError):
            return None

    def write(self, tensors: Mapping[str, Tensor], *name: object) -> None:
        copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(name)) as file:
            file.write(save(copies))
        self.saved_at = time.monotonic()

    def _path(self, name: object) -> Path:
        digest = hashlib.sha256(ascii((self.identity, name)).encode()).hexdigest()
        return self.folder / f"{digest[:24]}.safetensors"


class FeatureBuffer:
    """Collects one rank's features batch by batch, and saves the new rows whenever a save is due.

    Each saved file is named by the number of its first batch, and states the number of the next file's.
    """

    def __init__(self, batches: int, batch_size: int, saved: SavedProgress | None, name: tuple[object, ...]) -> None:
        self.batches_done = 0
        self._batches = batches
        self._saved = saved
        self._name = name
        self._positions = torch.empty(batches * batch_size, dtype=torch.long)
        self._features = torch.empty(0, 0)  # Allocated with the first batch, which shows the width.
        self._rows = 0
        self._batches_saved = 0
        self._rows_saved = 0

    @property
    def positions(self) -> Tensor:
        return self._positions[: self._rows]

    @property
    def features(self) -> Tensor:
        return self._features[: self._rows]

    def restore(self) -> None:
        if self._saved is None:
            return
        while part := self._saved.read(*self._name, self.batches_done):
            self._append(part["places"], part["features"])
            self.batches_done = int(part["done"])
        self._mark_saved()

    def add_batch(self, positions: Tensor, features: Tensor) -> None:
        self._append(positions, features)
        self.batches_done += 1
        if self._saved and (self._saved.is_due or self.batches_done == self._batches):
            part = {
                "places": self.positions[self._rows_saved :],
                "features": self.features[self._rows_saved :],
                "done": torch.tensor(self.batches_done),
            }
            self._saved.write(part, *self._name, self._batches_saved)
            self._mark_saved()

    def _append(self, positions: Tensor, features: Tensor) -> None:
        if not self._features.numel():
            self._features = torch.empty(len(self._positions), features.shape[1])
        end = self._rows + len(features)
        self._positions[self._rows : end] = positions
        self._features[self._rows : end] = features
        self._rows = end

    def _mark_saved(self) -> None:
        self._batches_saved = self.batches_done
        self._rows_saved = self._rows
