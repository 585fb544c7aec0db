"""`results.json`, which only the same evaluation may write again."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.fields import as_typed
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.identity.record import Identity
from dinotrain.errors import UserError
from dinotrain.legacy.results import difference_from_older
from dinotrain.report import comparison_table
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import read_manifest

FORMAT = 2
RESULTS = "results.json"
# They leave the scores as they are, or show in another entry.
_NOT_COMPARED = ("out", "batch", "device", "compile", "workers", "data", "image_size", "model", "plugins")
_OF_THE_DATA = ("train", "val", "ext")  # the identity stands for them, so that a copy is the same data
_HEADLINES = ("top1", "accuracy", "balanced_accuracy", "F1", "AUROC", "mAP", "recall", "mIoU", "R2", "MAE", "RMSE")


def headlines(results: dict[str, Any]) -> dict[str, str]:
    """The main scores as text, each with its interval."""
    shown = {}
    for name in (name for name in _HEADLINES if name in results):
        if isinstance(score := results[name], dict):
            unit = "shots" if results["task"] == "fewshot" else "k"
            shown[name] = ", ".join(f"{value:.2f} ({unit}={count})" for count, value in score.items())
        else:
            ends = " to ".join(map(_number, results.get("intervals", {}).get(name, ())))
            shown[name] = _number(score) + f" ({ends})" * bool(ends)
    return shown


def _number(score: float) -> str:
    return np.format_float_positional(score, 4, fractional=False, trim="-")


def is_done(out: Path) -> bool:
    """After `check_settings` and `check_inputs`. An older release scored in other ways, so its results never are."""
    before = _earlier(out)
    return before is not None and "identity" in before and not before["data"]["unreadable"]


def check_comparison(settings: EvalSettings) -> None:
    """A table may gain models and steps. Each model's own results are checked when its turn comes."""
    out = Path(settings.out).expanduser()
    path = out / comparison_table.COMPARISON
    if not path.exists():
        return
    for row in read_manifest(path, comparison_table.FORMAT).get("models", []):
        is_of_history = settings.history and row["name"].startswith(("step ", "start ("))
        if not is_of_history and row["name"] not in (settings.model, *settings.compare):
            raise UserError(
                f"out={out} holds a comparison with {row['name']}; choose another folder, or delete its {path.name}"
            )
        if row["name"].startswith("step ") and (run := _other_run((out / row["results"]).parent, settings.model)):
            raise UserError(f"out={out} holds the history of {run}; choose another folder, or delete its {path.name}")
        alone = replace(settings, train=settings.train or settings.data.path, compare=[], history=False)
        if not row["name"].startswith("start ("):  # which has another network
            check_settings(alone, (out / row["results"]).parent)


def _other_run(out: Path, run: str) -> Path | None:
    """The run whose step was scored in `out`, if it is still there and is not `run`. The two may share no step."""
    before = _earlier(out)
    theirs = Path(before["model"]).parent.parent if before else None
    if theirs and RunFolder(theirs).manifest.exists() and theirs.resolve() != Path(run).expanduser().resolve():
        return theirs
    return None


def check_settings(settings: EvalSettings, out: Path) -> None:
    """It needs neither the model nor the images."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file; it must name a folder for {RESULTS}")
    if before := _earlier(out):
        now = json.loads(json.dumps(asdict(settings)))
        compared = now.keys() & before["settings"].keys() - {*_NOT_COMPARED, *_OF_THE_DATA}
        for key in sorted(sorted(compared), key="task".__ne__):
            if now[key] != before["settings"][key]:
                raise _taken(out, f"{key}={as_typed(before['settings'][key])}")
        for key in ("label", "group"):
            if now["data"][key] != (value := before["settings"]["data"].get(key)):
                raise _taken(out, f"data.{key}={as_typed(value)}")


def check_inputs(about: dict[str, Any], sets: tuple[Any, Any], out: Path) -> None:
    """`about` is what the file will say of the model and the images. An older file says less."""
    if not (before := _earlier(out)):
        return
    keys = "weights" if "weights" in before else "model", "step", "image_size"
    if any(before.get(key) != about[key] for key in keys):
        theirs = f"model={before['model']} at step {before['step']}, image_size={before['image_size']}"
        raise _taken(out, f"other weights or views ({theirs})")
    if "identity" not in before:
        if difference := difference_from_older(before, about["data"], sets):
            raise _taken(out, difference)
        return
    for side in ("train", "val"):
        now, then = (Identity.from_json(one["identity"][side]) for one in (about, before))
        if differences := now.differences(then):
            raise _taken(out, f"other images or labels ({differences[0].text})")


def _earlier(out: Path) -> dict[str, Any] | None:
    if not (out / RESULTS).exists():
        return None
    if not _is_ours(out / RESULTS):
        raise UserError(f"out={out} holds a {RESULTS} that `dinotrain eval` did not write; choose another folder")
    return read_manifest(out / RESULTS, FORMAT)


def _is_ours(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and {"format", "task", "model", "step", "data", "settings"} <= content.keys()


def _taken(out: Path, what: str) -> UserError:
    return UserError(f"out={out} holds the results of {what}; choose another folder, or delete its {RESULTS}")
