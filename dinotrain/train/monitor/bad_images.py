"""Counts and lists the unreadable images that the loader had to replace, and stops a run that meets too many."""

import math
from collections.abc import Callable
from pathlib import Path

from dinotrain.config.schema.training import Config
from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError, warning
from dinotrain.runs.records import append_record, read_records

_MAX_WARNINGS = 20
_MAX_LISTED = 100_000
_WINDOW_IMAGES = 100_000  # counting begins again after these, so that a long good past cannot hide a late failure
_STANDARD_DEVIATIONS = 4  # by which chance may take the count above `data.max_unreadable`


class BadImages:
    def __init__(self, config: Config, path: Path, say: Callable[[str], None]) -> None:
        self.config = config
        self.path = path
        self.say = say
        self._listed = {record["problem"] for record in read_records(path)} if is_main() else set()
        self._seen_in_window = 0
        self._bad_in_window = 0
        self._bad_since_log = 0

    def take_count(self) -> int:
        """The number of unreadable images since the last call."""
        count = self._bad_since_log
        self._bad_since_log = 0
        return count

    def add(self, step: int, rank_problems: list[str], total: int) -> None:
        """Every rank calls this for each step, with its unreadable images and the number of all ranks' together."""
        if self._seen_in_window >= _WINDOW_IMAGES:
            self._seen_in_window = 0
            self._bad_in_window = 0
        self._seen_in_window += self.config.batch.size
        if not total:
            return
        self._bad_in_window += total
        self._bad_since_log += total

        problems = []
        for problems_of_rank in on_all_ranks(lambda: rank_problems):
            problems += problems_of_rank
        problems = list(dict.fromkeys(problems))  # without repeats
        if is_main():
            self._list_new(step, problems)
        self._check_share(problems)

    def _list_new(self, step: int, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._listed and len(self._listed) < _MAX_LISTED:
                self._listed.add(problem)
                append_record(self.path, {"step": step, "problem": problem})
                if len(self._listed) <= _MAX_WARNINGS:
                    self.say(warning(f"another image replaces {problem}"))

    def _check_share(self, problems: list[str]) -> None:
        share = self.config.data.max_unreadable
        expected = share * self._seen_in_window
        deviation = math.sqrt(share * (1 - share) * self._seen_in_window)
        if self._bad_in_window > expected + _STANDARD_DEVIATIONS * deviation:
            raise UserError(
                f"{self._bad_in_window:,} of the last {self._seen_in_window:,} images could not be read, which is over "
                f"data.max_unreadable={share:g}. {self.path} lists them, such as {'; '.join(problems[:3])}"
            )
