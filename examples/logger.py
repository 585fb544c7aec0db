"""Metrics as rows of a CSV file in the run folder.

dinotrain train recipe=demo plugins=[examples/logger.py] ext.csv.enabled=true
"""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dinotrain


@dinotrain.register("csv")
@dataclass
class CsvLogger(dinotrain.Logger):
    name: str = "metrics.csv"

    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        self.path = run_dir / self.name

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with self.path.open("a", encoding="utf-8", newline="") as file:  # a resumed run adds to it
            csv.writer(file).writerows([step, name, value] for name, value in metrics.items())
