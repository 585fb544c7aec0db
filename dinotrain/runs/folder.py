"""The layout of a run folder. Only the main rank writes to the folder, apart from a checkpoint's shard files."""

import errno
import json
import re
import shutil
import stat
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from dinotrain.config.fields import from_dict
from dinotrain.config.schema.operation import CheckpointConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.runs.history import Change, Origin
from dinotrain.runs.lock import LOCK_FILE
from dinotrain.runs.records import copy_records
from dinotrain.runs.remote import fetch, fetch_folder, store_of, url_of
from dinotrain.utils.files import (
    free_name,
    link_folder,
    read_manifest,
    refuse_dangling_link,
    remove_folder,
    write_manifest,
    write_text,
)

FORMAT = 1
EVENTS = "events.jsonl"
# Patterns for the files that we write. Any other file in such a folder belongs to the user, and is never deleted.
CHECKPOINT_FILES = ("checkpoint.json", ".metadata", "chunks.npz", "__*.distcp", ".nfs*")
_PICTURE_FILES = ("pca.png", "similarity.png", "attention.png")
# The suffix of an empty file that marks the last checkpoint before a loss spike.
SPIKE_MARK = ".before_spike"


class RunFolder:
    """The paths within a run folder, and the operations that change more than one of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.job = path / "job_settings.json"
        self.metrics = path / "metrics.jsonl"
        self.scores = path / "eval.jsonl"
        self.verdicts = path / "verdicts.jsonl"
        self.unreadable = path / "unreadable.jsonl"
        self.rank_times = path / "ranks.jsonl"
        self.fast_paths = path / "fast_paths.json"
        self.log = path / "train.log"
        self.events = path / EVENTS
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.backbone = path / "backbone"
        self.best = path / "best"
        self.best_so_far = path / "best_so_far"
        self.snapshots = path / "snapshots"
        self.pictures = path / "pictures"
        self.teacher_heads = path / "teacher_heads"
        self.launches = path / "launches"
        self.stalls = path / "stalls"
        self.wandb_id = path / "wandb_id.txt"
        self.lock_file = path / LOCK_FILE
        self.stop_request = path / ".stop"

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:08d}"

    def snapshot_path(self, step: int) -> Path:
        return self.snapshots / f"step_{step:08d}"

    def best_path(self, step: int) -> Path:
        return self.best_so_far / f"step_{step:08d}"

    def picture_path(self, step: int) -> Path:
        return self.pictures / f"step_{step:08d}"

    def trace_path(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:08d}.json"

    def checkpoint_steps(self) -> list[int]:
        return _steps_in(self.checkpoints)

    def checkpoint_paths(self) -> list[Path]:
        return [self.checkpoint_path(step) for step in self.checkpoint_steps()]

    def snapshot_steps(self) -> list[int]:
        return _steps_in(self.snapshots)

    def best_steps(self) -> list[int]:
        """The stored steps that were the best so far. The last one is the run's best."""
        return [step for step in _steps_in(self.best_so_far) if (self.best_path(step) / "backbone.json").exists()]

    def unsent_steps(self) -> list[int]:
        """The checkpoints that are saved in a working copy, but not yet complete in the bucket."""
        if not url_of(self.path):
            return []
        steps = []
        for step in self.checkpoint_steps():
            path = self.checkpoint_path(step)
            # The local `.metadata` is deleted when the upload is complete.
            if (path / "checkpoint.json").exists() and (path / ".metadata").exists():
                steps.append(step)
        return steps

    def records(self) -> list[Path]:
        """The run's small files: its settings, logs and report."""
        settings = [self.manifest, self.config, self.fast_paths]
        return [*settings, *self._step_logs(), self.log, self.events, self.wandb_id, self.path / "report.html"]

    def _step_logs(self) -> list[Path]:
        # A step's verdict is written before its scores and uploaded after them, so no score is stored without it.
        return [self.metrics, self.scores, self.verdicts, self.unreadable, self.rank_times]

    def _output_folders(self) -> list[Path]:
        return [self.checkpoints, self.backbone, self.best, self.best_so_far, self.snapshots, self.pictures]

    def has_backbone(self) -> bool:
        if any(self.backbone.glob("*.safetensors")):
            return True
        # The copy of a remote run may hold only the backbone's manifest.
        return bool(url_of(self.path) and self.backbone_step())

    def backbone_step(self) -> int | None:
        """The step at which the backbone was saved, or None if there is no complete backbone."""
        try:
            return json.loads((self.backbone / "backbone.json").read_bytes())["step"]
        except (OSError, ValueError, KeyError):
            return None

    def leading(self, config: Config) -> "RunFolder":
        """The folder of the first student if the job trains several students, and otherwise this folder."""
        first_student = next(iter(config.students), "")
        return RunFolder(self.path / first_student)

    def check(self) -> None:
        """Refuses a folder in which training would overwrite other files, or an earlier result."""
        for folder in (self.path, *self._output_folders()):
            refuse_dangling_link(folder)
        if self.manifest.exists():
            self._check_existing_run()
        else:
            self._check_new_run()

    def _check_existing_run(self) -> None:
        read_manifest(self.manifest, FORMAT)
        if self.checkpoint_paths():
            return
        if any(self.checkpoints.glob("damaged_*")):
            raise UserError(f"run.dir={self.path} holds only damaged checkpoints; choose a new run.dir")
        if self.has_backbone():
            raise UserError(
                f"run.dir={self.path} holds a trained backbone but no checkpoint to resume from; choose another, "
                f"with init.weights={self.path} to start from that backbone"
            )

    def _check_new_run(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is not a folder")
        files = [self.config, *self._step_logs(), self.fast_paths, self.log, self.events, self.wandb_id]
        in_the_way = [file for file in files if file.exists()]
        # The output folders themselves may exist beforehand, as links to other storage or as mount points.
        in_the_way += [folder for folder in self._output_folders() if _is_occupied(folder)]
        if in_the_way:
            raise UserError(f"run.dir={self.path} is not a run folder but holds {in_the_way[0].name}; choose another")

    def begin(
        self, config: Config, steps_done: int, lineage: Sequence[Origin] = (), changes: Sequence[Change] = ()
    ) -> None:
        """Records the settings and the history, and discards everything that was logged after `steps_done`."""
        self.path.mkdir(parents=True, exist_ok=True)
        history = {
            "lineage": [origin._asdict() for origin in lineage],
            "changes": [change._asdict() for change in changes],
        }
        write_manifest(self.manifest, FORMAT, history)
        write_text(self.config, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))
        last_kept_step = steps_done if steps_done else -1  # a fresh start logs step 0 again
        for path in self._step_logs():
            if path.exists():
                copy_records(path, path, last_kept_step)
        for step in _steps_in(self.pictures):
            if step > steps_done:
                _remove_unless_archived(self.picture_path(step), _PICTURE_FILES)
        for unfinished in self.checkpoints.glob(".step_*.partial"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def take_past(self, parent: "RunFolder", step: int) -> None:
        """Gives a fork its parent's curves up to `step`, and the snapshots from which a Gram teacher may be taken."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_manifest(self.manifest, FORMAT, {})
        fetch([parent.metrics, parent.scores, parent.verdicts])
        copy_records(parent.metrics, self.metrics, step)
        copy_records(parent.scores, self.scores, step)
        if parent.verdicts.exists():
            copy_records(parent.verdicts, self.verdicts, step)
        for snapshot_step in parent.snapshot_steps():
            if snapshot_step <= step and snapshot_step not in self.snapshot_steps():
                fetch_folder(parent.snapshot_path(snapshot_step))
                link_folder(parent.snapshot_path(snapshot_step), self.snapshot_path(snapshot_step))

    def past(self) -> tuple[list[Origin], list[Change]]:
        """The lineage and the changes that `begin` recorded."""
        stored = read_manifest(self.manifest, FORMAT)
        lineage = [Origin(**fields) for fields in stored.get("lineage", [])]
        changes = [Change(**fields) for fields in stored.get("changes", [])]
        return lineage, changes

    def settings(self) -> dict[str, Any]:
        """The contents of `config.yaml`."""
        try:
            stored = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError:
            stored = None
        if not isinstance(stored, dict) or "cluster" not in stored:
            raise UserError(f"{self.config} is damaged; the run writes it anew when it is resumed")
        return stored

    def stored_config(self) -> Config:
        return from_dict(Config, self.settings())

    def keep_job_settings(self, config: Config) -> None:
        """Stores the settings of a job that trains in subfolders: several students, or a teacher's heads first."""
        write_manifest(self.job, FORMAT, {"config": asdict(config)})
        if url_of(self.path):
            store_of(self.path).put(self.job, self.job.name)

    def job_settings(self) -> Config | None:
        if not self.job.exists():
            return None
        return from_dict(Config, read_manifest(self.job, FORMAT)["config"])

    def set_aside(self, checkpoint: Path) -> Path:
        """Renames a damaged checkpoint, so that it is neither resumed nor pruned. Returns its new path."""
        new_path = free_name(checkpoint.with_name(f"damaged_{checkpoint.name}"))
        if url_of(checkpoint):
            store_of(self.checkpoints).move(checkpoint.name, new_path.name)
        return checkpoint.rename(new_path)

    def mark_before_spike(self, step: int) -> None:
        """Protects a checkpoint from pruning. The mark lies beside it, because its save may still be under way."""
        self.checkpoints.mkdir(exist_ok=True)
        self.checkpoint_path(step).with_suffix(SPIKE_MARK).touch()

    def prune(self, settings: CheckpointConfig) -> list[int]:
        """Removes the checkpoints that the settings do not keep, and returns their steps."""
        if not settings.keep:
            return []
        newest_marks_first = _steps_in(self.checkpoints, SPIKE_MARK)[::-1]
        protected = newest_marks_first[: settings.keep_spikes]
        # The oldest unsent checkpoint stays too, so that even a slow upload completes some checkpoints.
        protected += self.unsent_steps()[:1]
        pruned = []
        for step in self.checkpoint_steps()[: -settings.keep]:
            is_milestone = settings.keep_every and step % settings.keep_every == 0
            if is_milestone or step in protected:
                continue
            _remove_unless_archived(self.checkpoint_path(step), CHECKPOINT_FILES)
            self.checkpoint_path(step).with_suffix(SPIKE_MARK).unlink(missing_ok=True)
            pruned.append(step)
        return pruned


def run_of(checkpoint: Path) -> RunFolder:
    """The run folder that holds a checkpoint. Any other path is taken to be a run folder itself."""
    parent = checkpoint.absolute().parent
    return RunFolder(parent.parent if parent.name == "checkpoints" else checkpoint)


def enclosing_run(model: Path) -> RunFolder | None:
    """The run that `model` is, or whose checkpoint, snapshot, best or final backbone it is."""
    path = model.absolute()
    if path.is_file():
        path = path.parent
    beside = RunFolder(path.parent)
    above = RunFolder(path.parent.parent)
    runs = [] if model.is_file() else [RunFolder(path)]
    if path in (beside.backbone, beside.best):
        runs.append(beside)
    if path.parent in (above.checkpoints, above.snapshots, above.best_so_far):
        runs.append(above)
    return next((run for run in runs if run.manifest.exists() and run.config.exists()), None)


def _is_occupied(folder: Path) -> bool:
    """Whether writing a run's output to this folder could overwrite something."""
    if folder.is_file() or _steps_in(folder):
        return True
    return any(folder.glob("*.json")) or any(folder.glob("*.safetensors"))


def _remove_unless_archived(folder: Path, patterns: Sequence[str]) -> None:
    """Spares a link, a mount point and a write-protected folder. We create none of those, so a user wants it kept."""
    try:
        if not folder.is_symlink() and folder.stat().st_mode & stat.S_IWUSR:
            remove_folder(folder, patterns)
    except OSError as error:
        if error.errno != errno.EBUSY:  # EBUSY means a mount point
            raise


def _steps_in(folder: Path, suffix: str = "") -> list[int]:
    """The steps of the entries named `step_<8 digits><suffix>`, oldest first."""
    steps = []
    for path in folder.glob("step_*"):
        if match := re.fullmatch(r"step_([0-9]{8})" + re.escape(suffix), path.name):
            steps.append(int(match[1]))
    return sorted(steps)
