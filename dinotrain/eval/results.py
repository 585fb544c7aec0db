"""`results.json`, which only the same evaluation may write again."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.fields import as_typed
from dinotrain.config.inference import EvalSettings
from dinotrain.errors import UserError
from dinotrain.utils.files import read_manifest

FORMAT = 1
RESULTS = "results.json"
# They leave the scores as they are, or show in another entry.
_NOT_COMPARED = ("out", "batch", "device", "compile", "workers", "data", "image_size", "model", "plugins")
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


def is_done(about: dict[str, Any], out: Path) -> bool:
    """After `check_settings` and `check_inputs`."""
    before = _earlier(out)
    return before is not None and before.get("contents") == about["contents"] and not before["data"]["unreadable"]


def check_settings(settings: EvalSettings, out: Path) -> None:
    """It needs neither the model nor the images."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file; it must name a folder for {RESULTS}")
    if before := _earlier(out):
        now = json.loads(json.dumps(asdict(settings)))
        for key in sorted(now.keys() & before["settings"].keys() - set(_NOT_COMPARED), key="task".__ne__):
            if now[key] != before["settings"][key]:
                raise _taken(out, f"{key}={as_typed(before['settings'][key])}")


def check_inputs(about: dict[str, Any], out: Path) -> None:
    """`about` is what the file will say of the model and the images. An older file says less."""
    if not (before := _earlier(out)):
        return
    keys = "weights" if "weights" in before else "model", "step", "image_size"
    if any(before.get(key) != about[key] for key in keys):
        theirs = f"model={before['model']} at step {before['step']}, image_size={before['image_size']}"
        raise _taken(out, f"other weights or views ({theirs})")
    if any(before["data"].get(key, value) != value for key, value in about["data"].items()):
        raise _taken(out, "other images")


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
