"""The starts that continue from a checkpoint: a resume from the run's own, or a fork from that of another run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.progress import DataProgress, positions_in
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.runs.best import inherit_best
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder, run_of
from dinotrain.runs.history import Change, Origin
from dinotrain.runs.remote import located
from dinotrain.train.start.base import Start, is_optional, without_new_losses
from dinotrain.train.start.data_changes import MISREAD
from dinotrain.train.state import TrainState
from dinotrain.weights.backbone import find_checkpoint


@dataclass(frozen=True)
class Resume(Start):
    saved: Checkpoint
    changed: dict[str, str]  # the changes since `saved` that alter the result, by key
    noted: dict[str, str]  # further changes, which need no consent
    effects: list[str]  # what the changes do to the schedules

    @property
    def steps_done(self) -> int:
        return self.saved.step

    @property
    def early_save(self) -> int | None:
        """After a change the run saves at once, so that a later fork can start from a checkpoint that includes it."""
        if self.changed or MISREAD in self.noted:
            return self.saved.step + 1
        return None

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
        new_changes = [Change(self.steps_done, text) for text in self._new_changes()]
        return [*self.saved.changes, *new_changes]

    def news(self) -> list[str]:
        lines = [f"after step {self.steps_done}: {text}" for text in self._new_changes()]
        return lines + self.effects

    def progress(self, config: Config, source: Source) -> DataProgress:
        positions = positions_in(self.saved, source)
        if "run.skip" in self.changed:  # the skipped steps are counted with the old batch size and data
            skipping = DataProgress(self.saved.config, source, self.steps_done, positions, config.run.skip)
            positions = skipping.positions(self.steps_done)
        return DataProgress(config, source, self.steps_done, positions)

    def describe(self, config: Config) -> dict[str, str]:
        return {"networks": f"all from {self.saved.path}"}

    def _new_changes(self) -> list[str]:
        return [*self.changed.values(), *self.noted.values()]

    def _fill_trained_state(self, state: TrainState) -> None:
        state.initialise_added(state.student, state.ema)
        self.saved.load_into(without_new_losses(state.tensors(), self.saved), exactly=True, but=is_optional)


@dataclass(frozen=True)
class Fork(Resume):
    @property
    def early_save(self) -> int:
        """A fork saves before its first step, and from then on needs nothing of its parent."""
        return self.saved.step

    def lineage(self) -> list[Origin]:
        return [*self.saved.lineage, Origin(f"dinotrain's {self.saved.config.name}", self.saved.step, "parent")]

    def prepare(self, config: Config, folder: RunFolder) -> None:
        parent = run_of(self.saved.path)
        folder.take_past(parent, self.steps_done)
        if config.eval.keep_best:
            inherit_best(folder, parent, self.steps_done)
        super().prepare(config, folder)

    def _new_changes(self) -> list[str]:
        return [f"forked from {self.saved.path.absolute()}", *super()._new_changes()]

    def _fill_trained_state(self, state: TrainState) -> None:
        self.saved.verify(together=True)  # a resume's checkpoint was verified when it was chosen
        super()._fill_trained_state(state)


def fork_parent(config: Config) -> Checkpoint | None:
    """The checkpoint that `run.from` names."""
    if config.run.from_ is None:
        return None
    path = located(config.run.from_)
    parent = find_checkpoint(path)
    if not parent:
        problem = "is not a checkpoint or a run folder with one" if path.exists() else "does not exist"
        kept = sorted(folder.name for folder in path.parent.glob("step_????????"))
        if kept:
            problem += f"; there are {', '.join(kept)}"
        raise UserError(f"run.from={config.run.from_} {problem}")
    if config.students or parent.config.distill.is_shared:
        raise UserError("a run of several students cannot be forked; give one's checkpoint as init.weights instead")
    return parent
