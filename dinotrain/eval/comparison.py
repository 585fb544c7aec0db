"""One evaluation of several models, or of all the weights that a run has kept, as one table."""

import hashlib
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dinotrain.config.paths import rebase_paths
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.config.schema.training import Config
from dinotrain.distributed.collectives import World, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval.results import RESULTS, headlines
from dinotrain.inference.as_trained import data_beside
from dinotrain.inference.features import say
from dinotrain.report.comparison_table import COMPARISON, FORMAT, as_lines
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located, with_urls
from dinotrain.utils.files import fresh_staging_folder, publish_folder, read_manifest, staging_path, write_manifest
from dinotrain.weights.backbone import find_checkpoint, open_backbone
from dinotrain.weights.folder import MANIFEST, write_folder
from dinotrain.weights.pixels import pixels_of_run


def compare(
    settings: EvalSettings, evaluate: Callable[[EvalSettings], dict[str, Any]], protocol_size: int | None
) -> dict[str, Any]:
    """Each model has a folder of its own within `out`, and one that is scored already is not scored again."""
    if settings.own_sizes and settings.image_size:
        raise UserError("give own_sizes=true or image_size=, not both")
    out, models = Path(settings.out).expanduser(), _history(settings) if settings.history else {}
    models = (models or {settings.model: settings.model}) | {model: model for model in settings.compare}
    if (out / COMPARISON).exists() and "models" not in read_manifest(out / COMPARISON, FORMAT):
        raise UserError(f"out={out} holds a {COMPARISON} that `dinotrain eval` did not write; choose another folder")
    size = on_main_rank_patiently(lambda: _one_size(settings, protocol_size))
    settings = replace(settings, image_size=None if settings.own_sizes else size, own_sizes=False)
    rows = []
    for name, model in models.items():
        say(f"{name}:")
        folder = re.sub(r"[^\w-]+", "_", name)[-60:] + "-" + hashlib.sha256(os.fsencode(name)).hexdigest()[:6]
        is_start = name.startswith("start (")
        own = replace(settings, network="teacher", heads=None) if is_start else settings
        own = replace(own, model=model, compare=[], history=False, out=str(out / folder))
        own.data = data_beside(own, settings)
        results = evaluate(own)
        row = {"name": name, "results": f"{folder}/{RESULTS}", "image_size": results["image_size"]}
        rows.append(row | {"scores": headlines(results)})
    content = {"task": settings.task, "train": results["data"]["train"], "val": results["data"]["val"], "models": rows}
    if World.from_environment().rank == 0:
        write_manifest(out / COMPARISON, FORMAT, content)
        say(*as_lines(content), f"wrote {out / COMPARISON}")
    return {"format": FORMAT, **content}


def _one_size(settings: EvalSettings, protocol_size: int | None) -> int:
    """The task's size, or else the first model's, raised to the next that all models can take.

    It opens them all, so that a wrong name shows before any is scored.
    """
    models = [open_backbone(one, settings.network, settings.heads) for one in (settings.model, *settings.compare)]
    if settings.image_size:
        return settings.image_size
    specs = [model.spec for model in models]
    unit = math.lcm(*(spec.least_side for spec in specs if spec.embeds_patches or protocol_size))
    size = max(protocol_size or models[0].image_size, *(spec.least_side for spec in specs))
    return math.ceil(size / unit) * unit


def _history(settings: EvalSettings) -> dict[str, str]:
    """What the run started from, and then its weights by step."""
    run = RunFolder(located(settings.model))
    if not run.manifest.exists() or not (saved := find_checkpoint(run.path)):
        raise UserError(f"history=true needs a run folder with a checkpoint, and model={settings.model} is none")
    paths = {step: run.snapshot_path(step) for step in run.snapshot_steps() if settings.network == "teacher"}
    paths |= {step: run.checkpoint_path(step) for step in run.checkpoint_steps() if step not in paths}
    config = rebase_paths(saved.config)
    start = (
        {f"start ({config.init.weights})": on_main_rank_patiently(lambda: _start(config, settings))}
        if config.init.weights
        else {}
    )
    return start | {f"step {step}": with_urls(str(paths[step])) for step in sorted(paths)}


def _start(config: Config, settings: EvalSettings) -> str:
    """As the run took it, with its channels, normalisation and size, so that only the training differs."""
    folder = Path(settings.out).expanduser() / "start"
    stored = open_backbone(config.init.weights or "", config.init.network, config.model.heads)
    taken = replace(stored, spec=config.model, get=partial(stored.tensor_for, spec=config.model), checkpoint=None)
    taken = replace(taken, **pixels_of_run(config, located(settings.model)))
    if folder.exists() and not (folder / MANIFEST).exists():
        raise UserError(f"{folder} is in the way; choose another out=")
    fresh_staging_folder(folder)
    write_folder(staging_path(folder), taken, "own")
    publish_folder(folder)
    return str(folder)
