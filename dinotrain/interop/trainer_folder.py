"""The output folder of the DINOv2 and DINOv3 trainers: its file names, and its config.yaml."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.fields import flattened
from dinotrain.config.yaml_limits import check_yaml
from dinotrain.errors import UserError

SETTINGS_FILE = "config.yaml"
TEACHER_FILE = "teacher_checkpoint.pth"
SHARDED_TEACHER_FOLDER = "sharded_teacher_checkpoint"
NORM_EPS = {"layernorm": 1e-6, "layernormbf16": 1e-5}  # by the value of `student.norm_layer`
_MAX_SETTINGS_BYTES = 1 << 20


def find_settings_file(checkpoint: Path) -> Path | None:
    """The config.yaml beside a checkpoint, or that of the output folder whose `ckpt/` or `eval/` holds it."""
    parents = checkpoint.absolute().parents
    folders = [parents[0]]
    folders += [parent.parent for parent in parents[:2] if parent.name in ("ckpt", "eval")]
    for folder in folders:
        if (folder / SETTINGS_FILE).is_file():
            return folder / SETTINGS_FILE
    return None


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the settings by dotted key. No interpolation is resolved, and nothing in the file is run."""
    if path.stat().st_size > _MAX_SETTINGS_BYTES:
        raise UserError(f"{path} is larger than {_MAX_SETTINGS_BYTES >> 20} MiB, so it is no trainer's settings")
    data = path.read_bytes()
    check_yaml(data, str(path))
    try:
        # PyYAML alone would read 1e-5 as a string.
        content = OmegaConf.to_container(OmegaConf.create(data.decode("utf-8-sig")))
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError, AssertionError) as error:
        raise UserError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} holds no settings")
    return dict(flattened(content))
