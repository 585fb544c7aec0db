"""Runs one evaluation on several models, or on all the weights that a run has kept, and writes a table."""

import hashlib
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.folders.dinotrain_outputs import RESULTS
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.eval.results import check_settings, read_results
from dinotrain.eval.verdict.models import compare_folders, gives_verdict, say_no_start
from dinotrain.inference.features import say, stored_steps
from dinotrain.inference.reader_settings import data_settings_for_comparison
from dinotrain.report.comparison_table import COMPARISON, FORMAT, as_lines
from dinotrain.report.evaluation import format_main_scores
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located, with_urls
from dinotrain.utils.files import fresh_staging_folder, publish_folder, read_manifest, staging_path, write_manifest
from dinotrain.weights.backbone import find_checkpoint, open_backbone
from dinotrain.weights.folder import MANIFEST, write_folder
from dinotrain.weights.starting import open_run_start, starting_weights_path

# With `history=true`, the rows are named `start (WEIGHTS)` and `step N`.
_START_ROW = "start ("
_STEP_ROW = "step "


def compare(
    settings: EvalSettings, evaluate: Callable[[EvalSettings], dict[str, Any]], protocol_size: int | None
) -> dict[str, Any]:
    """Calls `evaluate` for each model, with a separate folder within `out`. Returns the table that it has written."""
    if settings.own_sizes and settings.image_size:
        raise UserError("give own_sizes=true or image_size=, not both")
    out = Path(settings.out).expanduser()
    models = _run_history(settings) if settings.history else {settings.model: settings.model}
    models |= {model: model for model in settings.compare}
    if (out / COMPARISON).exists() and "models" not in read_manifest(out / COMPARISON, FORMAT):
        raise UserError(f"out={out} holds a {COMPARISON} that `dinotrain eval` did not write; choose another folder")
    size = on_main_rank_patiently(lambda: _common_image_size(settings, protocol_size))
    settings = replace(settings, image_size=None if settings.own_sizes else size, own_sizes=False)

    rows = []
    for name, model in models.items():
        say(f"{name}:")
        folder = _folder_name(name)
        model_settings = replace(settings, model=model, compare=[], history=False, out=str(out / folder))
        if name.startswith(_START_ROW):  # `_write_starting_weights` has written a single network.
            model_settings = replace(model_settings, network="teacher", heads=None)
        model_settings.data = data_settings_for_comparison(model_settings, settings)
        results = evaluate(model_settings)
        rows.append(
            {
                "name": name,
                "results": f"{folder}/{RESULTS}",
                "image_size": results["image_size"],
                "scores": format_main_scores(results),
            }
        )

    if gives_verdict(settings):
        rows = on_main_rank_patiently(lambda: _with_verdicts(rows, out))
    table = {"task": settings.task, "train": results["data"]["train"], "val": results["data"]["val"], "models": rows}
    if World.from_environment().rank == 0:
        write_manifest(out / COMPARISON, FORMAT, table)
        say(*as_lines(table), f"wrote {out / COMPARISON}")
    return {"format": FORMAT, **table}


def _with_verdicts(rows: list[dict[str, Any]], out: Path) -> list[dict[str, Any]]:
    """Compares each model with the first, which in a history is the start."""
    first, *others = rows
    judged = [first]
    for row in others:
        verdict = compare_folders((out / first["results"]).parent, (out / row["results"]).parent)
        judged.append(row | {"verdict": verdict})
    return judged


def check_comparison(settings: EvalSettings) -> None:
    """Refuses a folder with the table of another comparison. The same comparison may gain models and steps."""
    out = Path(settings.out).expanduser()
    if not (out / COMPARISON).exists():
        return
    remedy = f"choose another folder, or delete its {COMPARISON}"
    single_model = replace(settings, train=settings.train or settings.data.path, compare=[], history=False)
    for row in read_manifest(out / COMPARISON, FORMAT).get("models", []):
        name = row["name"]
        is_in_history = settings.history and name.startswith((_STEP_ROW, _START_ROW))
        if not is_in_history and name not in (settings.model, *settings.compare):
            raise UserError(f"out={out} holds a comparison with {name}; {remedy}")
        folder = (out / row["results"]).parent
        if name.startswith(_STEP_ROW) and (other_run := _other_run(folder, settings.model)):
            raise UserError(f"out={out} holds the history of {other_run}; {remedy}")
        if not name.startswith(_START_ROW):  # That row was scored with another value of `network`.
            check_settings(single_model, folder)


def _other_run(folder: Path, run: str) -> Path | None:
    """Returns the run whose step was scored in `folder`, if that run still exists and is not `run`.

    The check of each step's weights cannot find this, because two runs may have no step in common.
    """
    results = read_results(folder)
    if not results:
        return None
    scored_run = Path(results["model"]).parent.parent
    if RunFolder(scored_run).manifest.exists() and scored_run.resolve() != Path(run).expanduser().resolve():
        return scored_run
    return None


def _folder_name(row_name: str) -> str:
    readable = re.sub(r"[^\w-]+", "_", row_name)[-60:]
    digest = hashlib.sha256(os.fsencode(row_name)).hexdigest()
    return f"{readable}-{digest[:6]}"


def _common_image_size(settings: EvalSettings, protocol_size: int | None) -> int:
    """Returns the task's size, or else the first model's, rounded up to a size that all models accept.

    All models are opened in any case, so that a wrong name shows before the first one is scored.
    """
    models = [open_backbone(name, settings.network, settings.heads) for name in (settings.model, *settings.compare)]
    if settings.image_size:
        return settings.image_size
    specs = [model.spec for model in models]
    multiple = math.lcm(*(spec.least_side for spec in specs if spec.embeds_patches or protocol_size))
    smallest_size = max(spec.least_side for spec in specs)
    size = max(protocol_size or models[0].image_size, smallest_size)
    return math.ceil(size / multiple) * multiple


def _run_history(settings: EvalSettings) -> dict[str, str]:
    """Returns models by row name: the weights that the run started from, and then its snapshots and checkpoints."""
    run = RunFolder(located(settings.model))
    checkpoint = find_checkpoint(run.path) if run.manifest.exists() else None
    if not checkpoint:
        raise UserError(f"history=true needs a run folder with a checkpoint, and model={settings.model} is none")
    paths = stored_steps(run, settings.network)

    models = {}
    start = starting_weights_path(run)
    if start and (folder := on_main_rank_patiently(lambda: _write_starting_weights(run, settings))):
        models[f"{_START_ROW}{start})"] = folder
    for step, path in paths.items():
        models[f"{_STEP_ROW}{step}"] = with_urls(str(path))
    return models


def _write_starting_weights(run: RunFolder, settings: EvalSettings) -> str | None:
    """Returns their new folder. If they are gone, a copy that an earlier call has written will do."""
    folder = Path(settings.out).expanduser() / "start"
    try:
        adapted = open_run_start(run)
    except UserError as error:
        if (folder / MANIFEST).exists() and (folder.parent / COMPARISON).exists():
            return str(folder)
        say_no_start(error)
        return None
    if folder.exists() and not (folder / MANIFEST).exists():
        raise UserError(f"{folder} is in the way; choose another out=")
    fresh_staging_folder(folder)
    write_folder(staging_path(folder), adapted, "own")
    publish_folder(folder)
    return str(folder)
