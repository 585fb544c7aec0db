"""Means and spreads over the seeds, as Markdown and as a page with plots."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from benchmarks.quality.reproduce.claims import CLAIMS
from benchmarks.quality.reproduce.running import Experiments
from dinotrain.report.charts import chart
from dinotrain.report.page import table, tag, write_page
from dinotrain.utils.files import write_text


def summarise(experiments: Experiments, seeds: Sequence[int]) -> str:
    """Of the claims whose runs are all there."""
    lines, body = [], []
    for claim in CLAIMS.values():
        own = {arm: seeds[:1] if experiments.scale.runs[arm].is_shared else seeds for arm in claim.arms}
        found = {arm: [one for seed in own[arm] if (one := experiments.stored(arm, seed))] for arm in claim.arms}
        if any(len(found[arm]) < len(own[arm]) for arm in claim.arms):
            continue
        values = {
            name: [[run["figures"].get(name) for run in runs] for runs in found.values()] for name in claim.figures
        }
        header = ["run", *claim.figures]
        rows = [[arm, *(_cell(values[name][place]) for name in claim.figures)] for place, arm in enumerate(claim.arms)]
        lines += [
            f"## {claim.text}\n",
            *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)),
            "",
        ]
        body += [tag("h2", claim.text), table(header, rows)]
        for name in (name for name in claim.figures if isinstance(values[name][-1][0], float)):
            points = {place: list(zip(seeds, arm * len(seeds), strict=False)) for place, arm in enumerate(values[name])}
            body.append(chart(f"{name} by seed", points, names=claim.arms))
        curves = {place: runs[0]["dense_miou_by_step"] for place, runs in enumerate(found.values())}
        body += [chart("dense_miou by step, first seed", curves, names=claim.arms)] * ("dense_miou" in claim.figures)
    text = "\n".join([f"Mean ± standard deviation over the seeds {', '.join(map(str, seeds))}.\n", *lines])
    write_text(experiments.results / "summary.md", text)
    write_page(experiments.results / "summary.html", "The papers' claims", *body)
    return text


def _cell(values: list[Any]) -> str:
    if not isinstance(values[0], float):
        return ", ".join(f"{value} ({count})" for value, count in Counter(values).items())
    return f"{statistics.mean(values):.4g}" + (f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else "")
