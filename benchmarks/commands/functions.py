"""A case for each public function."""

from pathlib import Path

from benchmarks.commands.case import Case, Workload


def make_nothing(folder: Path, size: int) -> None:
    pass


def load_config(workload: Workload) -> None:
    import dinotrain

    dinotrain.load_config("recipe=demo", *(f"seed={seed}" for seed in range(workload.size)))


def compose(workload: Workload) -> None:
    import yaml

    yaml.safe_load("a: 1\n" * workload.size)


CASES = [Case("load_config()", 3, "overrides", make_nothing, load_config, compose, "PyYAML")]
