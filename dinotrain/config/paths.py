"""Settings that are paths: which ones are valid, and where a stored relative path leads.

A stored relative path starts at the working directory of the run's last start, `record.cwd`. If nothing is there, the
value stays as it was written, as if it were given on this command line. That keeps a Hugging Face id intact, and lets a
project that has moved resume from its new folder. No other place is searched.
"""

import copy
import errno
import glob
import os
from pathlib import Path

from dinotrain.config.fields import assign, leaves
from dinotrain.config.schema.data import NAMED_SOURCES
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url


def check_path(label: str, path: str, takes_url: bool = False) -> None:
    """Refuses a path that can never be opened. In the message, `label` comes before the path, as in "out="."""
    if is_url(path):
        if takes_url:
            return
        raise UserError(
            f"{label}{path} is a URL, and must be a local path; only images, runs and their weights may lie at a URL"
        )
    if os.path.expanduser(path).startswith("~"):  # noqa: PTH111 (Path.expanduser would raise)
        raise UserError(f"{label}{path} names the home of an unknown user; write ~/{path[1:]} or ./{path}")
    for parent in Path(path).expanduser().parents:
        if os.path.isfile(parent):  # noqa: PTH113 (Path.is_file may raise)
            raise UserError(f"{label}{path} lies within {parent}, which is a file and no folder")
    try:
        Path(path).expanduser().stat()
    except ValueError as error:
        raise UserError(f"{label}{path!r} cannot be the name of a file here: {error}") from error
    except OSError as error:  # the code that opens the path handles the other errors
        if error.errno == errno.ELOOP:
            raise UserError(f"{label}{path} is or lies within a link that leads back to itself") from error


def rebase_paths(stored: Config) -> Config:
    """A copy of stored settings whose relative paths lead where they did, from any working directory."""
    config = copy.deepcopy(stored)
    if not stored.record.cwd:  # the oldest runs did not record it
        return config
    stored_cwd = Path(stored.record.cwd)
    for key, path, info in leaves(stored):
        if not (info.is_path and path and key != "run.dir" and _is_relative(path)):
            continue
        if not is_gone(str(stored_cwd / path)) and stored_cwd.resolve() != Path.cwd():
            assign(config, key, str(stored_cwd / path))
    return config


def is_same_path(stored_path: str | None, new_path: str | None, stored_cwd: str | None) -> bool:
    """Whether both are written alike or lead to one place. A relative `stored_path` starts at `stored_cwd`."""
    if stored_path is None or new_path is None:
        return stored_path == new_path
    if Path(stored_path) == Path(new_path):
        return True
    stored_place = Path(stored_cwd or ".") / Path(stored_path).expanduser()
    return stored_place.resolve() == Path(new_path).expanduser().resolve()


def is_gone(path: str | None) -> bool:
    """Whether a path is unset, or is local and does not exist. For a pattern, the folder before it must exist."""
    if path is None:
        return True
    if is_url(path) or path.startswith(NAMED_SOURCES):
        return False
    fixed_part = Path(path).expanduser()
    while glob.has_magic(str(fixed_part)) or "{" in str(fixed_part):
        fixed_part = fixed_part.parent
    return not os.path.lexists(fixed_part)


def _is_relative(path: str) -> bool:
    return not is_url(path) and not path.startswith(("/", "~", *NAMED_SOURCES))
