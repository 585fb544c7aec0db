"""Reads and writes `verdicts.jsonl`, which says how each scored step of a run compares with its starting weights."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import append_record, iter_records
from dinotrain.utils.files import NewerFormat

FORMAT = 1


@dataclass(frozen=True)
class VerdictRecord:
    """Each list has an entry for the run's image size, and may have a second for the size of the starting weights."""

    step: int
    crop_share: float
    choice: float | None = None  # the score of the images that choose the best step
    is_best: bool = False  # whether this step became the best so far
    verdicts: list[dict[str, Any]] = field(default_factory=list)  # after step 0
    image_scores: list[dict[str, Any]] = field(default_factory=list)  # at step 0
    choice_scores: dict[str, Any] | None = None  # at step 0


def append_verdicts(run: RunFolder, record: VerdictRecord) -> None:
    append_record(run.verdicts, {"format": FORMAT, **asdict(record)})


def read_verdicts(run: RunFolder) -> dict[int, VerdictRecord]:
    """The records by step. If a kill made a run score a step twice, the later record counts.

    This reads only the local copy of a run at a URL, because training must go on during an outage.
    """
    records = {}
    for stored in iter_records(run.verdicts):
        if stored.get("format", FORMAT) > FORMAT:
            raise NewerFormat(f"{run.verdicts} has format {stored['format']}; this dinotrain reads up to {FORMAT}")
        if "format" in stored:
            records[stored["step"]] = VerdictRecord(**{one.name: stored[one.name] for one in fields(VerdictRecord)})
    return records
