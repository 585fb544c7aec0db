"""A folder of weights: a run's `backbone/`, a snapshot or an export.

Its tensors have another library's names, so that library opens it as it is. `backbone.json` adds what that library
cannot say, and a second file holds the tensors that only training needs, and the position table as it was trained
where the library gets a resized one.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dinotrain.config.fields import from_dict
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.dtensors import whole
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError
from dinotrain.interop.hub import PROCESSOR, SETTINGS
from dinotrain.interop.layouts import huggingface, official, timm
from dinotrain.interop.layouts.base import Inexpressible, Layout, own_layout, shapes_of
from dinotrain.interop.processors import processor_obstacle
from dinotrain.models.backbone import Backbone, named_weights
from dinotrain.models.modified import exported_weights
from dinotrain.runs.checkpoint import manifest_checksum
from dinotrain.runs.history import Origin
from dinotrain.runs.remote import fetch
from dinotrain.utils.files import (
    fresh_staging_folder,
    publish_folder,
    read_manifest,
    staging_path,
    write_manifest,
    write_text,
)
from dinotrain.weights.pixels import pixels_of_run, reading_of_run_around
from dinotrain.weights.stored import PIXELS_KEY, StoredBackbone
from dinotrain.weights.tensor_files import read_tensors, write_tensors

FORMAT = 4  # 1 had our own names, and no lineage; 2 had no checksums, and no resized table; 3 had no reading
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
    """Its files are checked against their checksums when the first tensor is read."""
    stored = read_manifest(folder / MANIFEST, FORMAT)
    is_checked = stored["format"] >= 3 or "checksum" in stored
    if is_checked and stored.get("checksum") != manifest_checksum(stored):
        raise UserError(f"{folder} is damaged: {MANIFEST} is altered")
    try:
        return _described(folder, stored)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged: {MANIFEST} lacks an entry or has an odd one ({error})") from error


def _described(folder: Path, stored: dict[str, Any]) -> StoredBackbone:
    spec = from_dict(BackboneSpec, stored["model"])
    layout = LAYOUTS[stored.get("layout", "own")](replace(spec, table_grid=stored.get("table_grid", spec.table_grid)))
    apart = _set_apart(layout, spec)
    fetch(files := [folder / Path(name).name for name in stored["files"]])
    tensors = read_tensors(files)
    if missing := [name for name, shape in apart.items() if tensors.shapes.get(name) != shape]:
        raise UserError(f"{folder} is damaged: {TRAINING_FILE} lacks {', '.join(missing)}")
    layout.check({name: shape for name, shape in tensors.shapes.items() if name not in apart}, str(folder))

    @functools.cache
    def verify() -> None:
        for name, checksum in stored.get("checksums", {}).items():
            if _checksum(folder / Path(name).name) != checksum:
                raise UserError(
                    f"{folder} is damaged: {name} is altered. Use a checkpoint or another copy; "
                    f"if you changed that file on purpose, delete {MANIFEST}"
                )

    def get(name: str) -> torch.Tensor:
        verify()
        if name == "position_table" and name in apart:  # a library may keep the row for CLS in the token instead
            return torch.cat([layout.readers[name](tensors.get)[:1], tensors.get(name)[1:]])
        return tensors.get(name) if name in apart else layout.readers[name](tensors.get)

    lineage = [Origin(*origin) for origin in stored.get("lineage", [("dinotrain", stored["step"])])]
    described = stored["mean"], stored["std"], stored["image_size"], stored["step"]
    backbone = StoredBackbone(spec, *described, get, lineage).with_pixel_entries(stored)
    return backbone if "reading" in stored else replace(backbone, reading=reading_of_run_around(folder))


def as_written(stored: StoredBackbone, kind: str) -> StoredBackbone:
    """Where the library would resize the position table by another rule, it gets the table for `image_size`."""
    spec, grid = stored.spec, max(stored.image_size // stored.spec.patch_size, 1)
    if not spec.has_table or LAYOUTS[kind](spec).table_rule == (spec.table_offset, spec.table_antialias):
        return stored
    return stored.with_table_grid(grid)


def write_folder(folder: Path, stored: StoredBackbone, kind: str, dtype: torch.dtype = torch.float32) -> Layout:
    written = as_written(stored, kind)
    layout, get = LAYOUTS[kind](written.spec), functools.lru_cache(2)(written.get)
    like = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in layout.theirs().items()
    }
    view, obstacle = (stored.mean, stored.std, stored.image_size), processor_obstacle(stored)
    if kind == "huggingface" and not obstacle:
        _write_json(folder / PROCESSOR, huggingface.processor_settings(stored.spec, *view))
        stored = replace(stored, crop_rounds_down=True)  # as that does
    pixels = stored.pixel_entries()
    files = [weights_file(kind)]
    metadata = {PIXELS_KEY: json.dumps(pixels)}  # the file may be passed on alone
    write_tensors(folder / files[0], like, lambda name: layout.writers[name](get), metadata=metadata)
    if apart := _set_apart(layout, stored.spec):
        files.append(TRAINING_FILE)
        like = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in apart.items()}
        write_tensors(folder / TRAINING_FILE, like, stored.get)
    if kind == "huggingface":
        own = {"dtype": str(dtype).removeprefix("torch."), PIXELS_KEY: pixels}
        _write_json(folder / SETTINGS, layout.settings | own)
    elif kind == "timm":
        transform = timm.preprocessing(stored.spec, *view)
        if obstacle:
            transform = timm.without_transform(transform, keeps_statistics=not stored.standardises)
        _write_json(folder / SETTINGS, layout.settings | {"pretrained_cfg": transform, PIXELS_KEY: pixels})
    content: dict[str, Any] = {"layout": kind, "model": asdict(stored.spec), "files": files, "lineage": stored.lineage}
    content |= pixels | {"step": stored.step, "table_grid": written.spec.table_grid}
    content["checksums"] = {name: _checksum(folder / name) for name in files}
    write_manifest(folder / MANIFEST, FORMAT, content | {"checksum": manifest_checksum({"format": FORMAT, **content})})
    return layout


def _set_apart(layout: Layout, spec: BackboneSpec) -> dict[str, tuple[int, ...]]:
    """The shapes of what the second file holds."""
    names, shapes = layout.left_out() + ["position_table"] * (layout.spec != spec), shapes_of(spec)
    return {name: shapes[name] for name in names}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_backbone(folder: Path, backbone: Backbone, config: Config, step: int, lineage: list[Origin]) -> str | None:
    """Every rank calls it, to gather one tensor after another. Returns why transformers cannot open it, if so."""
    weights, (kind, obstacle) = named_weights(backbone), usual_layout(config.model)
    if not is_main():
        while name := on_main_rank(str):
            whole(weights[name])
        return obstacle

    def gathered(name: str) -> torch.Tensor:
        return whole(weights[on_main_rank(lambda: name)]).cpu()

    @functools.cache
    def exported() -> dict[str, torch.Tensor]:
        return exported_weights(config, {name: gathered(name) for name in weights})

    def get(name: str) -> torch.Tensor:
        return gathered(name) if backbone.plain_names is None else exported()[name]

    lineage = [*lineage, Origin(f"dinotrain's {config.name}", step)]
    stored = StoredBackbone(config.model, step=step, get=get, lineage=lineage, **pixels_of_run(config, folder.parent))

    def write() -> str:
        fresh_staging_folder(folder)
        write_folder(staging_path(folder), stored, kind)
        publish_folder(folder, outdated=[PROCESSOR])
        return ""

    on_main_rank(write)  # its end, or its error, is the others' last message
    return obstacle


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")
