"""Counts and lists the images that others had to stand in for, and stops a run that meets too many."""

import math
from collections.abc import Callable
from pathlib import Path

from dinotrain.config.schema.training import Config
from dinotrain.distributed.collectives import is_main, on_all_ranks
from dinotrain.errors import UserError, warning
from dinotrain.runs.records import append_record, read_records

_MAX_LOGGED, _MAX_LISTED = 20, 100_000
_IMAGES_JUDGED = 100_000  # counting begins again after these, so that a late failure is not lost in a long past
_DEVIATIONS = 4


class BadImages:
    def __init__(self, config: Config, path: Path, say: Callable[[str], None]) -> None:
        self.config, self.path, self.say = config, path, say
        self._listed = {record["problem"] for record in read_records(path)} if is_main() else set()
        self._bad = self._seen = self._unlogged = 0

    def read(self) -> int:
        """The count since the last call."""
        count, self._unlogged = self._unlogged, 0
        return count

    def note(self, step: int, own: list[str], total: int) -> None:
        """Every rank calls it, with its own problems of this step and the number of everyone's."""
        if self._seen >= _IMAGES_JUDGED:
            self._bad = self._seen = 0
        self._seen += self.config.batch.size
        if not total:
            return
        self._bad, self._unlogged = self._bad + total, self._unlogged + total
        problems = list(dict.fromkeys(problem for part in on_all_ranks(lambda: own) for problem in part))
        for problem in problems:
            if is_main() and problem not in self._listed and len(self._listed) < _MAX_LISTED:
                self._listed.add(problem)
                append_record(self.path, {"step": step, "problem": problem})
                if len(self._listed) <= _MAX_LOGGED:
                    self.say(warning(f"another image stands in for {problem}"))
        share = self.config.data.max_unreadable
        if self._bad > share * self._seen + _DEVIATIONS * math.sqrt(share * (1 - share) * self._seen):
            raise UserError(
                f"{self._bad:,} of the last {self._seen:,} images could not be read, which is over "
                f"data.max_unreadable={share:g}. {self.path} lists them, such as {'; '.join(problems[:3])}"
            )
