"""`comparison.json` as a table. It imports no PyTorch, because `report` needs none."""

from pathlib import Path
from typing import Any

from dinotrain.report.page import Html, table, tag
from dinotrain.utils.files import read_manifest

FORMAT = 1
COMPARISON = "comparison.json"


def as_lines(content: dict[str, Any]) -> list[str]:
    cells = _cells(content)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def as_html(path: Path) -> list[Html]:
    content = read_manifest(path, FORMAT)
    header, *rows = _cells(content)
    return [tag("h2", f"{content['task']} on {content['val'] or content['train']}"), table(header, rows)]


def _cells(content: dict[str, Any]) -> list[list[str]]:
    names = list(dict.fromkeys(name for row in content["models"] for name in row["scores"]))
    rows = [["model", "image_size", *names]]
    for model in content["models"]:
        size = f"{model['image_size']} px" if "image_size" in model else "not recorded"
        rows.append([model["name"], size, *(model["scores"].get(name, "") for name in names)])
    return rows
