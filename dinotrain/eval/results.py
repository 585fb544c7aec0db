"""Describes an evaluation for `results.json`, and refuses to overwrite the results of a different evaluation."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.fields import format_value
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.folders.dinotrain_outputs import RESULTS
from dinotrain.data.identity.files import digest_files
from dinotrain.data.identity.record import Identity, digest_values, first_of_group, identify
from dinotrain.errors import UserError
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.pairs import Pair
from dinotrain.inference.features import has_other_checksum
from dinotrain.legacy.results import difference_from_old_results
from dinotrain.report.evaluation import FORMAT, is_results_file
from dinotrain.utils.files import read_manifest

ImageSet = LabelledImages | list[Pair]

# These settings do not change the scores, or another entry of the file records their effect.
_IGNORED_SETTINGS = {"out", "batch", "device", "compile", "workers", "data", "image_size", "model", "plugins"}
_IGNORED_SETTINGS |= {"verdict", "keep_head"}  # They only add to the scores.
# The data's identity is compared instead of these, so that a copy counts as the same data.
_DATA_LOCATIONS = {"train", "val", "ext", "mask_suffix"}


def identify_set(images: ImageSet, settings: EvalSettings) -> Identity:
    """Returns the identity of a training or validation set: its images, their labels and their groups."""
    if not isinstance(images, LabelledImages):
        files = []
        for pair in images:
            files += [str(pair.image), str(pair.target)]
        return Identity(digest_values(len(images)), [digest_files(files)])

    source = images.source
    columns = {}
    if settings.targets:
        columns[", ".join(settings.targets)] = digest_values(images.indices, images.labels)
    else:
        columns["label"] = digest_values(source.classes, images.indices, images.labels.astype(np.int64))
    columns["group"] = digest_values(first_of_group(images.group_codes()))
    if settings.pool:
        columns[f"pool={settings.pool}"] = digest_values(first_of_group(source.column(settings.pool).codes))
    return identify(source).with_columns(columns)


def read_results(out: Path) -> dict[str, Any] | None:
    """Returns the results in the folder `out`, or None if it has none."""
    path = out / RESULTS
    if not path.exists():
        return None
    if not is_results_file(path):
        raise UserError(f"out={out} holds a {RESULTS} that `dinotrain eval` did not write; choose another folder")
    return read_manifest(path, FORMAT)


def has_reusable_results(out: Path) -> bool:
    """Call this after `check_settings` and `check_same_inputs`.

    Results without an identity are never reused, because the releases that wrote them scored in other ways.
    """
    stored = read_results(out)
    return stored is not None and "identity" in stored and not stored["data"]["unreadable"]


def check_settings(settings: EvalSettings, out: Path) -> None:
    """Refuses a folder with the results of other settings. This check needs neither the model nor the images."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file; it must name a folder for {RESULTS}")
    stored = read_results(out)
    if not stored:
        return
    previous = stored["settings"]
    current = json.loads(json.dumps(asdict(settings)))  # The round trip gives the values their stored types.
    keys = (current.keys() & previous.keys()) - _IGNORED_SETTINGS - _DATA_LOCATIONS
    # Another task is named first, because it explains the other differences.
    for key in sorted(keys, key=lambda key: (key != "task", key)):
        if current[key] != previous[key]:
            raise _conflict(out, f"{key}={format_value(previous[key])}")
    for key in ("label", "group"):
        value = previous["data"].get(key)
        if current["data"][key] != value:
            raise _conflict(out, f"data.{key}={format_value(value)}")


def check_same_inputs(header: dict[str, Any], sets: Sequence[ImageSet], out: Path) -> None:
    """Refuses a folder with the results of another model or other images. `header` describes the current ones."""
    stored = read_results(out)
    if not stored:
        return
    model_key = "weights" if "weights" in stored else "model"  # An older file has only the model's path.
    differs = any(stored.get(key) != header[key] for key in (model_key, "step", "image_size"))
    if differs or has_other_checksum(stored, header["checksum"]):
        model = f"model={stored['model']} at step {stored['step']}, image_size={stored['image_size']}"
        raise _conflict(out, f"other weights or views ({model})")

    if "identity" not in stored:
        labelled_sets = [images for images in sets if isinstance(images, LabelledImages)]
        if difference := difference_from_old_results(stored, header["data"], labelled_sets):
            raise _conflict(out, difference)
        return
    for split in ("train", "val"):
        current = Identity.from_json(header["identity"][split])
        previous = Identity.from_json(stored["identity"][split])
        if differences := current.differences(previous):
            raise _conflict(out, f"other images or labels ({differences[0].text})")


def _conflict(out: Path, what: str) -> UserError:
    return UserError(f"out={out} holds the results of {what}; choose another folder, or delete its {RESULTS}")
