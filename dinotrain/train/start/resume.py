"""The starts that go on from a checkpoint: a run's own, or as a fork of another run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.progress import DataProgress, positions_in
from dinotrain.data.sources.base import Source
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, run_of
from dinotrain.runs.history import Change, Origin
from dinotrain.train.start.base import Start, is_of_a_loss, without_new_heads
from dinotrain.train.start.data_changes import MISREAD
from dinotrain.train.state import TrainState


@dataclass(frozen=True)
class Resume(Start):
    saved: Checkpoint
    changed: dict[str, str]  # since `saved`, by key
    noted: dict[str, str]  # further changes, which need no consent
    effects: list[str]  # of the changes on the schedules

    @property
    def steps_done(self) -> int:
        return self.saved.step

    @property
    def early_save(self) -> int | None:
        """A fork after a spike needs a checkpoint that knows of the change."""
        return self.saved.step + 1 if self.changed or MISREAD in self.noted else None

    @property
    def changed_keys(self) -> Collection[str]:
        return self.changed.keys()

    @property
    def fast_paths(self) -> Path:
        return run_of(self.saved.path).fast_paths

    def frozen_teacher(self, config: Config) -> NetworkSpec | None:
        return super().frozen_teacher(config) or self.saved.frozen_teacher

    def lineage(self) -> list[Origin]:
        return self.saved.lineage

    def changes(self) -> list[Change]:
        return [*self.saved.changes, *(Change(self.steps_done, what) for what in self._new_changes())]

    def news(self) -> list[str]:
        return [*(f"after step {self.steps_done}: {what}" for what in self._new_changes()), *self.effects]

    def progress(self, config: Config, source: Source) -> DataProgress:
        positions = positions_in(self.saved, source)
        if "run.skip" in self.changed:  # its steps are those of the settings so far
            skipping = DataProgress(self.saved.config, source, self.steps_done, positions, config.run.skip)
            positions = skipping.positions(self.steps_done)
        return DataProgress(config, source, self.steps_done, positions)

    def describe(self, config: Config) -> dict[str, str]:
        return {"networks": f"all from {self.saved.path}"}

    def _new_changes(self) -> list[str]:
        return [*self.changed.values(), *self.noted.values()]

    def _fill_own(self, state: TrainState) -> None:
        state.initialise_added(state.student, state.ema)
        self.saved.load_into(without_new_heads(state.tensors(), self.saved), exactly=True, but=is_of_a_loss)


@dataclass(frozen=True)
class Fork(Resume):
    @property
    def early_save(self) -> int:
        """From then on it needs nothing of its parent."""
        return self.saved.step

    def lineage(self) -> list[Origin]:
        return [*self.saved.lineage, Origin(f"dinotrain's {self.saved.config.name}", self.saved.step, "parent")]

    def prepare(self, config: Config, folder: RunFolder) -> None:
        folder.take_past(run_of(self.saved.path), self.steps_done)
        super().prepare(config, folder)

    def _new_changes(self) -> list[str]:
        return [f"forked from {self.saved.path.absolute()}", *super()._new_changes()]

    def _fill_own(self, state: TrainState) -> None:
        self.saved.verify(together=True)  # a run's own was verified when it was chosen
        super()._fill_own(state)
