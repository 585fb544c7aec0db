"""`--multirun`: runs a job for each combination of values, which are written in Hydra's notation."""

import gc
import itertools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from dinotrain.cli.commands import COMMANDS
from dinotrain.cli.invocation import Invocation
from dinotrain.cli.prepare import prepare_job
from dinotrain.config.overrides import override_key, override_value, unquoted
from dinotrain.errors import UserError
from dinotrain.utils.process_state import process_restored
from dinotrain.utils.signals import FROM_TERMINAL, StopRequests

_MAX_JOBS = 1000
_MAX_FOLDER_NAME_BYTES = 200


class SweepJob(NamedTuple):
    swept: list[str]  # the overrides that differ between the jobs
    arguments: list[str]  # all arguments, including the job's folder


def run_sweep(invocation: Invocation) -> int:
    """Checks the settings of all jobs, and then runs them in turn until one fails."""
    jobs = sweep(invocation.arguments, _folder_key(invocation))
    runs = [_prepare_sweep_job(invocation, job) for job in jobs]
    for number, (job, run) in enumerate(zip(jobs, runs, strict=True), start=1):
        if os.environ.get("RANK", "0") == "0":
            print(f"job {number} of {len(jobs)}: {' '.join(job.swept)}", flush=True)
        with process_restored():
            status = run()
        if status:
            return status
        gc.collect()  # the networks have reference cycles, which would keep their memory from the next job
    return 0


def sweep(arguments: Sequence[str], folder_key: str) -> list[SweepJob]:
    """The jobs of a sweep. Each has a folder within the one that `folder_key` gives, named by its swept values."""
    alternatives = [_expand(argument) for argument in arguments]
    swept_positions = [position for position, options in enumerate(alternatives) if len(options) > 1]
    _check_swept_keys(arguments, swept_positions, folder_key)
    combinations = list(itertools.islice(itertools.product(*alternatives), _MAX_JOBS + 1))
    if len(combinations) > _MAX_JOBS:
        raise UserError(f"a sweep may have at most {_MAX_JOBS:,} jobs")
    root = _root_folder([options[0] for options in alternatives if len(options) == 1], folder_key)

    jobs: dict[str, SweepJob] = {}
    for combination in combinations:
        swept = [combination[position] for position in swept_positions]
        name = _folder_name(swept)
        if name in jobs:
            raise UserError(f"{' '.join(jobs[name].swept)} and {' '.join(swept)} would share the folder {name}")
        folder = os.path.join(root, name)  # noqa: PTH118 (it may be a URL)
        others = [argument for argument in combination if override_key(argument) != folder_key]
        jobs[name] = SweepJob(swept, [*others, f"{folder_key}={folder}"])
    return list(jobs.values())


def _folder_key(invocation: Invocation) -> str:
    folder_keys = {name: command.sweep_folder_key for name, command in COMMANDS.items() if command.sweep_folder_key}
    name = invocation.launched_command or invocation.name
    if name not in folder_keys:
        raise UserError(f"--multirun is for {', '.join(folder_keys)}, not for {name}")
    return folder_keys[name]


def _prepare_sweep_job(invocation: Invocation, job: SweepJob) -> Callable[[], int]:
    try:
        prepared = prepare_job(replace(invocation, arguments=list(job.arguments), notices=[]))
    except UserError as error:
        raise UserError(f"with {' '.join(job.swept)}: {error}") from error
    if invocation.dry or not prepared.is_local_launch:
        return prepared.run

    # A local launch would replace this process, and so end the sweep.
    arguments = ["launch"]
    if invocation.smoke:
        arguments.append("--smoke")
    if invocation.config_dir:
        arguments.append(f"--config-dir={invocation.config_dir}")
    return partial(_run_in_subprocess, [*arguments, *job.arguments])


def _run_in_subprocess(arguments: Sequence[str]) -> int:
    """Passes stop signals on to the job. After one of them the status is not 0, which ends the sweep."""
    requests = StopRequests()
    delivered = set(FROM_TERMINAL)  # a terminal sends these to both processes itself
    with requests.listening(), subprocess.Popen([sys.executable, "-m", "dinotrain", *arguments]) as job:
        while job.returncode is None:
            try:
                job.wait(0.5)
            except subprocess.TimeoutExpired:
                for number in requests.received - delivered:
                    job.send_signal(number)
                    delivered.add(signal.Signals(number))
        if job.returncode == 0 and requests.received:
            return 128 + min(requests.received)
        return job.returncode


def _expand(argument: str) -> list[str]:
    """`seed=0,1` becomes `seed=0` and `seed=1`. Any other argument is its only alternative."""
    key, equals, value = argument.partition("=")
    if not equals or override_key(argument) == "plugins" or os.path.lexists(value):
        return [argument]
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:  # a path need not follow Hydra's grammar
        return [argument]
    if not override.is_sweep_override():
        return [argument]
    if not override.is_discrete_sweep() or value.startswith("glob("):
        raise UserError(f"{argument} must list its values, like 1,2,3 or range(1,4)")

    # A plain list is split here, because Hydra would rewrite 1e-3 as 0.001, and a folder 007 as 7.
    is_plain_list = not re.search(r"[][(){}'\"\\]", value)
    if is_plain_list:
        return [f"{key}={item.strip()}" for item in value.split(",")]
    return [f"{key}={item}" for item in itertools.islice(override.sweep_string_iterator(), _MAX_JOBS + 1)]


def _check_swept_keys(arguments: Sequence[str], swept_positions: Sequence[int], folder_key: str) -> None:
    if not swept_positions:
        raise UserError("--multirun needs a setting with several values, like seed=0,1,2 or 'seed=range(3)'")
    keys = [override_key(argument) for argument in arguments]
    for position in swept_positions:
        key = keys[position]
        if key == folder_key:
            raise UserError(f"{key} cannot be swept")
        if keys.count(key) > 1:
            raise UserError(f"{key} cannot be swept and given again")


def _root_folder(fixed_arguments: Sequence[str], folder_key: str) -> str:
    given = {override_key(argument): unquoted(override_value(argument)) for argument in fixed_arguments}
    if folder_key not in given and folder_key != "run.dir":
        raise UserError(f"give {folder_key}=FOLDER, which gets a folder for each job")
    name = given.get("name") or given.get("recipe") or "all"
    root = given.get(folder_key) or f"runs/{name}-sweep"
    if (Path(root).expanduser() / "run.json").exists():
        raise UserError(f"run.dir={root} holds a run; a sweep needs a folder to put its runs in")
    return root


def _folder_name(swept: Sequence[str]) -> str:
    parts = [re.sub(r"[^\w.=+-]+", "-", override.lstrip("+")).rstrip("-") for override in swept]
    name = "_".join(parts)
    if len(os.fsencode(name)) > _MAX_FOLDER_NAME_BYTES:
        raise UserError(
            f"the swept values make a folder's name longer than {_MAX_FOLDER_NAME_BYTES} bytes: {name[:80]}..."
        )
    return name
