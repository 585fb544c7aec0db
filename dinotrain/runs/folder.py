"""The run folder. Only the main rank writes to it, apart from a checkpoint's shards."""

import errno
import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from dinotrain.config.fields import from_dict
from dinotrain.config.schema.operation import CheckpointConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.runs.history import Change, Origin
from dinotrain.runs.lock import CLAIM
from dinotrain.runs.records import append_record as append_record
from dinotrain.runs.records import copy_records
from dinotrain.runs.records import read_records as read_records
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
CHECKPOINT_FILES = ("checkpoint.json", ".metadata", "chunks.npz", "__*.distcp", ".nfs*")
_PICTURE_FILES = ("pca.png", "similarity.png", "attention.png")
_SPIKE_MARK = ".before_spike"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.job = path / "job_settings.json"
        self.metrics = path / "metrics.jsonl"
        self.scores = path / "eval.jsonl"
        self.unreadable = path / "unreadable.jsonl"
        self.rank_times = path / "ranks.jsonl"
        self.fast_paths = path / "fast_paths.json"
        self.log = path / "train.log"
        self.events = path / EVENTS
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.backbone = path / "backbone"
        self.snapshots = path / "snapshots"
        self.pictures = path / "pictures"
        self.teacher_heads = path / "teacher_heads"
        self.launches = path / "launches"
        self.stalls = path / "stalls"
        self.wandb_id = path / "wandb_id.txt"
        self.claim = path / CLAIM
        self.stop_request = path / ".stop"

    def check(self) -> None:
        """Refuse a folder in which a run would overwrite what is not its own."""
        for folder in (self.path, self.checkpoints, self.backbone, self.snapshots, self.pictures):
            refuse_dangling_link(folder)
        if self.manifest.exists():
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
            return
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is not a folder")
        files = self.config, self.metrics, self.scores, self.unreadable, self.rank_times, self.fast_paths, self.log
        taken = [file for file in (*files, self.events, self.wandb_id) if file.exists()]
        # These may be there beforehand, as links to other storage or as mount points.
        for folder in (self.checkpoints, self.backbone, self.snapshots, self.pictures):
            if folder.is_file() or _steps(folder) or any(folder.glob("*.json")) or any(folder.glob("*.safetensors")):
                taken.append(folder)
        if taken:
            raise UserError(f"run.dir={self.path} is not a run folder but holds {taken[0].name}; choose another")

    def records(self) -> list[Path]:
        """Its small files."""
        logs = self.metrics, self.scores, self.unreadable, self.rank_times, self.log, self.events
        return [self.manifest, self.config, self.fast_paths, *logs, self.wandb_id, self.path / "report.html"]

    def has_backbone(self) -> bool:
        return any(self.backbone.glob("*.safetensors")) or bool(url_of(self.path) and self.backbone_step())

    def backbone_step(self) -> int | None:
        """None unless it is whole."""
        with suppress(OSError, ValueError, KeyError):
            return json.loads((self.backbone / "backbone.json").read_bytes())["step"]
        return None

    def leading(self, config: Config) -> "RunFolder":
        """Itself, or the folder of the first of several students."""
        return RunFolder(self.path / next(iter(config.students), ""))

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:08d}"

    def trace_path(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:08d}.json"

    def checkpoint_steps(self) -> list[int]:
        return _steps(self.checkpoints)

    def unsent_steps(self) -> list[int]:
        """Of a working copy: the checkpoints that are saved, and not yet whole at its URL."""
        paths = {step: self.checkpoint_path(step) for step in self.checkpoint_steps() if url_of(self.path)}
        return [step for step, path in paths.items() if all((path / name).exists() for name in CHECKPOINT_FILES[:2])]

    def snapshot_path(self, step: int) -> Path:
        return self.snapshots / f"step_{step:08d}"

    def picture_path(self, step: int) -> Path:
        return self.pictures / f"step_{step:08d}"

    def snapshot_steps(self) -> list[int]:
        return _steps(self.snapshots)

    def checkpoint_paths(self) -> list[Path]:
        return [self.checkpoint_path(step) for step in self.checkpoint_steps()]

    def set_aside(self, checkpoint: Path) -> Path:
        """Out of reach of resuming and pruning."""
        aside = free_name(checkpoint.with_name(f"damaged_{checkpoint.name}"))
        if url_of(checkpoint):
            store_of(self.checkpoints).move(checkpoint.name, aside.name)
        return checkpoint.rename(aside)

    def take_past(self, parent: "RunFolder", step: int) -> None:
        """What a fork shares with its parent: the curves, and the snapshots that a Gram teacher may come from."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_manifest(self.manifest, FORMAT, {})
        fetch([parent.metrics, parent.scores])
        for own, theirs in ((self.metrics, parent.metrics), (self.scores, parent.scores)):
            copy_records(theirs, own, step)
        for taken in (one for one in parent.snapshot_steps() if one <= step and one not in self.snapshot_steps()):
            fetch_folder(parent.snapshot_path(taken))
            link_folder(parent.snapshot_path(taken), self.snapshot_path(taken))

    def begin(
        self, config: Config, steps_done: int, lineage: Sequence[Origin] = (), changes: Sequence[Change] = ()
    ) -> None:
        """Record settings and past, and forget what was logged after the step that the run goes on from."""
        self.path.mkdir(parents=True, exist_ok=True)
        past = {"lineage": [one._asdict() for one in lineage], "changes": [one._asdict() for one in changes]}
        write_manifest(self.manifest, FORMAT, past)
        write_text(self.config, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))
        for path in (self.metrics, self.scores, self.unreadable, self.rank_times):
            if path.exists():
                copy_records(path, path, steps_done or -1)
        for step in (step for step in _steps(self.pictures) if step > steps_done):
            _remove_unless_archived(self.picture_path(step), _PICTURE_FILES)
        for unfinished in self.checkpoints.glob(".step_*.partial"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def settings(self) -> dict[str, Any]:
        with suppress(yaml.YAMLError):
            if isinstance(stored := yaml.safe_load(self.config.read_bytes()), dict) and "cluster" in stored:
                return stored
        raise UserError(f"{self.config} is damaged; the run writes it anew when it is resumed")

    def keep_job_settings(self, config: Config) -> None:
        """For a job that trains in folders below this one: several students, or first a teacher's heads."""
        write_manifest(self.job, FORMAT, {"config": asdict(config)})
        if url_of(self.path):
            store_of(self.path).put(self.job, self.job.name)

    def job_settings(self) -> Config | None:
        return from_dict(Config, read_manifest(self.job, FORMAT)["config"]) if self.job.exists() else None

    def past(self) -> tuple[list[Origin], list[Change]]:
        stored = read_manifest(self.manifest, FORMAT)
        return [Origin(**one) for one in stored.get("lineage", [])], [
            Change(**one) for one in stored.get("changes", [])
        ]

    def mark_before_spike(self, step: int) -> None:
        """The mark lies beside the checkpoint, which may still be under way."""
        self.checkpoints.mkdir(exist_ok=True)
        self.checkpoint_path(step).with_suffix(_SPIKE_MARK).touch()

    def prune(self, settings: CheckpointConfig) -> list[int]:
        """Returns the steps that went. The oldest unsent one stays, so that even a slow upload completes some."""
        spared = [*_steps(self.checkpoints, _SPIKE_MARK)[::-1][: settings.keep_spikes], *self.unsent_steps()[:1]]
        older = self.checkpoint_steps()[: -settings.keep] if settings.keep else []
        steps = [
            step for step in older if step not in spared and (not settings.keep_every or step % settings.keep_every)
        ]
        for step in steps:
            _remove_unless_archived(self.checkpoint_path(step), CHECKPOINT_FILES)
            self.checkpoint_path(step).with_suffix(_SPIKE_MARK).unlink(missing_ok=True)
        return steps


def run_of(checkpoint: Path) -> RunFolder:
    """The run folder that a checkpoint lies in; any other path is taken for a run folder itself."""
    whole = checkpoint.absolute()
    return RunFolder(whole.parent.parent if whole.parent.name == "checkpoints" else checkpoint)


def _remove_unless_archived(folder: Path, own: Sequence[str]) -> None:
    """We make no links or mount points, and write-protect nothing: such a folder is one that the user wants to keep."""
    try:
        if not folder.is_symlink() and folder.stat().st_mode & 0o200:
            remove_folder(folder, own)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise


def _steps(folder: Path, suffix: str = "") -> list[int]:
    """Oldest first."""
    names = (re.fullmatch(r"step_([0-9]{8})" + suffix, path.name) for path in folder.glob("step_*"))
    return sorted(int(name[1]) for name in names if name)
