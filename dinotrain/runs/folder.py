"""The run folder. Only the main rank writes to it, apart from a checkpoint's shards."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from dinotrain.config.schema import Config
from dinotrain.errors import UserError
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.files import read_manifest, remove_folder, write_manifest, write_text

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.scores = path / "eval.jsonl"
        self.log = path / "train.log"
        self.checkpoints = path / "checkpoints"
        self.backbone = path / "backbone"

    def check(self) -> None:
        """Refuse a folder in which a run would overwrite what is not its own."""
        if self.manifest.exists():
            read_manifest(self.manifest, FORMAT)
            if self.backbone.exists() and not self.checkpoint_paths():
                raise UserError(
                    f"run.dir={self.path} holds a trained backbone but no checkpoint to resume from; choose another, "
                    f"with init.weights={self.path} to start from that backbone"
                )
            return
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is not a folder")
        for entry in (self.config, self.metrics, self.scores, self.log, self.checkpoints, self.backbone):
            if entry.exists():
                raise UserError(f"run.dir={self.path} is not a run folder but holds {entry.name}; choose another")

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:08d}"

    def trace_path(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:08d}.json"

    def checkpoint_paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.checkpoints.glob("step_*") if re.fullmatch(r"step_\d{8}", path.name))

    def latest_checkpoint(self) -> Checkpoint | None:
        paths = self.checkpoint_paths()
        return Checkpoint.open(paths[-1]) if paths else None

    def begin(self, config: Config, steps_done: int) -> None:
        """Record the settings, and forget what was logged after the step that the run goes on from."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_manifest(self.manifest, FORMAT, {})
        write_text(self.config, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))
        for path in (self.metrics, self.scores):
            if path.exists():
                _drop_records_after(path, steps_done or -1)

    def prune(self, keep: int | None) -> None:
        for path in self.checkpoint_paths()[:-keep] if keep else []:
            remove_folder(path)


def append_record(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> list[dict[str, Any]]:
    """Without a last line that a kill cut short."""
    lines = path.read_text("utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]


def _drop_records_after(path: Path, step: int) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in read_records(path) if record["step"] <= step))
