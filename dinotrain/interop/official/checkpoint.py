"""Finds, in what the user names, the official checkpoint and its settings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinotrain.errors import UserError
from dinotrain.interop.files.sharded import is_sharded, newest_sharded, read_sharded
from dinotrain.interop.files.tensor_files import Tensors, read_tensors
from dinotrain.interop.official.settings.translation import read_settings
from dinotrain.interop.official.teacher_export import SETTINGS_FILE, TEACHER_FILE
from dinotrain.weights.third_party import settings_near


@dataclass(frozen=True)
class Found:
    path: Path  # of the checkpoint
    tensors: Tensors
    settings: dict[str, Any]  # by dotted key
    settings_path: Path

    @property
    def is_first_generation(self) -> bool:
        """DINO and iBOT keep their arguments in the checkpoint."""
        return self.settings_path == self.path

    def steps_done(self) -> int:
        """Of DINOv2 or DINOv3, which number a checkpoint by its last step, counted from 0."""
        if isinstance(iteration := self.tensors.values.get("iteration"), int):
            return iteration + 1
        named = re.fullmatch(r"(?:training|manual)_(\d+)", self.path.absolute().parent.name)
        return int(named[1]) + 1 if named else 0


def find_official(source: Path) -> Found:
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if (source / "run.json").exists() or (source / "checkpoint.json").exists():
        raise UserError(
            f"{source} is dinotrain's own; resume it with `dinotrain train run.dir=`, or fork it with run.from="
        )
    path = _checkpoint_in(source)
    tensors = read_sharded(path) if path.is_dir() else read_tensors([path])
    if arguments := {key.removeprefix("args."): one for key, one in tensors.values.items() if key.startswith("args.")}:
        return Found(path, tensors, arguments, path)
    if not (settings := settings_near(path)):
        raise UserError(f"{path} has no {SETTINGS_FILE} beside it or in its output folder; copy that run's there")
    return Found(path, tensors, read_settings(settings), settings)


def _checkpoint_in(source: Path) -> Path:
    if source.is_file() or is_sharded(source):
        return source
    evaluated = sorted(source.glob("eval/training_*"), key=lambda path: (len(path.name), path.name), reverse=True)
    names = "checkpoint.pth", TEACHER_FILE, "sharded_teacher_checkpoint"
    files = (folder / name for folder in (source, *evaluated) for name in names)
    if found := newest_sharded(source) or next(filter(Path.exists, files), None):
        return found
    raise UserError(
        f"{source} holds no ckpt/N, checkpoint.pth or {TEACHER_FILE}; to translate only the settings, name a .yaml file"
    )
