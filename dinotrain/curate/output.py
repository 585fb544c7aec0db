"""Writes the results of a curation: the selections, a mixture of them, the list of removed images, and a report."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import yaml

from dinotrain.config.schema.curation import CurateSettings
from dinotrain.curate.balance import BalancedSelection
from dinotrain.curate.duplicates import EXCLUDED, Removed
from dinotrain.curate.retrieve import Retrieved
from dinotrain.curate.vectors import Vectors
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.selection_folder import portable_path, remove_selection, write_selection
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.views import Viewing
from dinotrain.report.charts import chart
from dinotrain.report.page import Html, picture, table, tag, write_page
from dinotrain.report.pictures.drawing import sheet, tile, visible
from dinotrain.utils.files import replacing, write_text

HOMOGENEOUS_SHARE = 0.1  # the share of training steps whose batches come from the `curated` sets alone
_MAX_STRIPS = 40  # in each section of the report
_IMAGES_PER_STRIP = 8
_THUMBNAIL_SIDE = 72


@dataclass
class Outcome:
    """What the stages of a curation have found."""

    pool: Source
    features: Embeddings
    removed: Removed
    retrieved: list[Retrieved] = field(default_factory=list)
    balanced: BalancedSelection | None = None


def write_outputs(out: Path, settings: CurateSettings, viewing: Viewing, outcome: Outcome) -> int:
    """Write each part's selection to a subfolder, and their union to `out` itself. Return the size of that union."""
    parts = _selected_parts(outcome)
    for name in {"balanced", "retrieved", "clean"} - parts.keys():
        remove_selection(out / name)
    pool_path = settings.data.path or ""
    for name, ids in parts.items():
        write_selection(out / name, pool_path, outcome.pool, ids, settings.data)
    selected = np.unique(np.concatenate(list(parts.values())))
    write_selection(out, pool_path, outcome.pool, selected, settings.data)
    _write_mixture(out / "mixture.yaml", parts, settings.curated)
    _write_removed(out / "removed.tsv", outcome.pool, outcome.removed)
    report = _Report(outcome, settings.seeds, viewing)
    write_page(out / "report.html", f"Curation of {settings.data.path}", *report.sections(len(selected)))
    return len(selected)


def _selected_parts(outcome: Outcome) -> dict[str, np.ndarray]:
    """Return the ids of the balanced and retrieved parts. With neither, return all that is left of the pool."""
    parts = {}
    if outcome.balanced:
        parts["balanced"] = outcome.balanced.ids
    if outcome.retrieved:
        parts["retrieved"] = np.unique(np.concatenate([retrieved.ids for retrieved in outcome.retrieved]))
    if not parts:
        clean = Vectors.of(outcome.features, without=outcome.removed.ids)
        parts["clean"] = np.concatenate([rows["id"].copy() for rows in clean])
    return parts


def _write_mixture(path: Path, parts: dict[str, np.ndarray], curated: Sequence[str]) -> None:
    sources: dict[str, dict[str, object]] = {}
    for name, ids in parts.items():
        sources[name] = {"path": name, "weight": len(ids)}
    for number, source in enumerate(curated, 1):
        sources[f"curated_{number}"] = {"path": portable_path(source), "own_steps": HOMOGENEOUS_SHARE / len(curated)}
    write_text(path, yaml.safe_dump({"format": 1, "sources": sources}, sort_keys=False))


def _write_removed(path: Path, pool: Source, removed: Removed) -> None:
    with replacing(path) as file:
        for removed_id, kept_id in zip(removed.ids, removed.kept, strict=True):
            removed_key = pool.key(int(removed_id))
            kept_key = "" if kept_id == EXCLUDED else pool.key(int(kept_id))
            file.write(os.fsencode(f"{_cell(removed_key)}\t{_cell(kept_key)}\n"))


def _cell(key: str) -> str:
    """Escape a key for a TSV file. The `csv` module is not used, because it would not quote a lone carriage return."""
    if re.match(r"[\s=+@-]", key):
        key = f"./{key}"  # this is the same path, but a spreadsheet does not run it as a formula
    if re.search(r'[\t\r\n"]', key):
        return '"' + key.replace('"', '""') + '"'
    return key


