"""What dinotrain itself keeps among a run's settings, so that the run can go on from them alone."""

from dataclasses import dataclass
from typing import Any

from dinotrain.config.fields import Flag, setting


@dataclass
class Record:
    cwd: str | None = setting(None, "The folder that relative paths start from.", flags=Flag.ONE_START)
    recipe: dict[str, Any] = setting({}, "The values of a user's own recipe, by which a resume finds edits of it.")
    numerics: str | None = setting(
        None, "The precision and float8 scaling that the devices really used.", flags=Flag.NOT_FORKED
    )
    stretches: list[Any] = setting(
        [], "For each `run.extend`: the steps done, and the length until then.", flags=Flag.NOT_FORKED
    )
    plugins: dict[str, Any] = setting({}, "The kind, file and hashes of each plug-in in use.")
    reading: dict[str, Any] = setting({}, "The windows and scales at which its scans, slides and scenes were read.")
    crop_rounds_down: bool = setting(False, "The side of its test view's crop is rounded down, and not to the nearest.")
