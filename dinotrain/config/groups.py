"""The Hydra groups that a command line may choose from: the package's files, and those in the user's folder."""

import os
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from dinotrain.config.paths import check_path
from dinotrain.errors import UserError

GROUPS = ("recipe", "model", "data", "cluster")


def user_folder(config_dir: str | None) -> Path | None:
    """The folder with the user's `recipe/`, `cluster/` and so on: `--config-dir`, or else DINOTRAIN_CONF."""
    name = config_dir or os.environ.get("DINOTRAIN_CONF")
    if not name:
        return None
    check_path("--config-dir ", name)
    folder = Path(name).expanduser().absolute()
    label = "--config-dir " if config_dir else "DINOTRAIN_CONF="
    if not folder.is_dir():
        raise UserError(f"{label}{name} is not a folder")
    if not any((folder / group).is_dir() for group in GROUPS):
        raise UserError(f"{label}{name} has none of the folders {', '.join(GROUPS)}")
    return folder


def group_options(group: str, folder: Path | None = None) -> list[str]:
    """The names that `group=NAME` may take."""
    built_in = _yaml_names(files("dinotrain.conf") / group)
    if not folder or not (folder / group).is_dir():
        return sorted(built_in)

    user_names = _yaml_names(folder / group)
    if clashes := built_in & user_names:  # Hydra would silently take the package's file
        raise UserError(f"{folder / group / min(clashes)}.yaml has the name of a built-in {group}; rename it")
    if misnamed := sorted((folder / group).glob("[!.]*.yml")):
        raise UserError(f"{misnamed[0]} must end in .yaml, or Hydra does not find it")
    return sorted(built_in | user_names)


def _yaml_names(folder: Traversable) -> set[str]:
    names = [entry.name for entry in folder.iterdir()]
    return {name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and not name.startswith(".")}
