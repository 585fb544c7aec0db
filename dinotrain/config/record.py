"""What dinotrain itself keeps among a run's settings, so that the run can go on from them alone."""

from dataclasses import dataclass
from typing import Any

from dinotrain.config.fields import setting


@dataclass
class Record:
    cwd: str | None = setting(None, "The folder that relative paths start from.")
    recipe: dict[str, Any] = setting({}, "The values of a user's own recipe, by which a resume finds edits of it.")
    numerics: str | None = setting(None, "The precision and float8 scaling that the devices really used.")
    stretches: list[Any] = setting([], "For each `run.extend`: the steps done, and the length until then.")
