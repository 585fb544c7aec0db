"""`dinotrain report`: one page for a run, or for several. It only reads their folders, so they may still be going."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dinotrain.config.fields import as_typed, flattened
from dinotrain.errors import UserError
from dinotrain.report.comparison_table import COMPARISON, as_html
from dinotrain.report.curves import read_curves
from dinotrain.report.page import Html, chart, is_own_page, picture, swatch, table, tag, write_page
from dinotrain.runs.events import Event, notable_events, restart_steps
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import fetch, fetch_folder, located, with_urls
from dinotrain.utils.storage import is_url
from dinotrain.utils.url_secrets import without_secrets

SECTIONS = {
    "Scores": ("knn", "dense_miou", "cls_patch_similarity", "patch_locality"),
    "Loss": ("loss", "dino", "ibot", "match_cls", "match_patches", "koleo", "kde", "sigreg", "gram"),
    "Health": (
        *(
            f"{sign}_{head}"
            for sign in ("teacher_entropy", "target_information", "prototype_use")
            for head in ("cls", "patch")
        ),
        *("feature_rank", "grad_norm_backbone", "grad_norm_cls_head", "grad_norm_patch_head", "unreadable"),
    ),
    "Throughput": ("images_per_s", "share_of_peak", "data_wait_s", "peak_memory_mib"),
    "Schedules": ("lr", "weight_decay", "momentum", "temperature"),
}
_NOTES = {
    "Scores": "Dense features decay when cls_patch_similarity rises and patch_locality falls. "
    "Anchor the Gram term to a snapshot from before that.",
    "Loss": "Steps run along the bottom. A dashed line marks a restart.",
}
_METRICS = {name for title, names in SECTIONS.items() if title != "Scores" for name in names}
_OF_PLUGINS = ("ext/", "ext_weight/", "grad_norm_ext_")
_MOST_WARNINGS = 50
_OF_SCORES = "Compared models"
_SUMMARY = ("run", "recipe", "step", "loss", "k-NN %", "images/s", "restarts")


@dataclass(frozen=True)
class _Run:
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
        settings = {key: without_secrets(as_typed(value)) for key, value in flattened(folder.settings())}
        metrics, step = read_curves(folder.metrics, _is_charted)
        scores, _ = read_curves(folder.scores, lambda name: name in SECTIONS["Scores"])
        return cls(with_urls(str(path)), folder, settings, step, metrics | scores, notable_events(folder))

    def points(self, name: str) -> np.ndarray:
        return self.curves.get(name, np.empty((0, 2)))

    def last(self, name: str) -> str:
        return next((f"{value:.4g}" for _, value in self.points(name)[-1:]), "")

    @property
    def restarts(self) -> list[int]:
        return restart_steps(self.events)


def _is_charted(metric: str) -> bool:
    return metric in _METRICS or metric.startswith(("passes/", *_OF_PLUGINS))


def write_report(paths: Sequence[str], out: str | None = None) -> Path:
    if is_url(paths[0]) and not out:
        raise UserError(f"{paths[0]} is a URL, so name a local page with out=")
    compared = [file for path in paths if (file := located(path) / COMPARISON).is_file()]
    folders = [folder for path in paths if located(path) / COMPARISON not in compared for folder in _run_folders(path)]
    compared += [file for folder in folders for file in sorted(folder.glob(f"*/{COMPARISON}")) if file not in compared]
    scores = [part for file in compared for part in as_html(file)]
    page, runs = _page_path(out or paths[0], is_folder=not out), list(map(_Run.read, folders))
    if not runs:
        write_page(page, _OF_SCORES, *scores)
        return page
    restarts = [(number, step) for number, run in enumerate(runs) for step in run.restarts]
    body = [_summary(runs), *scores, *_lineage(runs)]
    sources = dict.fromkeys(key for run in runs for key in run.curves if key.startswith("passes/"))
    of_plugins = dict.fromkeys(key for run in runs for key in run.curves if key.startswith(_OF_PLUGINS))
    legend = [run.name for run in runs]
    for title, names in (SECTIONS | {"Plug-ins": tuple(of_plugins), "Data": tuple(sources)}).items():
        charts = [chart(name, dict(enumerate(run.points(name) for run in runs)), restarts, legend) for name in names]
        body += (
            [tag("h2", title), *(tag("p", note) for note in [_NOTES.get(title)] if note), *charts]
            if any(charts)
            else []
        )
    body += [tag("h2", "Pictures"), *(one for number, run in enumerate(runs) for one in _pictures(number, run))]
    body += [tag("h2", "Restarts and warnings"), _events(runs), tag("h2", "Settings"), *_settings(runs)]
    write_page(page, runs[0].name if len(runs) == 1 else f"{len(runs)} runs", *body)
    return page


def _page_path(out: str, is_folder: bool) -> Path:
    page = Path(out).expanduser()
    if is_folder or page.is_dir() or not page.suffix[1:].isalpha():
        page /= "report.html"
    elif page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"out={out} must end in .html, or name a folder")
    if page.exists() and page.stat().st_size:
        with page.open("rb") as file:
            start = file.read(1 << 16)
        marks = "".join(tag("th", cell) for cell in _SUMMARY[:3]), tag("h1", _OF_SCORES)
        if not is_own_page(start) or not any(mark.encode() in start for mark in marks):
            raise UserError(f"{page} is not a page that `dinotrain report` wrote; name another with out=")
    return page


def _run_folders(path: str) -> list[Path]:
    folder = located(path)
    found = [folder] if (folder / "run.json").exists() else sorted(one.parent for one in folder.glob("*/run.json"))
    if not (found := [one for one in found if RunFolder(one).config.exists()]):
        raise UserError(
            f"{path} {'is not a run folder, or its run has not begun' if folder.exists() else 'does not exist'}"
        )
    return found


def _summary(runs: list[_Run]) -> Html:
    rows = []
    for number, run in enumerate(runs):
        progress = f"{run.step} of {run.settings['run.steps']}"
        figures = map(run.last, ("loss", "knn", "images_per_s"))
        rows.append([swatch(number, run.name), run.settings["name"], progress, *figures, len(run.restarts)])
    return table(_SUMMARY, rows)


def _lineage(runs: list[_Run]) -> Iterator[Html]:
    rows = []
    for number, run in enumerate(runs):
        lineage, changes = run.folder.past()
        name = swatch(number, run.name)
        rows += [
            [name, "", f"{one.role or 'ancestor'}: {one.name}" + f" at step {one.step:,}" * bool(one.step)]
            for one in lineage
        ]
        rows += [[name, f"{change.step:,}", without_secrets(change.what)] for change in changes]
    if rows:
        yield from (tag("h2", "Lineage and changes"), table(["run", "after step", "what"], rows))


def _pictures(number: int, run: _Run) -> Iterator[Html]:
    steps = sorted(run.folder.pictures.glob("step_" + "[0-9]" * 8))
    for kind in ("pca", "similarity", "attention"):
        for step in dict.fromkeys(
            [steps[0], steps[len(steps) // 2], steps[-1]] if steps and kind != "attention" else steps[-1:]
        ):
            if (path := step / f"{kind}.png").exists():
                with Image.open(path) as image:
                    yield picture(swatch(number, f"{kind}, step {int(step.name.removeprefix('step_')):,}"), image)
        yield Html("<br>")


def _events(runs: list[_Run]) -> Html:
    rows = [
        [swatch(number, when), line]
        for number, run in enumerate(runs)
        for when, line, *_ in run.events[-_MOST_WARNINGS:]
    ]
    return table(["when", "what"], rows) if rows else tag("p", "None.")


def _settings(runs: list[_Run]) -> Iterator[Html]:
    header = ["setting", *(swatch(number, run.name) for number, run in enumerate(runs))]
    keys = dict.fromkeys(key for run in runs for key in run.settings if not key.startswith("cluster."))
    rows = [[key, *(run.settings.get(key, "") for run in runs)] for key in keys]
    if different := [row for row in rows if len(set(row[1:])) > 1]:
        yield table(header, different)
    yield tag("details", tag("summary", "All settings"), table(header, rows))
