"""Reads the weights of other libraries, with their architecture and their rule for resizing a position table."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dinotrain.config.data import DataConfig
from dinotrain.errors import UserError
from dinotrain.runs.history import Origin
from dinotrain.weights.hub import CARD, PROCESSOR, SETTINGS, WEIGHT_FILES, shard_names
from dinotrain.weights.hub import download as download
from dinotrain.weights.layouts import huggingface, official, timm
from dinotrain.weights.layouts.base import Layout
from dinotrain.weights.stored import StoredBackbone
from dinotrain.weights.tensor_files import Tensors, read_tensors

# Where a whole training checkpoint keeps the network that counts, in order of preference.
_WRAPPERS = ("teacher.", "model.teacher.", "state_dict.", "model.", "")
_MARKS = ("cls_token", "conv1.weight", "downsample_layers.0.0.weight", "stem.0.weight")
_HEADS = re.compile(r"(head\.(?!norm)|(dino_|ibot_)head\.|fc\.|classifier\.|pooler\.|projectors\.|linear_head\.)")
_INFERENCE_SIZE = 224


def read_foreign(path: Path, name: str, heads: int | None = None) -> StoredBackbone:
    """`path` is a file of weights, or a folder with a config.json."""
    try:
        settings = _json(path / SETTINGS) if path.is_dir() else {}
        tensors = read_tensors(_weight_files(path) if path.is_dir() else [path])
        if "model_type" in settings and settings["model_type"] != "timm_wrapper":
            layout, tensors, view = _huggingface(settings, tensors, path, name)
        else:
            layout, tensors, view = _timm_or_official(settings, tensors, name, heads)
    except (KeyError, IndexError, TypeError, ZeroDivisionError) as error:
        what = f"lacks {error.args[0]}" if isinstance(error, KeyError) else f"has odd settings or shapes ({error})"
        raise UserError(f"{name} {what}, so its architecture cannot be read") from error
    layout.check(tensors.shapes, name)
    spec, usual = layout.spec, DataConfig()
    if layout.left_out():
        spec = replace(spec, mask_token="mask_token" in layout.readers, local_norm=False)
    mean, std = (usual.mean, usual.std) if spec.channels == 3 else ([0.5] * spec.channels, [0.25] * spec.channels)
    size = view.get("size") or max(round(_INFERENCE_SIZE / spec.patch_size), 1) * spec.patch_size
    origin = Origin(name if path.name != Path(name).name else path.name, licence=_licence(path, settings))
    stats = view.get("mean") or mean, view.get("std") or std
    return StoredBackbone(spec, *stats, size, 0, lambda ours: layout.readers[ours](tensors.get), [origin])


def _huggingface(
    settings: dict[str, Any], tensors: Tensors, folder: Path, name: str
) -> tuple[Layout, Tensors, dict[str, Any]]:
    wrapper = re.compile(rf"^({re.escape(settings['model_type'])}\.)?(model\.)?")
    tensors = _without_heads(tensors.renamed(lambda key: wrapper.sub("", key)))
    spec = huggingface.read_spec(settings, tensors.shapes, name)
    layout = huggingface.layout_for(spec, settings["model_type"])
    layout.link("mask_token", "embeddings.mask_token", lead=len(tensors.shapes.get("embeddings.mask_token", ())) == 3)
    processor = _json(folder / PROCESSOR) if (folder / PROCESSOR).exists() else {}
    size = processor.get("crop_size") or processor.get("size")
    size = size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size
    return layout, tensors, {"mean": processor.get("image_mean"), "std": processor.get("image_std"), "size": size}


def _timm_or_official(
    settings: dict[str, Any], tensors: Tensors, name: str, heads: int | None
) -> tuple[Layout, Tensors, dict[str, Any]]:
    tensors = tensors.renamed(
        lambda key: re.sub(r"\b(module|_orig_mod|_checkpoint_wrapped_module|timm_model)\.", "", key)
    )
    prefixes = [wrapper + inner for wrapper in _WRAPPERS for inner in ("backbone.", "")]
    prefix = next((prefix for prefix in prefixes for mark in _MARKS if prefix + mark in tensors.shapes), None)
    if prefix is None:
        raise UserError(
            f"{name} holds no backbone: none of {', '.join(_MARKS)} is among its {len(tensors.shapes)} tensors"
        )

    def plain(key: str) -> str | None:
        unchunked = re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", key.removeprefix(prefix))
        return unchunked if key.startswith(prefix) and unchunked != "masked_embed" else None

    tensors = _without_heads(tensors.renamed(plain))
    if not settings and not timm.is_timm(tensors.shapes):
        spec = official.read_spec(tensors.shapes, tensors.get, name, "teacher" not in prefix, heads)
        layout = official.layout_for(spec)
        layout.link("mask_token", "mask_token")
        return layout, tensors, {}
    view = settings.get("pretrained_cfg") or settings
    layout = timm.layout_for(timm.read_spec(settings, tensors.shapes, name), tensors.shapes)
    return layout, tensors, {"mean": view.get("mean"), "std": view.get("std"), "size": view.get("input_size", [0])[-1]}


def _without_heads(tensors: Tensors) -> Tensors:
    return tensors.renamed(lambda key: None if _HEADS.match(key) else key)


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / part for part in shard_names(_json(index))]
    raise UserError(f"{folder} has a {SETTINGS}, but neither {' nor '.join(WEIGHT_FILES)}")


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from error


def _licence(path: Path, settings: dict[str, Any]) -> str | None:
    card = (path / CARD).read_text("utf-8-sig", "replace") if (path / CARD).is_file() else ""
    found = dict(re.findall(r"^(license|license_name): *[\"']?([\w.+ -]+)", card.partition("\n---")[0], re.MULTILINE))
    return found.get("license_name") or found.get("license") or settings.get("pretrained_cfg", {}).get("license")
