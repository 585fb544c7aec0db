"""The files in a model's folder, as transformers, timm and the Hugging Face hub arrange them."""

import json
import re
from pathlib import Path
from typing import Any

from dinotrain.errors import UserError

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
CARD_FILE = "README.md"
ADAPTER_FILE = "adapter_config.json"  # of PEFT
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
# Under this key, other libraries' files hold a model's `pixel_entries`. They keep it when they save the model again.
PIXELS_KEY = "dinotrain_pixels"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from error


def read_folder_config(path: Path) -> dict[str, Any]:
    """The config.json of `path`, if that is a model's folder or one of the `WEIGHT_FILES` in it. Otherwise empty."""
    if path.is_dir():
        file = path / CONFIG_FILE
    elif path.name in WEIGHT_FILES:
        file = path.parent / CONFIG_FILE
    else:
        return {}
    return read_json(file) if file.exists() else {}


def shard_index_name(weights_name: str) -> str:
    return f"{weights_name}.index.json"


def shard_names(index_file: Path) -> list[str]:
    """Only the last part of each name is kept, so that an index cannot point outside its folder."""
    shards = set(read_json(index_file)["weight_map"].values())
    return [Path(shard).name for shard in sorted(shards)]


def find_weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        index_file = folder / shard_index_name(name)
        if index_file.exists():
            return [folder / shard for shard in shard_names(index_file)]
    raise UserError(f"{folder} has a {CONFIG_FILE}, but neither {' nor '.join(WEIGHT_FILES)}")


def read_licence(folder: Path, config: dict[str, Any]) -> str | None:
    """The licence in the model card's front matter, or else in timm's config.json."""
    card = folder / CARD_FILE
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    front_matter = text.partition("\n---")[0]
    entries = dict(re.findall(r"^(license|license_name): *[\"']?([\w.+ -]+)", front_matter, re.MULTILINE))
    return entries.get("license_name") or entries.get("license") or config.get("pretrained_cfg", {}).get("license")


def refuse_adapter(path: Path, name: str) -> None:
    """transformers applies an adapter that lies beside a model, so the base alone would be a different model."""
    is_adapter_file = path.stem == "adapter_model" and path.is_file()
    if is_adapter_file or (path / ADAPTER_FILE).exists():
        raise UserError(
            f"{name} holds a PEFT adapter, which dinotrain does not apply. Merge it into its base with "
            "peft's merge_and_unload().save_pretrained(NEW_FOLDER), or for the base alone name its file of weights"
        )
