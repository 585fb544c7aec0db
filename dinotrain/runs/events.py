"""What happened in a run or a launch. People read the log; programs read `events.jsonl` beside it."""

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
JOB_EVENTS = "events.log"  # in each folder of `RunFolder.launches`


class Kind(StrEnum):
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"
    RESUME = "resume"
    STOP = "stop"  # by a signal
    END = "end"  # at the last step, or at run.stop_at


class Event(NamedTuple):
    when: str
    what: str
    kind: str = Kind.NOTE
    step: int | None = None
    requeued: bool = False


def append_line(log: Path, line: str) -> str:
    """To the log alone. Returns the line as it was written: a file's name in it need not be valid text."""
    line = line.encode(errors="backslashreplace").decode()
    with naming(log), log.open("a", encoding="utf-8") as file:
        file.write(f"{_now()} {line}\n")
    return line


def append_event(log: Path, line: str, kind: Kind = Kind.NOTE, step: int | None = None, requeued: bool = False) -> str:
    """To the log and to its events. Returns the line as it was written."""
    if not (events := log.with_name(EVENTS)).exists() and (older := read_events(log)):
        write_text(events, "".join(map(event_line, older)))
    event = Event(_now(), append_line(log, line), kind_of(line, kind), step, requeued)
    with naming(events), events.open("a", encoding="utf-8") as file:
        file.write(event_line(event))
    return event.what


def kind_of(line: str, otherwise: Kind = Kind.NOTE) -> Kind:
    return Kind.WARNING if isinstance(line, WarningLine) else otherwise


def event_line(event: Event) -> str:
    return json.dumps({"format": FORMAT, **event._asdict()}) + "\n"


def read_events(log: Path) -> list[Event]:
    """Without the lines that a kill has damaged."""
    if not (path := log.with_name(EVENTS)).exists():
        return [Event(*fields) for fields in events_in_old_log(log)]
    events = []
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                stored = json.loads(line.lstrip(b"\0"))
                events.append(Event(*(stored[name] for name in Event._fields)))
    return events


def notable_events(run: RunFolder) -> list[Event]:
    """Warnings, errors, stops and restarts, oldest first."""
    own = [event for event in read_events(run.log) if event.kind not in (Kind.NOTE, Kind.END)]
    of_jobs = [event for log in run.launches.glob(f"*/{JOB_EVENTS}") for event in read_events(log)]
    events = [event._replace(what=without_secrets(event.what)) for event in (*own, *of_jobs)]  # of older releases
    return sorted(events, key=lambda event: event.when)


def restart_steps(events: list[Event]) -> list[int]:
    return [event.step or 0 for event in events if event.kind == Kind.RESUME]


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
