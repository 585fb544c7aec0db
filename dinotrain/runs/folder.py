"""The run folder. Only the main rank writes to it, apart from a checkpoint's shards."""

import itertools
import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from dinotrain.config.schema import CheckpointConfig, Config
from dinotrain.errors import UserError
from dinotrain.runs.claim import CLAIM
from dinotrain.runs.files import link_folder, read_manifest, remove_folder, write_manifest, write_text
from dinotrain.runs.history import Change, Origin

FORMAT = 1
_SPIKE_MARK = ".before_spike"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.scores = path / "eval.jsonl"
        self.unreadable = path / "unreadable.jsonl"
        self.rank_times = path / "ranks.jsonl"
        self.fast_paths = path / "fast_paths.json"
        self.log = path / "train.log"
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
        if self.manifest.exists():
            read_manifest(self.manifest, FORMAT)
            if self.checkpoint_paths():
                return
            if any(self.checkpoints.glob("damaged_*")):
                raise UserError(f"run.dir={self.path} holds only damaged checkpoints; choose a new run.dir")
            if self.backbone.exists():
                raise UserError(
                    f"run.dir={self.path} holds a trained backbone but no checkpoint to resume from; choose another, "
                    f"with init.weights={self.path} to start from that backbone"
                )
            return
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is not a folder")
        for entry in (
            self.config,
            self.metrics,
            self.scores,
            self.fast_paths,
            self.log,
            self.checkpoints,
            self.backbone,
            self.snapshots,
        ):
            if entry.exists():
                raise UserError(f"run.dir={self.path} is not a run folder but holds {entry.name}; choose another")

    def leading(self, config: Config) -> "RunFolder":
        """Itself, or the folder of the first of several students."""
        return RunFolder(self.path / next(iter(config.students), ""))

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:08d}"

    def trace_path(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:08d}.json"

    def checkpoint_steps(self) -> list[int]:
        return _steps(self.checkpoints)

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
        names = (f"damaged_{checkpoint.name}" + f"_{number}" * (number > 1) for number in itertools.count(1))
        return checkpoint.rename(next(path for name in names if not (path := checkpoint.with_name(name)).exists()))

    def take_past(self, parent: "RunFolder", step: int) -> None:
        """What a fork shares with its parent: the curves, and the snapshots that a Gram teacher may come from."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_manifest(self.manifest, FORMAT, {})
        for own, theirs in ((self.metrics, parent.metrics), (self.scores, parent.scores)):
            _write_records_until(own, read_records(theirs), step)
        for taken in (one for one in parent.snapshot_steps() if one <= step and one not in self.snapshot_steps()):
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
                _write_records_until(path, read_records(path), steps_done or -1)
        for step in (step for step in _steps(self.pictures) if step > steps_done):
            shutil.rmtree(self.picture_path(step), ignore_errors=True)
        for unfinished in self.checkpoints.glob(".step_*.partial"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def settings(self) -> dict[str, Any]:
        with suppress(yaml.YAMLError):
            if isinstance(stored := yaml.safe_load(self.config.read_bytes()), dict) and "cluster" in stored:
                return stored
        raise UserError(f"{self.config} is damaged; the run writes it anew when it is resumed")

    def past(self) -> tuple[list[Origin], list[Change]]:
        stored = read_manifest(self.manifest, FORMAT)
        return [Origin(**one) for one in stored.get("lineage", [])], [
            Change(**one) for one in stored.get("changes", [])
        ]

    def mark_before_spike(self, step: int) -> None:
        """The mark lies beside the checkpoint, which may still be under way."""
        self.checkpoints.mkdir(exist_ok=True)
        self.checkpoint_path(step).with_suffix(_SPIKE_MARK).touch()

    def prune(self, settings: CheckpointConfig) -> None:
        marked = _steps(self.checkpoints, _SPIKE_MARK)[::-1][: settings.keep_spikes]
        for step in self.checkpoint_steps()[: -settings.keep] if settings.keep else []:
            if step not in marked and (not settings.keep_every or step % settings.keep_every):
                remove_folder(self.checkpoint_path(step))
                self.checkpoint_path(step).with_suffix(_SPIKE_MARK).unlink(missing_ok=True)


def run_of(checkpoint: Path) -> RunFolder:
    """The run folder that a checkpoint lies in; any other path is taken for a run folder itself."""
    whole = checkpoint.absolute()
    return RunFolder(whole.parent.parent if whole.parent.name == "checkpoints" else checkpoint)


def _steps(folder: Path, suffix: str = "") -> list[int]:
    """Oldest first."""
    names = (re.fullmatch(r"step_([0-9]{8})" + suffix, path.name) for path in folder.glob("step_*"))
    return sorted(int(name[1]) for name in names if name)


def append_record(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> list[dict[str, Any]]:
    """Without the lines that a kill or a crashed node has damaged."""
    records = []
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        with suppress(ValueError):
            records += [json.loads(line.lstrip(b"\0"))] if line.endswith(b"}\n") else []
    return records


def _write_records_until(path: Path, records: list[dict[str, Any]], step: int) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records if record["step"] <= step))
