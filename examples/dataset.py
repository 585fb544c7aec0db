"""Images and their metadata from a table with the columns `file`, `diagnosis` and `site`.

dinotrain train recipe=dinov3_vits16 plugins=[examples/dataset.py] data.path=ext:slides ext.slides.table=slides.csv
"""

import csv
from dataclasses import dataclass
from pathlib import Path

import dinotrain


@dinotrain.register("slides")
@dataclass
class Slides(dinotrain.Dataset):
    table: Path

    def __post_init__(self) -> None:
        with self.table.open(encoding="utf-8-sig", newline="") as file:
            self.rows = list(csv.DictReader(file))
        self.classes = sorted({row["diagnosis"] for row in self.rows})

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Path, int, dict[str, int]]:
        row = self.rows[index]
        return self.table.parent / row["file"], self.classes.index(row["diagnosis"]), {"site": int(row["site"])}

    def fingerprint(self) -> str:
        return repr(self.rows)
