"""`dinotrain report`: writes one page for one or more runs. It only reads their folders, so they may be running."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from dinotrain.config.fields import flattened, format_value
from dinotrain.errors import UserError
from dinotrain.report import evaluation
from dinotrain.report.charts import chart
from dinotrain.report.comparison_table import COMPARISON, as_html
from dinotrain.report.curves import read_curves
from dinotrain.report.metric_titles import SCORES, SECTIONS, TRAINING_SECTIONS
from dinotrain.report.page import Html, is_dinotrain_page, picture, swatch, table, tag, write_page
from dinotrain.report.verdict import Verdict, name_start
from dinotrain.runs.events import Event, notable_events, restart_steps
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import fetch, fetch_folder, located, with_urls
from dinotrain.runs.verdicts import read_verdicts
from dinotrain.utils.storage import is_url
from dinotrain.utils.url_secrets import without_secrets

_MAX_EVENTS = 50
_COMPARISON_TITLE = "Compared models"
_SUMMARY_HEADER = ("run", "recipe", "step", "loss", "score %", "images/s", "restarts")


@dataclass(frozen=True)
class _Run:
    """What the page shows of one run."""

    name: str
    folder: RunFolder
    settings: dict[str, str]
    step: int
    curves: dict[str, np.ndarray]
    events: list[Event]

    @classmethod
    def read(cls, path: Path) -> "_Run":
        folder = RunFolder(path)
        fetch(folder.records())
        fetch_folder(folder.pictures)
        settings = {key: without_secrets(format_value(value)) for key, value in flattened(folder.settings())}
        metrics, step = read_curves(folder.metrics, _is_charted)
        scores, _ = read_curves(folder.scores, lambda name: name in SCORES.titles)
        return cls(with_urls(str(path)), folder, settings, step, metrics | scores, notable_events(folder))

    def points(self, metric: str) -> np.ndarray:
        return self.curves.get(metric, np.empty((0, 2)))

    def last_value(self, metric: str) -> str:
        points = self.points(metric)
        return f"{points[-1, 1]:.4g}" if len(points) else ""

    @property
    def restarts(self) -> list[int]:
        return restart_steps(self.events)


def _is_charted(metric: str) -> bool:
    return any(section.title(metric) for section in TRAINING_SECTIONS)


def write_report(paths: Sequence[str], out: str | None = None) -> Path:
    """Writes the page and returns its path. Each of `paths` holds runs, an evaluation or a comparison."""
    if is_url(paths[0]) and not out:
        raise UserError(f"{paths[0]} is a URL, so name a local page with out=")
    run_folders, comparisons, evaluations = _find_inputs(paths)
    scores = []
    for comparison in comparisons:
        scores += as_html(comparison)
    for folder in evaluations:
        scores += evaluation.as_html(folder)
    page = _page_path(out or paths[0], is_folder=not out)
    runs = [_Run.read(folder) for folder in run_folders]
    if not runs:
        write_page(page, _COMPARISON_TITLE if comparisons else evaluation.TITLE, *scores)
        return page

    body = [
        _summary_table(runs),
        *_verdict_section(runs),
        *scores,
        *_lineage_section(runs),
        *_chart_sections(runs),
        *_picture_section(runs),
        *_event_section(runs),
        *_settings_section(runs),
    ]
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    write_page(page, title, *body)
    return page


def _find_inputs(paths: Sequence[str]) -> tuple[list[Path], list[Path], list[Path]]:
    """Returns the run folders, and the comparison files and evaluations that `paths` name or that lie in those runs."""
    run_folders = []
    comparisons = []
    evaluations = []
    for path in paths:
        folder = located(path)
        if (folder / COMPARISON).is_file():
            comparisons.append(folder / COMPARISON)
        elif _is_evaluation(folder) and not RunFolder(folder).manifest.exists():
            evaluations.append(folder)
        else:
            run_folders += _run_folders(path)
    for folder in run_folders:
        comparisons += [file for file in sorted(folder.glob(f"*/{COMPARISON}")) if file not in comparisons]
        candidates = [folder, *sorted(file.parent for file in folder.glob(f"*/{evaluation.RESULTS}"))]
        evaluations += [inner for inner in candidates if _is_evaluation(inner) and inner not in evaluations]
    return run_folders, comparisons, evaluations


def _is_evaluation(folder: Path) -> bool:
    return evaluation.is_results_file(folder / evaluation.RESULTS)


def _run_folders(path: str) -> list[Path]:
    """Returns the folder itself if it is a run, and otherwise the runs directly within it."""
    folder = located(path)
    if (folder / "run.json").exists():
        candidates = [folder]
    else:
        candidates = sorted(manifest.parent for manifest in folder.glob("*/run.json"))
    started = [candidate for candidate in candidates if RunFolder(candidate).config.exists()]
    if not started:
        problem = "is not a run folder, or its run has not begun" if folder.exists() else "does not exist"
        raise UserError(f"{path} {problem}")
    return started


def _page_path(out: str, is_folder: bool) -> Path:
    page = Path(out).expanduser()
    has_file_suffix = page.suffix[1:].isalpha()  # The suffix of a folder such as `lr0.5` is not one.
    if is_folder or page.is_dir() or not has_file_suffix:
        page /= "report.html"
    elif page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"out={out} must end in .html, or name a folder")
    if page.exists() and page.stat().st_size and not _is_report(page):
        raise UserError(f"{page} is not a page that `dinotrain report` wrote; name another with out=")
    return page


def _is_report(page: Path) -> bool:
    """Tells a report from other files, including the pages that other dinotrain commands write."""
    with page.open("rb") as file:
        start = file.read(1 << 16)
    summary_header = "".join(tag("th", cell) for cell in _SUMMARY_HEADER[:3])
    marks = [summary_header, tag("h1", _COMPARISON_TITLE), tag("h1", evaluation.TITLE)]
    return is_dinotrain_page(start) and any(mark.encode() in start for mark in marks)


def _summary_table(runs: list[_Run]) -> Html:
    rows = []
    for number, run in enumerate(runs):
        progress = f"{run.step} of {run.settings['run.steps']}"
        values = [run.last_value(metric) for metric in ("loss", "score", "images_per_s")]
        rows.append([swatch(number, run.name), run.settings["name"], progress, *values, len(run.restarts)])
    return table(_SUMMARY_HEADER, rows)


def _verdict_section(runs: list[_Run]) -> list[Html]:
    """Shows the verdicts on each run's last compared step, and on its best."""
    rows = []
    for number, run in enumerate(runs):
        records = read_verdicts(run.folder)
        best_steps = run.folder.best_steps()[-1:]
        for step in sorted({max(records, default=0), *best_steps}):
            name = swatch(number, run.name)
            label = f"{step:,} (best)" if step in best_steps else f"{step:,}"
            if step == 0 and step in best_steps:
                rows.append([name, label, "the starting weights"])
            if step in records:
                start = name_start(run.folder.stored_config())
                rows += [[name, label, Verdict.from_json(stored).describe(start)] for stored in records[step].verdicts]
    if not rows:
        return []
    return [tag("h2", "Did training help?"), table(["run", "step", "verdict"], rows)]


