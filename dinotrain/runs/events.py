"""The dated lines of a run's logs: its own, and those in which its jobs say how each attempt ended."""

import re
import time
from pathlib import Path
from typing import NamedTuple

from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import naming

JOB_EVENTS = "events.log"  # in each folder of `RunFolder.launches`
_DATED = re.compile(r"(\d\S+ \d\S+) (?!step \d)(.*)")


class Event(NamedTuple):
    when: str
    what: str


def append_line(log: Path, line: str) -> str:
    """Returns the line as it was written: a file's name in it need not be valid text."""
    line = line.encode(errors="backslashreplace").decode()
    with naming(log), log.open("a", encoding="utf-8") as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
    return line


def read_events(log: Path) -> list[Event]:
    """All lines but those with a step's figures."""
    if not log.exists():
        return []
    with log.open(encoding="utf-8", errors="replace") as file:
        return [Event(*found.groups()) for found in map(_DATED.match, file) if found]


def notable_events(run: RunFolder) -> list[Event]:
    """Warnings, errors, stops and restarts, oldest first."""
    own = [event for event in read_events(run.log) if re.match(r"warning: |error: |resuming from|SIG\w+: ", event.what)]
    of_jobs = [event for log in run.launches.glob(f"*/{JOB_EVENTS}") for event in read_events(log)]
    return sorted([*own, *of_jobs], key=lambda event: event.when)


def restart_steps(events: list[Event]) -> list[int]:
    return [int(found[1]) for event in events if (found := re.fullmatch(r"resuming from step (\d+)", event.what))]
