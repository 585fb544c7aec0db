"""What dinotrain itself records among a run's settings, so that those are enough to resume the run."""

from dataclasses import dataclass
from typing import Any

from dinotrain.config.fields import Flag, setting


@dataclass
class Record:
    cwd: str | None = setting(None, "The working directory, which relative paths start from.", flags=Flag.ONE_START)
    recipe: dict[str, Any] = setting({}, "The values of a user's recipe, by which a resume notices edits of it.")
    recipe_knows_auto: bool = setting(False, "`record.recipe` was noted while `compute.recompute` defaulted to `auto`.")
    numerics: str | None = setting(
        None, "The precision and float8 scaling that the devices really used.", flags=Flag.NOT_FORKED
    )
    stretches: list[Any] = setting(
        [], "For each `run.extend`: the steps done at that time, and the run's length before it.", flags=Flag.NOT_FORKED
    )
    plugins: dict[str, Any] = setting({}, "The kind, file and hashes of each plug-in in use.")
    reading: dict[str, Any] = setting(
        {}, "The windows and scales at which the run's scans, slides and scenes were read."
    )
    crop_rounds_down: bool = setting(
        False, "The side of the centre crop is rounded down, and not to the nearest pixel."
    )
    source_size: int | None = setting(None, "The usual image size of the weights that the run started from.")
    source_digest: str | None = setting(None, "A digest of those weights, by which `eval` notices their replacement.")