def _lineage_section(runs: list[_Run]) -> list[Html]:
    rows = []
    for number, run in enumerate(runs):
        lineage, changes = run.folder.past()
        name = swatch(number, run.name)
        for origin in lineage:
            description = f"{origin.role or 'ancestor'}: {origin.name}"
            if origin.step:
                description += f" at step {origin.step:,}"
            rows.append([name, "", description])
        for change in changes:
            rows.append([name, f"{change.step:,}", without_secrets(change.what)])
    if not rows:
        return []
    return [tag("h2", "Lineage and changes"), table(["run", "after step", "what"], rows)]


def _chart_sections(runs: list[_Run]) -> list[Html]:
    recorded = dict.fromkeys(chain.from_iterable(run.curves for run in runs))
    legend = [run.name for run in runs]
    restarts = []
    for number, run in enumerate(runs):
        restarts += [(number, step) for step in run.restarts]

    parts = []
    for section in SECTIONS:
        charts = []
        for metric, title in section.charted(recorded).items():
            lines = {number: run.points(metric) for number, run in enumerate(runs)}
            charts.append(chart(title, lines, restarts, legend, metric))
        if not any(charts):
            continue
        parts.append(tag("h2", section.heading))
        if section.note:
            parts.append(tag("p", section.note))
        parts += charts
    return parts


def _picture_section(runs: list[_Run]) -> list[Html]:
    """Shows each run's first, middle and last pictures. Attention pictures are large, so only the last is shown."""
    parts = [tag("h2", "Pictures")]
    for number, run in enumerate(runs):
        folders = sorted(run.folder.pictures.glob("step_" + "[0-9]" * 8))
        if not folders:
            continue
        first_middle_last = sorted({folders[0], folders[len(folders) // 2], folders[-1]})
        parts += _picture_row(number, "pca", first_middle_last)
        parts += _picture_row(number, "similarity", first_middle_last)
        parts += _picture_row(number, "attention", folders[-1:])
    return parts


def _picture_row(run_number: int, kind: str, step_folders: list[Path]) -> list[Html]:
    parts = []
    for folder in step_folders:
        path = folder / f"{kind}.png"
        if path.exists():
            step = int(folder.name.removeprefix("step_"))
            with Image.open(path) as image:
                parts.append(picture(swatch(run_number, f"{kind}, step {step:,}"), image))
    return [*parts, Html("<br>")]


def _event_section(runs: list[_Run]) -> list[Html]:
    rows = []
    for number, run in enumerate(runs):
        rows += [[swatch(number, event.when), event.what] for event in run.events[-_MAX_EVENTS:]]
    content = table(["when", "what"], rows) if rows else tag("p", "None.")
    return [tag("h2", "Restarts and warnings"), content]


def _settings_section(runs: list[_Run]) -> list[Html]:
    """Shows the settings that differ between the runs, and all settings in a collapsed table."""
    header = ["setting", *(swatch(number, run.name) for number, run in enumerate(runs))]
    rows = []
    differing_rows = []
    for key in dict.fromkeys(chain.from_iterable(run.settings for run in runs)):
        if key.startswith("cluster."):
            continue
        values = [run.settings.get(key, "") for run in runs]
        rows.append([key, *values])
        if len(set(values)) > 1:
            differing_rows.append([key, *values])

    parts = [tag("h2", "Settings")]
    if differing_rows:
        parts.append(table(header, differing_rows))
    parts.append(tag("details", tag("summary", "All settings"), table(header, rows)))
    return parts
