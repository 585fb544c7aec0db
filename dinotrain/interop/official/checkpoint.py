"""Finds an official trainer's checkpoint and its settings, in the file or folder that the user names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinotrain.errors import UserError
from dinotrain.interop.files.sharded import is_sharded, newest_sharded, read_sharded
from dinotrain.interop.files.tensor_files import Tensors, read_tensors
from dinotrain.interop.trainer_folder import (
    SETTINGS_FILE,
    SHARDED_TEACHER_FOLDER,
    TEACHER_FILE,
    find_settings_file,
    read_settings,
)


@dataclass(frozen=True)
class OfficialCheckpoint:
    path: Path
    tensors: Tensors
    settings: dict[str, Any]  # by dotted key
    settings_path: Path

    @property
    def is_dino_or_ibot(self) -> bool:
        """DINO and iBOT keep their arguments in the checkpoint. DINOv2 and DINOv3 have a config.yaml."""
        return self.settings_path == self.path

    def steps_done(self) -> int:
        """For DINOv2 and DINOv3, which number a checkpoint by its last step, counted from 0."""
        iteration = self.tensors.values.get("iteration")
        if isinstance(iteration, int):
            return iteration + 1
        eval_folder = re.fullmatch(r"(?:training|manual)_(\d+)", self.path.absolute().parent.name)
        return int(eval_folder[1]) + 1 if eval_folder else 0


def open_official_checkpoint(source: Path) -> OfficialCheckpoint:
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if (source / "run.json").exists() or (source / "checkpoint.json").exists():
        raise UserError(
            f"{source} is dinotrain's own; resume it with `dinotrain train run.dir=`, or fork it with run.from="
        )
    path = _newest_checkpoint(source)
    tensors = read_sharded(path) if path.is_dir() else read_tensors([path])
    arguments = {key.removeprefix("args."): value for key, value in tensors.values.items() if key.startswith("args.")}
    if arguments:
        return OfficialCheckpoint(path, tensors, arguments, settings_path=path)
    settings_path = find_settings_file(path)
    if not settings_path:
        raise UserError(f"{path} has no {SETTINGS_FILE} beside it or in its output folder; copy that run's there")
    return OfficialCheckpoint(path, tensors, read_settings(settings_path), settings_path)


def _newest_checkpoint(source: Path) -> Path:
    """A whole training checkpoint is preferred to a teacher that was saved for evaluation."""
    if source.is_file() or is_sharded(source):
        return source
    if sharded := newest_sharded(source):
        return sharded
    # A longer name has a larger step number.
    eval_folders = sorted(source.glob("eval/training_*"), key=lambda path: (len(path.name), path.name), reverse=True)
    for folder in (source, *eval_folders):
        for name in ("checkpoint.pth", TEACHER_FILE, SHARDED_TEACHER_FOLDER):
            if (folder / name).exists():
                return folder / name
    raise UserError(
        f"{source} holds no ckpt/N, checkpoint.pth or {TEACHER_FILE}; to translate only the settings, name a .yaml file"
    )
