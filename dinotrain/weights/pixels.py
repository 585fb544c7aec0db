"""Reads from a run's settings how the images that its backbone was trained on were read and normalised."""

import json
from pathlib import Path
from typing import Any

from dinotrain.config.fields import from_dict
from dinotrain.config.paths import rebase_paths
from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.training import Config

_SELECTION_FILE = "selection.json"
_CURATED_MIXTURE_FILE = "mixture.yaml"


def pixels_of_run(config: Config, run: Path) -> dict[str, Any]:
    """The fields of a `StoredBackbone` that describe its input."""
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
    """The reader settings that the run recorded, or else those of its curated selection, or else those of `data`."""
    if config.record.reading:
        return Reading(**config.record.reading)
    data_path = Path(rebase_paths(config).data.path or run).expanduser()
    data_folder = data_path.parent if data_path.name == _CURATED_MIXTURE_FILE else data_path
    selection = data_folder / _SELECTION_FILE
    if selection.is_file():
        reader_settings = json.loads(selection.read_bytes()).get("reading", {})
        return Reading.of_settings(from_dict(SourceConfig, reader_settings))
    return Reading.of_settings(config.data)
