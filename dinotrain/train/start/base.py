"""What every way of starting a job offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.progress import DataProgress
from dinotrain.data.sources.base import Source
from dinotrain.models.modified import HEAD_PREFIX
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.history import Change, Origin
from dinotrain.train.state import TrainState
from dinotrain.weights.stored_backbone import StoredBackbone


@dataclass(frozen=True)
class Start(ABC):
    teacher: StoredBackbone | None  # frozen; it may have no heads yet

    @property
    def steps_done(self) -> int:
        return 0

    @property
    def needs_teacher_heads(self) -> bool:
        return self.teacher is not None and self.teacher.heads is None

    @property
    def early_save(self) -> int | None:
        """The step at which the run must save, whatever `checkpoint.every` says."""
        return None

    @property
    def changed_keys(self) -> Collection[str]:
        """Of the settings that alter the result from here on."""
        return ()

    @property
    def fast_paths(self) -> Path | None:
        """Where the run has recorded its choice of them."""
        return None

    def frozen_teacher(self, config: Config) -> NetworkSpec | None:
        if not self.teacher:
            return None
        return NetworkSpec(self.teacher.spec, self.teacher.heads.spec if self.teacher.heads else config.heads)

    def changes(self) -> list[Change]:
        """Of the run's whole past."""
        return []

    def news(self) -> list[str]:
        """What has changed with this start, and what follows from that."""
        return []

    def remarks(self, config: Config) -> list[str]:
        """For the log: where the weights come from, and what had to be assumed about them."""
        return self.teacher.remarks(config.distill.teacher or "") if self.teacher else []

    def prepare(self, config: Config, folder: RunFolder) -> None:
        folder.begin(config, self.steps_done, self.lineage(), self.changes())

    def fill(self, state: TrainState) -> None:
        if self.teacher:
            if self.teacher.checkpoint:
                self.teacher.checkpoint.verify(together=True)
            self.teacher.load_into(state.teacher.backbone)
            self.teacher.load_heads_into(state.teacher)
        self._fill_own(state)

    @abstractmethod
    def lineage(self) -> list[Origin]: ...

    @abstractmethod
    def progress(self, config: Config, source: Source) -> DataProgress: ...

    @abstractmethod
    def describe(self, config: Config) -> dict[str, str]:
        """Where each network comes from."""

    @abstractmethod
    def _fill_own(self, state: TrainState) -> None:
        """All but the frozen teacher."""


def is_of_a_loss(key: str) -> bool:
    """Whether a checkpoint's tensor belongs to the head of a plug-in's loss, which may come and go."""
    return key.split(".")[2 if key.startswith("optimizer.") else 1].startswith(HEAD_PREFIX)


def without_new_heads(tensors: dict[str, Tensor], saved: Checkpoint) -> dict[str, Tensor]:
    return {key: one for key, one in tensors.items() if key in saved.index.shapes or not is_of_a_loss(key)}
