"""Formats the `comparison.json` of `dinotrain eval` as a table, for the console or for a page."""

from pathlib import Path
from typing import Any

from dinotrain.report.page import Html, table, tag
from dinotrain.report.verdict import Verdict
from dinotrain.utils.files import read_manifest

FORMAT = 1
COMPARISON = "comparison.json"


def as_lines(comparison: dict[str, Any]) -> list[str]:
    rows = _cells(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines + _verdict_lines(comparison)


def as_html(path: Path) -> list[Html]:
    comparison = read_manifest(path, FORMAT)
    header, *rows = _cells(comparison)
    heading = f"{comparison['task']} on {comparison['val'] or comparison['train']}"
    verdicts = [tag("p", line) for line in _verdict_lines(comparison)]
    return [tag("h2", heading), table(header, rows), *verdicts]


def _verdict_lines(comparison: dict[str, Any]) -> list[str]:
    first, *others = comparison["models"]
    lines = []
    for model in others:
        if model.get("verdict"):
            reference = first["name"]
            if first["image_size"] != model["image_size"]:
                reference += f" ({first['image_size']} px),"
            lines.append(f"{model['name']}: verdict {Verdict.from_json(model['verdict']).describe(reference)}")
        elif "verdict" in model:
            lines.append(f"{model['name']}: no verdict, because it did not get the same images as {first['name']}")
    return lines


def _cells(comparison: dict[str, Any]) -> list[list[str]]:
    """Returns the header, and then a row for each model."""
    score_names: list[str] = []
    for model in comparison["models"]:
        score_names += [name for name in model["scores"] if name not in score_names]
    rows = [["model", "image_size", *score_names]]
    for model in comparison["models"]:
        size = f"{model['image_size']} px" if "image_size" in model else "not recorded"
        scores = [model["scores"].get(name, "") for name in score_names]
        rows.append([model["name"], size, *scores])
    return rows
