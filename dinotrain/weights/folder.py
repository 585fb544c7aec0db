"""Reads and writes a folder of weights: a run's `backbone/`, a snapshot or an export.

The tensors have another library's names, so that library can open the folder as it is. `backbone.json` adds what
that library's files cannot say. A second file holds the tensors that only training needs. That file also holds the
position table as it was trained, if the library gets a resized one. An export may also hold the library's classifier,
which is left out when the folder is read.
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
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import Tensors, read_tensors, write_tensors
from dinotrain.interop.layouts import huggingface, official, timm
from dinotrain.interop.layouts.classifiers import Classifier
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.interop.layouts.tensor_layout import TableResizing, TensorLayout, UnsupportedArchitecture, native_layout
from dinotrain.interop.model_folder import CONFIG_FILE, PIXELS_KEY, PROCESSOR_FILE
from dinotrain.legacy.backbone_folders import reading_of_enclosing_run
from dinotrain.runs.checkpoint import manifest_checksum
from dinotrain.runs.history import Origin
from dinotrain.runs.remote import fetch
from dinotrain.utils.files import (
    read_manifest,
    write_manifest,
    write_text,
)
from dinotrain.weights.stored_backbone import StoredBackbone

# Format 1 had our own tensor names and no lineage. Format 2 had no checksums and no resized table.
# Format 3 had no reader settings.
FORMAT = 4
MANIFEST = "backbone.json"
TRAINING_FILE = "training_only.safetensors"
LAYOUTS: dict[str, Callable[[BackboneSpec], TensorLayout]] = {  # by the name that the manifest stores
    "huggingface": huggingface.layout_for,
    "timm": timm.layout_for,
    "official": official.layout_for,
    "own": native_layout,
}


def weights_file(layout_name: str) -> str:
    return "model.pth" if layout_name == "official" else "model.safetensors"


def usual_layout(spec: BackboneSpec) -> tuple[str, str | None]:
    """The layout of transformers if that has the architecture. Otherwise our own layout, with the reason."""
    try:
        huggingface.layout_for(spec)
    except UnsupportedArchitecture as error:
        return "own", str(error)
    return "huggingface", None


def read_folder(folder: Path) -> StoredBackbone:
    """The files' checksums are verified only when the first tensor is read."""
    manifest = read_manifest(folder / MANIFEST, FORMAT)
    needs_checksum = manifest["format"] >= 3 or "checksum" in manifest
    if needs_checksum and manifest.get("checksum") != manifest_checksum(manifest):
        raise UserError(f"{folder} is damaged: {MANIFEST} is altered")
    try:
        return _backbone_from_manifest(folder, manifest)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged: {MANIFEST} lacks an entry or has an odd one ({error})") from error


def _backbone_from_manifest(folder: Path, manifest: dict[str, Any]) -> StoredBackbone:
    spec = from_dict(BackboneSpec, manifest["model"])
    lineage = manifest.get("lineage", [("dinotrain", manifest["step"])])
    stored = StoredBackbone(
        spec,
        mean=manifest["mean"],
        std=manifest["std"],
        image_size=manifest["image_size"],
        step=manifest["step"],
        get=_FolderTensors(folder, manifest, spec).get,
        lineage=[Origin(*origin) for origin in lineage],
        notes=["using its backbone, without its classifier"] if "classifier" in manifest else [],
    ).with_pixel_entries(manifest)
    if "reading" not in manifest:
        return replace(stored, reading=reading_of_enclosing_run(folder))
    return stored


class _FolderTensors:
    """Reads a folder's tensors by our names."""

    def __init__(self, folder: Path, manifest: dict[str, Any], spec: BackboneSpec) -> None:
        self._folder = folder
        self._checksums = manifest.get("checksums", {})
        self._is_verified = False
        library_spec = replace(spec, table_grid=manifest.get("table_grid", spec.table_grid))
        self._layout = LAYOUTS[manifest.get("layout", "own")](library_spec)
        self._training_shapes = _training_file_shapes(self._layout, spec)
        files = [folder / Path(name).name for name in manifest["files"]]
        fetch(files)
        self._tensors = read_tensors(files)
        if "classifier" in manifest:
            self._tensors = _without_classifier(self._tensors, **manifest["classifier"])
        self._check_shapes()

    def get(self, name: str) -> torch.Tensor:
        if not self._is_verified:
            self._verify_checksums()
        if name not in self._training_shapes:
            return self._layout.readers[name](self._tensors.get)
        if name == "position_table":
            # The library may have the row for CLS added to the CLS token, so that row must come from its table.
            library_table = self._layout.readers[name](self._tensors.get)
            return torch.cat([library_table[:1], self._tensors.get(name)[1:]])
        return self._tensors.get(name)

    def _check_shapes(self) -> None:
        shapes = self._tensors.shapes
        missing = [name for name, shape in self._training_shapes.items() if shapes.get(name) != shape]
        if missing:
            raise UserError(f"{self._folder} is damaged: {TRAINING_FILE} lacks {', '.join(missing)}")
        library_shapes = {name: shape for name, shape in shapes.items() if name not in self._training_shapes}
        self._layout.check(library_shapes, str(self._folder))

    def _verify_checksums(self) -> None:
        for name, checksum in self._checksums.items():
            if _file_checksum(self._folder / Path(name).name) != checksum:
                raise UserError(
                    f"{self._folder} is damaged: {name} is altered. Use a checkpoint or another copy; "
                    f"if you changed that file on purpose, delete {MANIFEST}"
                )
        self._is_verified = True


