"""`--multirun`: a job for each combination of values, in Hydra's notation, with a folder each."""

import itertools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from dinotrain.config.overrides import unquoted
from dinotrain.errors import UserError
from dinotrain.utils.signals import FROM_TERMINAL, StopRequests

MOST_JOBS = 1000
_LONGEST_NAME = 200


class Job(NamedTuple):
    swept: list[str]
    words: list[str]  # all of them, with its folder


def sweep(words: Sequence[str], folder_key: str) -> list[Job]:
    """The jobs' folders lie within the one that `folder_key` gives, and are named by the values that are swept."""
    options = [_alternatives(word) for word in words]
    places = [place for place, own in enumerate(options) if len(own) > 1]
    if not places:
        raise UserError("--multirun needs a setting with several values, like seed=0,1,2 or 'seed=range(3)'")
    keys = [word.lstrip("+").partition("=")[0] for word in words]
    for key in (keys[place] for place in places if keys.count(keys[place]) > 1 or keys[place] == folder_key):
        raise UserError(f"{key} cannot be swept" + " and given again" * (key != folder_key))
    combinations = list(itertools.islice(itertools.product(*options), MOST_JOBS + 1))
    if len(combinations) > MOST_JOBS:
        raise UserError(f"a sweep may have at most {MOST_JOBS:,} jobs")
    given = {key: unquoted(own[0].partition("=")[2]) for key, own in zip(keys, options, strict=True) if len(own) == 1}
    root = given.get(folder_key) or f"runs/{given.get('name') or given.get('recipe') or 'all'}-sweep"
    if folder_key not in given and folder_key != "run.dir":
        raise UserError(f"give {folder_key}=FOLDER, which gets a folder for each job")
    if (Path(root).expanduser() / "run.json").exists():
        raise UserError(f"run.dir={root} holds a run; a sweep needs a folder to put its runs in")
    jobs: dict[str, Job] = {}
    for chosen in combinations:
        swept = [chosen[place] for place in places]
        if (name := _folder_name(swept)) in jobs:
            raise UserError(f"{' '.join(jobs[name].swept)} and {' '.join(swept)} would share the folder {name}")
        own = [word for key, word in zip(keys, chosen, strict=True) if key != folder_key]
        jobs[name] = Job(swept, [*own, f"{folder_key}={os.path.join(root, name)}"])  # noqa: PTH118 (it may be a URL)
    return list(jobs.values())


def run_apart(arguments: Sequence[str]) -> int:
    """For a local launch, which becomes its job and so would never come back. A stop signal ends the sweep too."""
    requests, passed_on = StopRequests(), set(FROM_TERMINAL)  # a terminal sends those to both
    with requests.listening(), subprocess.Popen([sys.executable, "-m", "dinotrain", *arguments]) as job:
        while True:
            try:
                status = job.wait(0.5)
            except subprocess.TimeoutExpired:
                for number in requests.received - passed_on:
                    job.send_signal(number)
                    passed_on.add(signal.Signals(number))
            else:
                return status or next((128 + number for number in requests.received), 0)


def _alternatives(word: str) -> list[str]:
    key, equals, value = word.partition("=")
    if not equals or key.lstrip("+") == "plugins" or os.path.lexists(value):
        return [word]
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:  # as a path may be
        return [word]
    if not override.is_sweep_override():
        return [word]
    if not override.is_discrete_sweep() or value.startswith("glob("):
        raise UserError(f"{word} must list its values, like 1,2,3 or range(1,4)")
    if not re.search(r"[][(){}'\"\\]", value):  # Hydra would write 1e-3 as 0.001, and a folder 007 as 7
        return [f"{key}={one.strip()}" for one in value.split(",")]
    return [f"{key}={one}" for one in itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)]


def _folder_name(swept: Sequence[str]) -> str:
    name = "_".join(re.sub(r"[^\w.=+-]+", "-", word.lstrip("+")).rstrip("-") for word in swept)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        raise UserError(f"the swept values make a folder's name longer than {_LONGEST_NAME} bytes: {name[:80]}...")
    return name
