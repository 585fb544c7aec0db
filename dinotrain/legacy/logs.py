"""Reads the events of a run from its text log, because release 0.1 wrote no `events.jsonl`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A date, a time and a message. Lines with a step's metrics are not events.
_EVENT_LINE = re.compile(r"(\d\S+ \d\S+) (?!step \d)(.*)")


def events_in_old_log(log: Path) -> Iterator[dict[str, Any]]:
    """Yields the fields of `runs.events.Event` for each event. They are inferred from the wording of its line."""
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            if match := _EVENT_LINE.match(line):
                when, message = match.groups()
                kind, step = _kind_and_step(message)
                requeued = message.endswith("; requeuing")
                yield {"when": when, "what": message, "kind": kind, "step": step, "requeued": requeued}


def _kind_and_step(message: str) -> tuple[str, int | None]:
    if problem := re.match(r"(?:job \d+: )?(warning|error): ", message):
        return problem[1], None
    if resume := re.fullmatch(r"resuming from step (\d+)", message):
        return "resume", int(resume[1])
    if re.match(r"SIG\w+: ", message):
        return "stop", None
    return "note", None
