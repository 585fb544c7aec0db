"""`Start`, the interface of every way to start a job. `fresh.py` and `resume.py` implement it."""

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
from dinotrain.runs.best import rewind_best
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.history import Change, Origin
from dinotrain.train.state import TrainState
from dinotrain.weights.stored_backbone import StoredBackbone


@dataclass(frozen=True)
class Start(ABC):
    """Knows where the networks, the data position and the history of a job come from, and loads them."""

    teacher: StoredBackbone | None  # the frozen teacher of a distillation; it may have no heads yet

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
        """The keys of the changed settings that alter the result from here on."""
        return ()

    @property
    def fast_paths(self) -> Path | None:
        """The file in which an earlier start recorded its kernel selection."""
        return None

    def frozen_teacher(self, config: Config) -> NetworkSpec | None:
        """The shape of the frozen teacher, if the run has one."""
        if not self.teacher:
            return None
        heads = self.teacher.heads.spec if self.teacher.heads else config.heads
        return NetworkSpec(self.teacher.spec, heads)

    def changes(self) -> list[Change]:
        """All changes of settings and data in the run's history, including those of this start."""
        return []

    def news(self) -> list[str]:
        """Lines for the log: what has changed with this start, and what follows from that."""
        return []

    def remarks(self, config: Config) -> list[str]:
        """Lines for the log: where the weights come from, and what had to be assumed about them."""
        return self.teacher.remarks(config.distill.teacher or "") if self.teacher else []

    def prepare(self, config: Config, folder: RunFolder) -> None:
        """Writes the settings and the history to the run folder."""
        folder.begin(config, self.steps_done, self.lineage(), self.changes())
        rewind_best(folder)

    def fill(self, state: TrainState) -> None:
        """Gives all networks, and the optimizer, their values."""
        if self.teacher:
            if self.teacher.checkpoint:
                self.teacher.checkpoint.verify(together=True)
            self.teacher.load_into(state.teacher.backbone)
            self.teacher.load_heads_into(state.teacher)
        self._fill_trained_state(state)

    @abstractmethod
    def lineage(self) -> list[Origin]:
        """The weights that this run descends from."""

    @abstractmethod
    def progress(self, config: Config, source: Source) -> DataProgress:
        """The position in the data at which the job begins."""

    @abstractmethod
    def describe(self, config: Config) -> dict[str, str]:
        """Where each network comes from."""

    @abstractmethod
    def _fill_trained_state(self, state: TrainState) -> None:
        """Fills everything except the frozen teacher."""


def is_optional(key: str) -> bool:
    """Whether a checkpoint's tensor belongs to a loss that a resume may add or remove."""
    if key.startswith("memory."):
        return True
    # Keys are like `student.MODULE...`, or `optimizer.STATE.MODULE...`.
    position = 2 if key.startswith("optimizer.") else 1
    return key.split(".")[position].startswith(HEAD_PREFIX)


def without_new_losses(tensors: dict[str, Tensor], saved: Checkpoint) -> dict[str, Tensor]:
    """Leaves out the plug-in heads and the memory if the checkpoint lacks them. They keep their initial values."""
    return {key: tensor for key, tensor in tensors.items() if key in saved.index.shapes or not is_optional(key)}
