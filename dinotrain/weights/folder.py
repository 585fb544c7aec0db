"""A folder of weights: a run's `backbone/`, a snapshot or an export.

Its tensors have another library's names, so that library opens it as it is. `backbone.json` adds what that library
cannot say, and a second file holds the tensors that only training needs.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from dinotrain.config.fields import from_dict
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema import Config
from dinotrain.distributed import is_main, on_main_rank, whole
from dinotrain.models.backbone import Backbone, named_weights
from dinotrain.runs.files import fresh_staging_folder, publish_folder, read_manifest, staging_path, write_manifest
from dinotrain.runs.history import Origin
from dinotrain.weights.foreign import PROCESSOR, SETTINGS
from dinotrain.weights.layouts import huggingface, official, timm
from dinotrain.weights.layouts.base import Inexpressible, Layout, own_layout
from dinotrain.weights.stored import StoredBackbone
from dinotrain.weights.tensor_files import read_tensors, write_tensors

FORMAT = 2  # 1 had our own names, and no lineage
MANIFEST, TRAINING_FILE = "backbone.json", "training_only.safetensors"
LAYOUTS: dict[str, Callable[[BackboneSpec], Layout]] = {
    "huggingface": huggingface.layout_for,
    "timm": timm.layout_for,
    "official": official.layout_for,
    "own": own_layout,
}


def weights_file(layout: str) -> str:
    return "model.pth" if layout == "official" else "model.safetensors"


def usual_layout(spec: BackboneSpec) -> tuple[str, str | None]:
    """That of transformers; or else our own, and why."""
    try:
        huggingface.layout_for(spec)
    except Inexpressible as error:
        return "own", str(error)
    return "huggingface", None


def read_folder(folder: Path) -> StoredBackbone:
    stored = read_manifest(folder / MANIFEST, FORMAT)
    layout = LAYOUTS[stored.get("layout", "own")](from_dict(BackboneSpec, stored["model"]))
    for name in layout.left_out():
        layout.link(name, name)
    tensors = read_tensors(folder / Path(name).name for name in stored["files"])
    layout.check(tensors.shapes, str(folder))
    lineage = [Origin(*origin) for origin in stored.get("lineage", [("dinotrain", stored["step"])])]
    described = stored["mean"], stored["std"], stored["image_size"], stored["step"]
    return StoredBackbone(
        layout.spec, *described, lambda name: layout.readers[name](tensors.get), lineage, None, stored.get("unit_range")
    )


def write_folder(folder: Path, stored: StoredBackbone, kind: str, dtype: torch.dtype = torch.float32) -> Layout:
    layout, get = LAYOUTS[kind](stored.spec), functools.lru_cache(2)(stored.get)
    like = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in layout.theirs().items()
    }
    files = [weights_file(kind)]
    write_tensors(folder / files[0], like, lambda name: layout.writers[name](get))
    if left_out := {name: torch.empty(layout.ours[name], dtype=dtype, device="meta") for name in layout.left_out()}:
        files.append(TRAINING_FILE)
        write_tensors(folder / TRAINING_FILE, left_out, get)
    view = stored.mean, stored.std, stored.image_size
    if kind == "huggingface":
        _write_json(folder / SETTINGS, layout.settings | {"dtype": str(dtype).removeprefix("torch.")})
        _write_json(folder / PROCESSOR, huggingface.processor_settings(stored.spec, *view))
    elif kind == "timm":
        _write_json(folder / SETTINGS, layout.settings | {"pretrained_cfg": timm.preprocessing(stored.spec, *view)})
    content: dict[str, Any] = {"layout": kind, "model": asdict(stored.spec), "files": files, "lineage": stored.lineage}
    content |= {"unit_range": stored.unit_range}
    write_manifest(
        folder / MANIFEST,
        FORMAT,
        content | dict(zip(("mean", "std", "image_size"), view, strict=True), step=stored.step),
    )
    return layout


def write_backbone(folder: Path, backbone: Backbone, config: Config, step: int, lineage: list[Origin]) -> str | None:
    """Every rank calls it, to gather one tensor after another. Returns why transformers cannot open it, if so."""
    weights, (kind, obstacle) = named_weights(backbone), usual_layout(config.model)
    if not is_main():
        while name := on_main_rank(str):
            whole(weights[name])
        return obstacle

    def get(name: str) -> torch.Tensor:
        return whole(weights[on_main_rank(lambda: name)]).cpu()

    lineage = [*lineage, Origin(f"dinotrain's {config.name}", step)]
    stored = StoredBackbone(
        config.model,
        config.data.mean,
        config.data.std,
        config.crops.global_size,
        step,
        get,
        lineage,
        None,
        config.data.unit_range,
    )

    def write() -> str:
        fresh_staging_folder(folder)
        write_folder(staging_path(folder), stored, kind)
        publish_folder(folder)
        return ""

    on_main_rank(write)  # its end, or its error, is the others' last message
    return obstacle


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")
