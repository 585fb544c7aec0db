"""The folder of one launch, below its run folder: a copy of the code and settings, the logs, and how attempts ended.

An attempt is one start of the job. Each requeue begins another attempt.
"""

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
from typing import Any, NamedTuple

from dinotrain.config.fields import from_dict
from dinotrain.config.schema.training import Config
from dinotrain.runs.events import JOB_EVENTS, Kind, append_event
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import read_manifest, write_manifest, write_text
from dinotrain.utils.signals import attempts_before
from dinotrain.utils.url_secrets import without_secrets

# The version of job.json, command.json and settings.json. Only the launch's copy of the code reads the other files.
FORMAT = 1
COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"
JOB_SUFFIX = ".job"  # a command other than `train` keeps its launches in the folder `<out>.job`
SMOKE = ["smoke"]  # the stored command of a smoke test
_PACKAGE = Path(__file__).absolute().parents[1]
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW", re.IGNORECASE)


class Ending(StrEnum):
    """How an attempt ended. If its ranks record different endings, the first in this list counts."""

    REFUSED = "refused"  # the user must fix a problem first
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    TIME_LIMIT = "time_limit"
    CRASHED = "crashed"  # no rank recorded an ending


class FailureKind(StrEnum):
    REFUSAL = "refusal"  # another attempt would fail in the same way
    STALL = "stall"  # a rank or the storage stopped answering
    ERROR = "error"  # an unexpected exception


class FailureCause(NamedTuple):
    cause: str
    hosts: Sequence[str] = ()  # the hosts that are to blame, if any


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
        """Makes a new launch folder, with copies of dinotrain, of `packages`, of the plug-ins and of the settings."""
        run.launches.mkdir(parents=True, exist_ok=True)
        launch = cls(Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=run.launches.absolute())))
        # The new folder is private. It stays so if the stored settings and the batch script may hold a secret.
        if not any(_SECRET_VARIABLE.search(text) for text in (*config.cluster.environment, *config.cluster.setup)):
            shutil.copymode(run.launches, launch.path)
        for package in (_PACKAGE, *packages):
            shutil.copytree(package, launch.code / package.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        if files := launch._copy_plugins(config.plugins):
            config = replace(config, plugins=files)
            if len(command) > 1:  # a command other than `train` reads its settings from its arguments
                command = [argument for argument in command if not argument.lstrip("+").startswith("plugins=")]
                command += [f"plugins={file}" for file in files]
        launch._settings.write_text(json.dumps(asdict(config), indent=1))
        launch._command.write_text(json.dumps(command))
        return launch

    def _copy_plugins(self, files: Sequence[str]) -> list[str]:
        """Copies the plug-ins' source as it was when the settings were checked. Returns the paths of the copies."""
        from dinotrain.plugins.loading import source_of

        copies = [self.code / "dinotrain_plugins" / str(number) / Path(file).name for number, file in enumerate(files)]
        for file, copy in zip(files, copies, strict=True):
            copy.parent.mkdir(parents=True)
            copy.write_bytes(source_of(file))
        return [str(copy) for copy in copies]

    @property
    def job_id(self) -> str | None:
        """The id of the SLURM job. It is None for a local launch, and until SLURM has accepted the job."""
        return read_manifest(self._job, FORMAT)["id"] if self._job.exists() else None

    @property
    def outcome(self) -> str | None:
        """`finished`, `stopped` or `failed`, once the job has decided that it is over."""
        return read_manifest(self._job, FORMAT).get("outcome") if self._job.exists() else None

    @property
    def recorded_at(self) -> float:
        """When the job's id or its outcome was last recorded."""
        return self._job.stat().st_mtime

    def record_job(self, job_id: str | None, outcome: str | None = None) -> None:
        write_manifest(self._job, FORMAT, {"id": job_id, "outcome": outcome})

    def config(self) -> Config:
        return from_dict(Config, json.loads(self._settings.read_bytes()))

    def command(self) -> list[str]:
        """An empty list for training, SMOKE, or a module's name followed by the arguments of its `run_command`."""
        return json.loads(self._command.read_bytes())

    @property
    def trains(self) -> bool:
        """Whether the job trains, either for real or as a smoke test."""
        return self.command() in ([], SMOKE)

    @property
    def is_smoke_test(self) -> bool:
        return self.command() == SMOKE

    def say(self, line: str, kind: Kind = Kind.NOTE, requeued: bool = False) -> None:
        """Prints a line, and adds it to the launch's events."""
        with suppress(OSError):  # the line may be the report of a full disk
            line = append_event(self.events, line, kind, requeued=requeued)
        print(f"dinotrain: {line}", flush=True)

    def record_failure(self, kind: str, cause: str, hosts: Sequence[str]) -> None:
        """Stores this rank's reason for ending the attempt. `kind` is a FailureKind."""
        rank = os.environ.get("RANK", 0)
        write_text(self._attempt_file(f"{kind}_{rank}"), json.dumps([without_secrets(cause), hosts]))

    def failures(self, kind: str) -> dict[int, FailureCause]:
        """This attempt's failures of one FailureKind, by rank."""
        failures = {}
        for file in self.path.glob(self._attempt_file(f"{kind}_*").name):
            rank = int(file.name.rpartition("_")[2])
            failures[rank] = FailureCause(*json.loads(file.read_bytes()))
        return failures

    def record_ending(self, ending: Ending) -> None:
        self._attempt_file(ending).touch()

    def ending(self) -> Ending:
        """How this attempt ended."""
        for ending in Ending:
            if self._attempt_file(ending).exists():
                return ending
        return Ending.CRASHED

    def count_crash(self, saved_step: int) -> int:
        """Records a crash. Returns the number of crashes since the run last reached a newer checkpoint."""
        return _append_to_json_list(self._crashes, [saved_step]).count(saved_step)

    def add_suspects(self, hosts: Sequence[str]) -> list[str]:
        """Records the hosts that are blamed for a crash. Returns all hosts that were blamed so far, latest last."""
        return _append_to_json_list(self._suspects, hosts)

    def _attempt_file(self, name: str) -> Path:
        return self.path / f"attempt_{attempts_before() + 1}.{name}"


def launches_of(run: RunFolder) -> list[LaunchFolder]:
    """The launches of a run, oldest first."""
    commands = sorted(run.launches.glob("*/command.json"), key=lambda file: file.stat().st_mtime_ns)
    return [LaunchFolder(file.parent) for file in commands]


def _append_to_json_list(file: Path, items: Sequence[Any]) -> list[Any]:
    """Returns the whole list."""
    stored = json.loads(file.read_bytes()) if file.exists() else []
    stored.extend(items)
    write_text(file, json.dumps(stored))
    return stored