class _Report:
    """Builds the elements of report.html."""

    def __init__(self, outcome: Outcome, seed_paths: Sequence[str], viewing: Viewing) -> None:
        self._outcome = outcome
        self._retrieved = list(zip(seed_paths, outcome.retrieved, strict=True))
        self._viewing = replace(viewing, size=_THUMBNAIL_SIDE, share=1.0)
        self._is_excluded = outcome.removed.kept == EXCLUDED

    def sections(self, selected: int) -> Iterator[Html]:
        yield self._counts_table(selected)
        yield from self._copies()
        if self._is_excluded.any():
            yield tag("h2", "Near an excluded set")
            yield self._strip("some of them", self._outcome.removed.ids[self._is_excluded])
        if self._retrieved:
            yield from self._retrieved_images()
        if self._outcome.balanced:
            yield from self._top_clusters(self._outcome.balanced)

    def _counts_table(self, selected: int) -> Html:
        outcome = self._outcome
        counts = [
            ("in the pool", len(outcome.pool)),
            ("unreadable", len(outcome.pool) - Vectors.of(outcome.features).count),
            (f"copies removed ({outcome.removed.exact:,} files are exact copies)", int((~self._is_excluded).sum())),
            ("removed as near an excluded set", int(self._is_excluded.sum())),
        ]
        for path, retrieved in self._retrieved:
            counts.append((f"retrieved by {retrieved.method} for {path}", len(retrieved.ids)))
        if outcome.balanced:
            counts.append((f"balanced over levels of {outcome.balanced.levels} clusters", len(outcome.balanced.ids)))
        counts.append(("selected", selected))
        return table(["stage", "images"], [(name, f"{count:,}") for name, count in counts])

    def _copies(self) -> Iterator[Html]:
        removed = self._outcome.removed
        kept_ids, sizes = np.unique(removed.kept[~self._is_excluded], return_counts=True)
        yield tag("h2", f"{len(kept_ids):,} groups of copies")
        yield tag("p", "These are the largest groups. In each, the first image stays. removed.tsv lists all groups.")
        for group in (-sizes).argsort(kind="stable")[:_MAX_STRIPS]:
            kept = int(kept_ids[group])
            ids = np.append(kept, removed.ids[removed.kept == kept])
            yield self._strip(f"{self._outcome.pool.key(kept)} and {sizes[group]:,} more", ids)

    def _retrieved_images(self) -> Iterator[Html]:
        yield tag("h2", "Retrieved")
        for path, retrieved in self._retrieved:
            if len(retrieved.ids):
                stride = max(len(retrieved.ids) // _IMAGES_PER_STRIP, 1)
                yield self._strip(path, retrieved.ids[::stride])

    def _top_clusters(self, balanced: BalancedSelection) -> Iterator[Html]:
        before = balanced.before
        after = np.bincount(balanced.tops, minlength=len(before))
        largest_first = (-before).argsort(kind="stable")
        lines = {}
        for number, counts in enumerate((before, after)):
            lines[number] = list(enumerate(100 * counts[largest_first] / counts.sum()))
        yield tag("h2", "Clusters of the top level")
        yield chart("share of the images in %, by cluster", lines, names=("before", "after"))
        yield Html("<br>")
        shown = np.linspace(0, len(before) - 1, min(len(before), _MAX_STRIPS)).round().astype(int)
        for top in largest_first[shown]:
            if after[top]:
                yield self._strip(f"{before[top]:,} images, {after[top]:,} taken", balanced.ids[balanced.tops == top])

    def _strip(self, caption: str, ids: np.ndarray) -> Html:
        """Show the first of these images side by side."""
        viewing = self._viewing
        pixels = viewing.read(self._outcome.pool, ids[:_IMAGES_PER_STRIP].tolist()).pixels
        images = visible(viewing.normalise(pixels), viewing.mean, viewing.std)
        row = [("", tile(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))) for image in images]
        return picture(caption, sheet([row]))