def _without_classifier(tensors: Tensors, layer: str, backbone_prefix: str) -> Tensors:
    def name_in_backbone(name: str) -> str | None:
        return None if name.startswith(f"{layer}.") else name.removeprefix(backbone_prefix)

    return tensors.rename(name_in_backbone)


def with_table_for_library(stored: StoredBackbone, layout_name: str) -> StoredBackbone:
    """If the library would resize the position table differently, resizes it to `image_size` beforehand."""
    grid = _grid_for_library(stored.spec, stored.image_size, layout_name)
    return stored.with_table_grid(grid) if grid else stored


def shrinks_table(spec: BackboneSpec, image_size: int, layout_name: str) -> bool:
    """Whether the library gets a smaller position table than was trained, and so lacks detail for larger images."""
    grid = _grid_for_library(spec, image_size, layout_name)
    return bool(grid and spec.table_grid and grid < spec.table_grid)


def _grid_for_library(spec: BackboneSpec, image_size: int, layout_name: str) -> int | None:
    """None if the library can take the position table as it is."""
    if not spec.has_table:
        return None
    if LAYOUTS[layout_name](spec).table_resizing == TableResizing(spec.table_offset, spec.table_antialias):
        return None
    return max(image_size // spec.patch_size, 1)


def write_folder(
    folder: Path,
    stored: StoredBackbone,
    layout_name: str,
    dtype: torch.dtype = torch.float32,
    classifier: Classifier | None = None,
) -> TensorLayout:
    for_library = with_table_for_library(stored, layout_name)
    layout = LAYOUTS[layout_name](for_library.spec)
    crop_share = classifier.crop_share if classifier else huggingface.CROP_SHARE
    if layout_name == "huggingface" and not stored.why_no_standard_processor():
        processor = huggingface.processor_config(stored.spec, stored.mean, stored.std, stored.image_size, crop_share)
        _write_json(folder / PROCESSOR_FILE, processor)
        stored = replace(stored, crop_rounds_down=True)  # so that our test view is the same as that processor's
    pixels = stored.pixel_entries()

    files = [weights_file(layout_name)]
    _write_library_tensors(folder / files[0], for_library, _with_classifier(layout, classifier), dtype, pixels)
    if training_shapes := _training_file_shapes(layout, stored.spec):
        templates = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in training_shapes.items()}
        write_tensors(folder / TRAINING_FILE, templates, stored.get)
        files.append(TRAINING_FILE)

    if layout_name == "huggingface":
        dtype_name = str(dtype).removeprefix("torch.")
        config = layout.config | {"dtype": dtype_name, PIXELS_KEY: pixels}
        if classifier:
            config |= classifier.transformers_config()
        _write_json(folder / CONFIG_FILE, config)
    elif layout_name == "timm":
        pretrained = _timm_pretrained_config(stored, crop_share)
        config = layout.config | {"pretrained_cfg": pretrained, PIXELS_KEY: pixels}
        if classifier:
            config |= classifier.timm_config()
            pretrained["num_classes"] = config["num_classes"]
        _write_json(folder / CONFIG_FILE, config)

    manifest = {
        "layout": layout_name,
        "model": asdict(stored.spec),
        "files": files,
        "lineage": stored.lineage,
        **pixels,
        "step": stored.step,
        "table_grid": for_library.spec.table_grid,
        "checksums": {name: _file_checksum(folder / name) for name in files},
    }
    if classifier:
        manifest["classifier"] = {
            "layer": classifier.layout.layer,
            "backbone_prefix": classifier.layout.backbone_prefix,
        }
    manifest["checksum"] = manifest_checksum({"format": FORMAT, **manifest})
    write_manifest(folder / MANIFEST, FORMAT, manifest)
    return layout


def _with_classifier(layout: TensorLayout, classifier: Classifier | None) -> TensorLayout:
    """A layout that only writes. The library's classifier holds the backbone under a prefix, and has no pooler."""
    if classifier is None:
        return layout
    combined = TensorLayout(layout.spec)
    for name, write in layout.writers.items():
        if not name.startswith("pooler."):
            combined.writers[classifier.layout.backbone_prefix + name] = write
    for name, tensor in classifier.tensors().items():
        combined.add_constant(name, tensor)
    return combined


def _write_library_tensors(
    path: Path, stored: StoredBackbone, layout: TensorLayout, dtype: torch.dtype, pixels: dict[str, Any]
) -> None:
    templates = {
        name: template.to(dtype) if template.is_floating_point() else template
        for name, template in layout.their_templates().items()
    }
    get_ours = functools.lru_cache(2)(stored.get)  # consecutive tensors of theirs are often parts of one of ours
    metadata = {PIXELS_KEY: json.dumps(pixels)}  # in case the file is passed on without its folder
    write_tensors(path, templates, lambda name: layout.writers[name](get_ours), metadata=metadata)


def _timm_pretrained_config(stored: StoredBackbone, crop_share: float) -> dict[str, Any]:
    pretrained = timm.pretrained_config(stored.spec, stored.mean, stored.std, stored.image_size, crop_share)
    if stored.why_no_standard_processor():
        return timm.disable_transform(pretrained, keep_normalisation=not stored.standardises)
    return pretrained


def _training_file_shapes(layout: TensorLayout, spec: BackboneSpec) -> dict[str, tuple[int, ...]]:
    """The tensors in `TRAINING_FILE`. `spec` is the trained one, and differs from the layout's after a resize."""
    names = layout.left_out()
    if layout.spec != spec:
        names.append("position_table")
    shapes = shapes_of(spec)
    return {name: shapes[name] for name in names}


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")
