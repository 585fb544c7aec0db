"""The Hydra groups that a command line may choose from: the package's own files, and those of the user."""

import os
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from dinotrain.config.validate import check_path
from dinotrain.errors import UserError

GROUPS = ("recipe", "model", "data", "cluster")


def user_folder(given: str | None) -> Path | None:
    name = given or os.environ.get("DINOTRAIN_CONF")
    if not name:
        return None
    check_path("--config-dir ", name)
    folder = Path(name).expanduser().absolute()
    if not any((folder / group).is_dir() for group in GROUPS):
        problem = f"has none of the folders {', '.join(GROUPS)}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{'--config-dir ' if given else 'DINOTRAIN_CONF='}{name} {problem}")
    return folder


def group_options(group: str, folder: Path | None = None) -> list[str]:
    names = _names(files("dinotrain.conf") / group)
    if folder and (folder / group).is_dir():
        own = _names(folder / group)
        for name in names & own:  # Hydra would silently take the package's
            raise UserError(f"{folder / group / name}.yaml has the name of a built-in {group}; rename it")
        for path in (folder / group).glob("[!.]*.yml"):
            raise UserError(f"{path} must end in .yaml, or Hydra does not find it")
        names |= own
    return sorted(names)


def _names(folder: Traversable) -> set[str]:
    names = (entry.name for entry in folder.iterdir())
    return {name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and not name.startswith(".")}
