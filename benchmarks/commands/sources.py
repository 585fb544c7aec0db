"""A case for each data source."""

from benchmarks.commands.case import Case

CASES: list[Case] = []
