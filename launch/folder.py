"""What one submission keeps in the run folder: the code and settings as they were, its logs, and how attempts ended."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path

import dinotrain
from dinotrain.config.fields import from_dict
from dinotrain.config.schema import Config
from dinotrain.runs.folder import RunFolder


class Ending(StrEnum):
    """Where ranks report several, the first of these counts."""

    REFUSED = "refused"  # by a problem that the user must fix
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    TIME_LIMIT = "time_limit"
    CRASHED = "crashed"  # no rank reported anything


class LaunchFolder:
    """Only the copy of the code in it reads it, so its files need no format version."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.code = path / "code"
        self._settings = path / "settings.json"
        self._command = path / "command.json"
        self._crashes = path / "crashes.json"

    @classmethod
    def create(cls, run: RunFolder, config: Config, command: Sequence[str] = ()) -> "LaunchFolder":
        run.launches.mkdir(parents=True, exist_ok=True)
        launch = cls(Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=run.launches.absolute())))
        shutil.copymode(run.launches, launch.path)
        package = Path(dinotrain.__file__).parent
        shutil.copytree(package, launch.code / package.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        launch._settings.write_text(json.dumps(asdict(config), indent=1))
        launch._command.write_text(json.dumps(command))
        return launch

    def config(self) -> Config:
        return from_dict(Config, json.loads(self._settings.read_bytes()))

    def command(self) -> list[str]:
        """Empty for training."""
        return json.loads(self._command.read_bytes())

    def report(self, ending: Ending) -> None:
        self._mark(ending).touch()

    def ending(self) -> Ending:
        """Of this attempt."""
        return next((ending for ending in Ending if self._mark(ending).exists()), Ending.CRASHED)

    def count_crash(self, saved_step: int) -> int:
        """The crashes since the run last got to a newer checkpoint, this one included."""
        steps = [*(json.loads(self._crashes.read_bytes()) if self._crashes.exists() else []), saved_step]
        self._crashes.write_text(json.dumps(steps))
        return steps.count(saved_step)

    def _mark(self, ending: Ending) -> Path:
        return self.path / f"attempt_{int(os.environ.get('SLURM_RESTART_COUNT', 0)) + 1}.{ending}"
