"""What an evaluation has done so far, so that the same command goes on from there."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from dinotrain.utils.files import replacing

FOLDER = ".interim"
SAVE_EVERY_S = 120.0


@dataclass
class Interim:
    folder: Path
    identity: str  # of the model, images and settings; files with another are not read
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= SAVE_EVERY_S

    def read(self, *name: object) -> dict[str, Tensor] | None:
        with suppress(OSError, SafetensorError):
            return load(self._path(name).read_bytes())
        return None

    def write(self, tensors: Mapping[str, Tensor], *name: object) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(name)) as file:
            file.write(save({key: one.detach().cpu().contiguous().clone() for key, one in tensors.items()}))
        self.saved_at = time.monotonic()

    def _path(self, name: object) -> Path:
        return self.folder / f"{hashlib.sha256(ascii((self.identity, name)).encode()).hexdigest()[:24]}.safetensors"
