"""The events of a run or a launch. Each is written twice: to the log for people, and to `events.jsonl` for programs."""

import json
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from dinotrain.errors import WarningLine
from dinotrain.legacy.logs import events_in_old_log
from dinotrain.runs.folder import EVENTS, RunFolder
from dinotrain.utils.files import naming, write_text
from dinotrain.utils.url_secrets import without_secrets

FORMAT = 1
JOB_EVENTS = "events.log"  # the log in each folder below `RunFolder.launches`


class Kind(StrEnum):
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"
    RESUME = "resume"
    STOP = "stop"  # a signal stopped the run
    END = "end"  # the run reached its last step, or run.stop_at


class Event(NamedTuple):
    when: str
    what: str
    kind: str = Kind.NOTE
    step: int | None = None
    requeued: bool = False


def append_line(log: Path, line: str) -> str:
    """Appends a line to the log only. Returns the line as written: a file name that is not valid text is escaped."""
    line = line.encode(errors="backslashreplace").decode()
    with naming(log), log.open("a", encoding="utf-8") as file:
        file.write(f"{_timestamp()} {line}\n")
    return line


def append_event(log: Path, line: str, kind: Kind = Kind.NOTE, step: int | None = None, requeued: bool = False) -> str:
    """Appends a line to the log and to the `events.jsonl` beside it. Returns the line as written."""
    events_file = log.with_name(EVENTS)
    if not events_file.exists():
        _convert_old_log(log, events_file)
    written = append_line(log, line)
    event = Event(_timestamp(), written, kind_of(line, kind), step, requeued)
    with naming(events_file), events_file.open("a", encoding="utf-8") as file:
        file.write(event_line(event))
    return written


def _convert_old_log(log: Path, events_file: Path) -> None:
    """Keeps the earlier events of a run that began with a release that wrote only the log."""
    if events := read_events(log):
        write_text(events_file, "".join(event_line(event) for event in events))


def kind_of(line: str, otherwise: Kind = Kind.NOTE) -> Kind:
    return Kind.WARNING if isinstance(line, WarningLine) else otherwise


def event_line(event: Event) -> str:
    """The event as a line of `events.jsonl`."""
    return json.dumps({"format": FORMAT, **event._asdict()}) + "\n"


def read_events(log: Path) -> list[Event]:
    """The events that belong to a log. Lines that a kill has damaged are skipped."""
    events_file = log.with_name(EVENTS)
    if not events_file.exists():
        return [Event(**fields) for fields in events_in_old_log(log)]
    events = []
    with events_file.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                stored = json.loads(line.lstrip(b"\0"))
                events.append(Event(**{name: stored[name] for name in Event._fields}))
    return events


def notable_events(run: RunFolder) -> list[Event]:
    """The run's warnings, errors, stops and restarts, and all events of its launches, oldest first."""
    events = [event for event in read_events(run.log) if event.kind not in (Kind.NOTE, Kind.END)]
    for log in run.launches.glob(f"*/{JOB_EVENTS}"):
        events += read_events(log)
    # Older releases logged URLs with their passwords.
    events = [event._replace(what=without_secrets(event.what)) for event in events]
    return sorted(events, key=lambda event: event.when)


def restart_steps(events: list[Event]) -> list[int]:
    """The steps from which the run was resumed."""
    return [event.step or 0 for event in events if event.kind == Kind.RESUME]


def _timestamp() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
