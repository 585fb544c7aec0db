"""Writes the trainer's state to the run folder: checkpoints, snapshots of the backbone, and the final backbone."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dinotrain.data.sampling.progress import DataProgress
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.saver import Saver
from dinotrain.train.start.base import Start
from dinotrain.train.start.data_changes import run_identity
from dinotrain.train.start.gram_teacher import find_anchor
from dinotrain.train.state import TrainState
from dinotrain.weights.gather import write_backbone
from dinotrain.weights.stored_backbone import StoredBackbone


@dataclass
class Checkpoints:
    """Every rank must call each method."""

    state: TrainState
    start: Start
    progress: DataProgress
    folder: RunFolder
    saver: Saver

    def is_due(self, step: int) -> bool:
        return step == self.start.early_save or self.state.config.checkpoint.is_due(step)

    def save(self, step: int, blocking: bool) -> None:
        """Write a checkpoint. Unless `blocking` is set, the files are written in the background."""
        state = self.state
        source = self.progress.source
        checkpoint = Checkpoint(
            self.folder.checkpoint_path(step),
            step,
            state.config,
            len(source),
            source.fingerprint,
            state.frozen_teacher,
            lineage=self.start.lineage(),
            changes=self.start.changes(),
            positions=self.progress.positions(step),
            data_identity=self._data_identity,
        )
        self.saver.save(checkpoint, state.tensors(), blocking)

    def write_snapshot(self, step: int) -> None:
        self._write_backbone(self.folder.snapshot_path(step), step)

    def write_best(self, step: int) -> None:
        self._write_backbone(self.folder.best_path(step), step)

    def write_backbone(self, step: int) -> str | None:
        """Export the EMA's backbone. Returns the reason why transformers cannot open it, if there is one."""
        return self._write_backbone(self.folder.backbone, step)

    def gram_anchor(self, step: int) -> StoredBackbone | None:
        """The weights that the Gram teacher starts from, or None for the EMA."""
        self.saver.share()  # the anchor may be one of this run's snapshots or checkpoints
        anchor = find_anchor(self.state.config, step)
        if anchor and anchor.checkpoint:
            anchor.checkpoint.verify(together=True)
        return anchor

    @cached_property
    def _data_identity(self) -> dict[str, Any]:
        return run_identity(self.state.config, self.progress.source).as_json()

    def _write_backbone(self, folder: Path, step: int) -> str | None:
        return write_backbone(folder, self.state.ema.backbone, self.state.config, step, self.start.lineage())
