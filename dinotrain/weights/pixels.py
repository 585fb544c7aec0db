"""What a run's settings say about the pixels that its backbone was trained on."""

import json
from pathlib import Path
from typing import Any

from dinotrain.config.fields import from_dict
from dinotrain.config.paths import rebase_paths
from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.training import Config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import fetch

_SELECTION, _CURATED_MIXTURE = "selection.json", "mixture.yaml"


def pixels_of_run(config: Config, run: Path) -> dict[str, Any]:
    """These fields of a `StoredBackbone`."""
    return {
        "mean": config.data.mean,
        "std": config.data.std,
        "image_size": config.crops.global_size,
        "unit_range": config.data.unit_range,
        "standardises": config.data.standardise,
        "reading": reading_of_run(config, run),
        "crop_rounds_down": config.record.crop_rounds_down,
    }


def reading_of_run(config: Config, run: Path) -> Reading:
    """A run that has recorded none read its files by its settings, or by those of its selection."""
    if config.record.reading:
        return Reading(**config.record.reading)
    data = Path(rebase_paths(config).data.path or run).expanduser()
    selection = (data.parent if data.name == _CURATED_MIXTURE else data) / _SELECTION
    if selection.is_file():
        stored = json.loads(selection.read_bytes()).get("reading", {})
        return Reading.of_settings(from_dict(SourceConfig, stored))
    return Reading.of_settings(config.data)


def reading_of_run_around(folder: Path) -> Reading:
    """For a run's `backbone/` or snapshot of a format that holds no reading."""
    folder = folder.absolute()
    if folder.name == "backbone":
        run = RunFolder(folder.parent)
    elif folder.parent.name == "snapshots":
        run = RunFolder(folder.parent.parent)
    else:
        return Reading()
    fetch([run.manifest, run.config])
    if not (run.manifest.exists() and run.config.exists()):
        return Reading()
    return reading_of_run(from_dict(Config, run.settings()), run.path)
