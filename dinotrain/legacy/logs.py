"""Reads the events of a run from its log, since release 0.1 wrote no `events.jsonl`."""

import re
from collections.abc import Iterator
from pathlib import Path


def events_in_old_log(log: Path) -> Iterator[tuple[str, str, str, int | None, bool]]:
    """The fields of `runs.events.Event`, from the wording of each line but those with a step's figures."""
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for when, what in (
            one.groups() for one in map(re.compile(r"(\d\S+ \d\S+) (?!step \d)(.*)").match, file) if one
        ):
            resumed = re.fullmatch(r"resuming from step (\d+)", what)
            problem = re.match(r"(?:job \d+: )?(warning|error): ", what)
            kind = problem[1] if problem else "resume" if resumed else "stop" if re.match(r"SIG\w+: ", what) else "note"
            yield when, what, kind, int(resumed[1]) if resumed else None, what.endswith("; requeuing")
