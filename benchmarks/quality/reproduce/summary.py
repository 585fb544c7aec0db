"""Writes each figure's mean and standard deviation over the seeds, as Markdown and as a page with plots."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from benchmarks.quality.reproduce.claims import CLAIMS, Claim
from benchmarks.quality.reproduce.running import Experiments
from dinotrain.report.charts import chart
from dinotrain.report.page import Html, table, tag, write_page
from dinotrain.utils.files import write_text

Results = dict[str, list[dict[str, Any]]]  # for each arm of a claim, the stored results of its seeds


def summarise(experiments: Experiments, seeds: Sequence[int]) -> str:
    """Write the summary of the claims whose runs have all finished, and return its Markdown."""
    lines = []
    body = []
    for claim in CLAIMS.values():
        results = _stored_results(experiments, claim, seeds)
        if results is None:
            continue
        header = ["run", *claim.figures]
        rows = [[arm, *(_cell(_values(runs, name)) for name in claim.figures)] for arm, runs in results.items()]
        lines.append(f"## {claim.text}\n")
        lines += [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        lines.append("")
        body += [tag("h2", claim.text), table(header, rows), *_charts(claim, results, seeds)]
    text = "\n".join([f"Mean ± standard deviation over the seeds {', '.join(map(str, seeds))}.\n", *lines])
    write_text(experiments.results / "summary.md", text)
    write_page(experiments.results / "summary.html", "The papers' claims", *body)
    return text


def _stored_results(experiments: Experiments, claim: Claim, seeds: Sequence[int]) -> Results | None:
    """Return None if any run is missing."""
    results: Results = {}
    for arm in claim.arms:
        results[arm] = []
        arm_seeds = seeds[:1] if experiments.scale.runs[arm].is_shared else seeds
        for seed in arm_seeds:
            stored = experiments.stored(arm, seed)
            if not stored:
                return None
            results[arm].append(stored)
    return results


def _values(runs: list[dict[str, Any]], figure: str) -> list[Any]:
    return [run["figures"].get(figure) for run in runs]


def _charts(claim: Claim, results: Results, seeds: Sequence[int]) -> list[Html]:
    charts = []
    for name in claim.figures:
        by_arm = [_values(runs, name) for runs in results.values()]
        if not isinstance(by_arm[-1][0], float):
            continue
        # A shared run has one value, which is drawn for every seed.
        points = {number: list(zip(seeds, cycle(values))) for number, values in enumerate(by_arm)}
        charts.append(chart(f"{name} by seed", points, names=claim.arms))
    if "dense_miou" in claim.figures:
        curves = {number: runs[0]["dense_miou_by_step"] for number, runs in enumerate(results.values())}
        charts.append(chart("dense_miou by step, first seed", curves, names=claim.arms))
    return charts


def _cell(values: list[Any]) -> str:
    if not isinstance(values[0], float):
        return ", ".join(f"{value} ({count})" for value, count in Counter(values).items())
    if len(values) == 1:
        return f"{values[0]:.4g}"
    return f"{statistics.mean(values):.4g} ± {statistics.stdev(values):.2g}"
