"""What a curation leaves: selections, a mixture of them, and a report."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import yaml

from dinotrain.config.schema.curation import CurateSettings
from dinotrain.curate.balance import Balanced
from dinotrain.curate.duplicates import EXCLUDED, Removed
from dinotrain.curate.vectors import Vectors
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.selection import portable_path, remove_selection, write_selection
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.views import Viewing
from dinotrain.report.charts import chart
from dinotrain.report.page import Html, picture, table, tag, write_page
from dinotrain.report.pictures.drawing import sheet, tile, visible
from dinotrain.utils.files import replacing, write_text

HOMOGENEOUS_SHARE = 0.1
_ROWS, _COLUMNS, _SIDE = 40, 8, 72


@dataclass
class Outcome:
    pool: Source
    features: Embeddings
    removed: Removed
    retrieved: list[tuple[str, np.ndarray]] = field(default_factory=list)
    balanced: Balanced | None = None


def write_outputs(out: Path, settings: CurateSettings, viewing: Viewing, outcome: Outcome) -> int:
    """`out` itself selects both parts; with neither, all that is left of the pool. Returns its size."""
    parts = {"balanced": outcome.balanced.ids} if outcome.balanced else {}
    if outcome.retrieved:
        parts["retrieved"] = np.unique(np.concatenate([ids for _, ids in outcome.retrieved]))
    if not parts:
        parts["clean"] = np.concatenate(
            [rows["id"].copy() for rows in Vectors.of(outcome.features, without=outcome.removed.ids)]
        )
    for name in {"balanced", "retrieved", "clean"} - parts.keys():
        remove_selection(out / name)
    selected = np.unique(np.concatenate(list(parts.values())))
    for name, ids in (parts | {"": selected}).items():
        write_selection(out / name, settings.data.path or "", outcome.pool, ids, settings.data)
    sources: dict[str, dict[str, object]] = {name: {"path": name, "weight": len(ids)} for name, ids in parts.items()}
    for number, path in enumerate(settings.curated, 1):
        sources[f"curated_{number}"] = {
            "path": portable_path(path),
            "own_steps": HOMOGENEOUS_SHARE / len(settings.curated),
        }
    write_text(out / "mixture.yaml", yaml.safe_dump({"format": 1, "sources": sources}, sort_keys=False))
    with replacing(out / "removed.tsv") as file:
        for one, kept in zip(outcome.removed.ids, outcome.removed.kept, strict=True):
            keys = outcome.pool.key(int(one)), "" if kept == EXCLUDED else outcome.pool.key(int(kept))
            file.write(os.fsencode("\t".join(map(_cell, keys)) + "\n"))
    write_page(
        out / "report.html", f"Curation of {settings.data.path}", *_report(settings, viewing, outcome, len(selected))
    )
    return len(selected)


def _cell(key: str) -> str:
    """`./` keeps a spreadsheet from running a name, and leaves it the same path. `csv` would not quote a lone CR."""
    key = f"./{key}" if re.match(r"[\s=+@-]", key) else key
    return '"' + key.replace('"', '""') + '"' if re.search(r'[\t\r\n"]', key) else key


def _report(settings: CurateSettings, viewing: Viewing, outcome: Outcome, selected: int) -> Iterator[Html]:
    pool, removed, balanced = outcome.pool, outcome.removed, outcome.balanced
    small = replace(viewing, size=_SIDE, share=1.0)

    def strip(caption: str, ids: np.ndarray) -> Html:
        images = visible(small.normalise(small.read(pool, ids[:_COLUMNS].tolist()).pixels), small.mean, small.std)
        return picture(caption, sheet([[("", tile(image, (_SIDE, _SIDE))) for image in images]]))

    is_excluded = removed.kept == EXCLUDED
    counts = [
        ("in the pool", len(pool)),
        ("unreadable", len(pool) - Vectors.of(outcome.features).count),
        (f"copies removed ({removed.exact:,} files are exact copies)", int((~is_excluded).sum())),
        ("removed as near an excluded set", int(is_excluded.sum())),
        *(
            (f"retrieved by {way} for {path}", len(ids))
            for path, (way, ids) in zip(settings.seeds, outcome.retrieved, strict=True)
        ),
        *([(f"balanced over levels of {balanced.levels} clusters", len(balanced.ids))] if balanced else []),
        ("selected", selected),
    ]
    yield table(["stage", "images"], [(name, f"{count:,}") for name, count in counts])
    keepers, sizes = np.unique(removed.kept[~is_excluded], return_counts=True)
    yield tag("h2", f"{len(keepers):,} groups of copies")
    yield tag("p", "The largest groups, each with the image that stays first. removed.tsv lists all.")
    for group in (-sizes).argsort(kind="stable")[:_ROWS]:
        ids = np.append(keepers[group], removed.ids[removed.kept == keepers[group]])
        yield strip(f"{pool.key(int(keepers[group]))} and {sizes[group]:,} more", ids)
    if is_excluded.any():
        yield from (tag("h2", "Near an excluded set"), strip("some of them", removed.ids[is_excluded]))
    if outcome.retrieved:
        yield tag("h2", "Retrieved")
        for path, (_, ids) in zip(settings.seeds, outcome.retrieved, strict=True):
            yield from [strip(path, ids[:: max(len(ids) // _COLUMNS, 1)])] if len(ids) else []
    if balanced:
        order, after = (
            (-balanced.before).argsort(kind="stable"),
            np.bincount(balanced.tops, minlength=len(balanced.before)),
        )
        lines = {n: list(enumerate(100 * one[order] / one.sum())) for n, one in enumerate((balanced.before, after))}
        yield tag("h2", "Clusters of the top level")
        yield from (chart("share of the images in %, by cluster", lines, names=("before", "after")), Html("<br>"))
        for top in order[np.linspace(0, len(order) - 1, min(len(order), _ROWS)).round().astype(int)]:
            if after[top]:
                yield strip(
                    f"{balanced.before[top]:,} images, {after[top]:,} taken", balanced.ids[balanced.tops == top]
                )
