"""What one submission keeps in the run folder: the code and settings as they were, its logs, and how attempts ended."""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from dinotrain.config.fields import from_dict
from dinotrain.config.schema.training import Config
from dinotrain.runs.events import JOB_EVENTS, Kind, append_event
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import read_manifest, write_manifest, write_text
from dinotrain.utils.signals import attempts_before
from dinotrain.utils.url_secrets import without_secrets

FORMAT = 1  # of job.json, command.json and settings.json; only the launch's own copy of the code reads the rest
COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"
JOB_SUFFIX = ".job"  # after the `out` of a command that does not train, it names the folder of its launches
SMOKE = ["smoke"]  # a command
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW", re.IGNORECASE)


class Ending(StrEnum):
    """Where ranks report several, the first of these counts."""

    REFUSED = "refused"  # by a problem that the user must fix
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    TIME_LIMIT = "time_limit"
    CRASHED = "crashed"  # no rank reported anything


class LaunchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = RunFolder(path.parent.parent)
        self.code = path / "code"
        self.smoke_run = RunFolder(path / "run")
        self.events = path / JOB_EVENTS
        self._job = path / "job.json"
        self._suspects = path / "suspects.json"
        self._settings = path / "settings.json"
        self._command = path / "command.json"
        self._crashes = path / "crashes.json"

    @classmethod
    def create(
        cls, run: RunFolder, config: Config, command: Sequence[str] = (), packages: Sequence[Path] = ()
    ) -> "LaunchFolder":
        run.launches.mkdir(parents=True, exist_ok=True)
        launch = cls(Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=run.launches.absolute())))
        # The settings and the batch script will hold these lines. With a key among them, the folder stays private.
        if not any(map(_SECRET_VARIABLE.search, [*config.cluster.environment, *config.cluster.setup])):
            shutil.copymode(run.launches, launch.path)
        for package in (Path(__file__).absolute().parents[1], *packages):
            shutil.copytree(package, launch.code / package.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        if files := launch._copy_plugins(config.plugins):
            config = replace(config, plugins=files)
            if len(command) > 1:
                command = [word for word in command if not word.lstrip("+").startswith("plugins=")]
                command += [f"plugins={file}" for file in files]
        launch._settings.write_text(json.dumps(asdict(config), indent=1))
        launch._command.write_text(json.dumps(command))
        return launch

    def _copy_plugins(self, files: Sequence[str]) -> list[str]:
        """As they were when the settings were checked."""
        from dinotrain.plugins.loading import source_of

        copies = [self.code / "dinotrain_plugins" / str(number) / Path(file).name for number, file in enumerate(files)]
        for file, copy in zip(files, copies, strict=True):
            copy.parent.mkdir(parents=True)
            copy.write_bytes(source_of(file))
        return list(map(str, copies))

    @property
    def job_id(self) -> str | None:
        """None unless SLURM has taken it."""
        return read_manifest(self._job, FORMAT)["id"] if self._job.exists() else None

    @property
    def outcome(self) -> str | None:
        """`finished`, `stopped` or `failed`, once the job has decided that it is over."""
        return read_manifest(self._job, FORMAT).get("outcome") if self._job.exists() else None

    @property
    def recorded_at(self) -> float:
        return self._job.stat().st_mtime

    def record_job(self, job_id: str | None, outcome: str | None = None) -> None:
        write_manifest(self._job, FORMAT, {"id": job_id, "outcome": outcome})

    def config(self) -> Config:
        return from_dict(Config, json.loads(self._settings.read_bytes()))

    def command(self) -> list[str]:
        """Empty for training, SMOKE, or a module followed by the words for its `run_command`."""
        return json.loads(self._command.read_bytes())

    @property
    def trains(self) -> bool:
        """For real, or as a smoke test."""
        return self.command() in ([], SMOKE)

    def say(self, line: str, kind: Kind = Kind.NOTE, requeued: bool = False) -> None:
        with suppress(OSError):  # a full disk may be what it tells of
            line = append_event(self.events, line, kind, requeued=requeued)
        print(f"dinotrain: {line}", flush=True)

    def note(self, kind: str, text: str, hosts: Sequence[str]) -> None:
        """What this rank knows of why the attempt ends."""
        write_text(self._mark(f"{kind}_{os.environ.get('RANK', 0)}"), json.dumps([without_secrets(text), hosts]))

    def notes(self, kind: str) -> dict[int, tuple[str, list[str]]]:
        """Of this attempt, by rank."""
        files = self.path.glob(self._mark(f"{kind}_*").name)
        return {int(file.name.rpartition("_")[2]): json.loads(file.read_bytes()) for file in files}

    def report(self, ending: Ending) -> None:
        self._mark(ending).touch()

    def ending(self) -> Ending:
        """Of this attempt."""
        return next((ending for ending in Ending if self._mark(ending).exists()), Ending.CRASHED)

    def count_crash(self, saved_step: int) -> int:
        """The crashes since the run last got to a newer checkpoint, this one included."""
        return _extended(self._crashes, [saved_step]).count(saved_step)

    def suspect(self, hosts: Sequence[str]) -> list[str]:
        """All hosts that were blamed so far, these last."""
        return _extended(self._suspects, hosts)

    def _mark(self, name: str) -> Path:
        return self.path / f"attempt_{attempts_before() + 1}.{name}"


def launches_of(run: RunFolder) -> list[LaunchFolder]:
    """Oldest first."""
    commands = sorted(run.launches.glob("*/command.json"), key=lambda file: file.stat().st_mtime_ns)
    return [LaunchFolder(file.parent) for file in commands]


def _extended(file: Path, items: Sequence[Any]) -> list[Any]:
    every = [*(json.loads(file.read_bytes()) if file.exists() else []), *items]
    write_text(file, json.dumps(every))
    return every
