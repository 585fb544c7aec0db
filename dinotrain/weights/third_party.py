"""Reads the weights of other libraries, with their architecture and their rule for resizing a position table."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.data import DataConfig
from dinotrain.errors import UserError
from dinotrain.interop.backbone_search import find_network, has_word, listed
from dinotrain.interop.files.sharded import is_sharded, read_sharded
from dinotrain.interop.files.tensor_files import Tensors, read_tensors
from dinotrain.interop.hub import CARD, PROCESSOR, SETTINGS, WEIGHT_FILES, shard_names
from dinotrain.interop.hub import download as download
from dinotrain.interop.layouts import huggingface, huggingface_state, official, timm
from dinotrain.interop.layouts.tensor_layout import Layout
from dinotrain.interop.official.settings.equivalents import NORM_EPS
from dinotrain.interop.official.settings.translation import read_settings
from dinotrain.interop.processors import Statistics, processor_view, timm_view
from dinotrain.interop.training_arguments import Recorded
from dinotrain.runs.history import Origin
from dinotrain.weights.heads import read_heads
from dinotrain.weights.stored_backbone import PIXELS_KEY, StoredBackbone

_JOINT_PROCESSOR = "processor_config.json"  # transformers prefers the image processor in it
_INFERENCE_SIZE = 224


def read_foreign(path: Path, name: str, heads: int | None = None, network: str = "teacher") -> StoredBackbone:
    """`path` is a file of weights, a sharded folder, or a folder with a config.json.

    `heads` counts where nothing says how many attention heads there are.
    """
    with _naming_oddities(name):
        if is_sharded(path):
            return read_network(read_sharded(path), path, name, heads, network)
        if (settings := _folder_settings(path)).get("model_type", "timm_wrapper") != "timm_wrapper":
            huggingface.require_known(settings["model_type"], name)
        return read_network(read_tensors(_weight_files(path) if path.is_dir() else [path]), path, name, heads, network)


def settings_near(path: Path) -> Path | None:
    """The config.yaml of the official output folder that a checkpoint lies in, or the one beside it."""
    parents = path.absolute().parents
    tops = [parents[place + 1] for place in range(min(2, len(parents) - 1)) if parents[place].name in ("ckpt", "eval")]
    return next(filter(Path.is_file, (folder / "config.yaml" for folder in (parents[0], *tops))), None)


def read_network(every: Tensors, path: Path, name: str, heads: int | None, network: str) -> StoredBackbone:
    """`every` are the tensors at `path`."""
    with _naming_oddities(name):
        return _read(every, path, name, heads, network)


@contextmanager
def _naming_oddities(name: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, ZeroDivisionError) as error:
        what = f"lacks {error.args[0]}" if isinstance(error, KeyError) else f"has odd settings or shapes ({error})"
        raise UserError(f"{name} {what}, so its architecture cannot be read") from error


def _folder_settings(path: Path) -> dict[str, Any]:
    """Those of a transformers or timm folder, if `path` is one or is its file of weights."""
    file = (path if path.is_dir() else path.parent) / SETTINGS
    return _json(file) if (path.is_dir() or path.name in WEIGHT_FILES) and file.exists() else {}


def _read(every: Tensors, path: Path, name: str, heads: int | None, network: str) -> StoredBackbone:
    folder, settings = path if path.is_dir() else path.parent, _folder_settings(path)
    is_the_folders = bool(settings)
    tensors, prefix, others = find_network(every, name, network)
    tensors, recorded = huggingface_state.as_in_files(tensors), Recorded(every.values, prefix)
    settings = settings if is_the_folders else _fitting_settings(folder / SETTINGS, tensors)
    notes = [f"using {listed([prefix])}, and not {listed(others)}"] if others else []
    notes += [f"using {folder / SETTINGS}"] * (bool(settings) and not is_the_folders)
    assumed: dict[str, str] = {}
    trained_with = {} if settings or network == "frozen" else _training_settings(path, tensors)
    notes += [f"using {settings_near(path)}"] * bool(trained_with)
    recorded.values = {**recorded.values, **trained_with}
    if _is_described(settings):
        layout = _described(settings, tensors, name)
    else:
        recorded.values = {**recorded.values, **{f"{SETTINGS}.{key}": value for key, value in settings.items()}}
        layout, assumed = _undescribed(tensors, name, heads, recorded)
    layout.check(tensors.shapes, name if not prefix else f"{name} (under {prefix})")
    spec = layout.spec
    if trained_with and spec.has_attention:
        stated = _stated_in(trained_with, spec)
        spec, assumed = replace(spec, **stated), {topic: assumed[topic] for topic in assumed.keys() & {"heads"}}
    if layout.left_out():
        spec = replace(spec, mask_token="mask_token" in layout.readers, local_norm=False)
    is_about_another = not settings and (folder / SETTINGS).exists()
    stats, size = _view(settings, None if is_about_another else folder, spec.channels)
    pixels = settings.get(PIXELS_KEY) or every.values.get(PIXELS_KEY, {})
    if isinstance(pixels, str):  # in a .pth
        pixels = json.loads(pixels)
    stats = stats or {key: pixels[key] for key in ("mean", "std") if key in pixels}
    stats = stats or recorded.normalisation(spec.channels)
    if not stats:
        stats = _usual_normalisation(spec.channels)
        assumed["normalisation"] = f"normalisation with mean {stats['mean']} and std {stats['std']}"
    patch = spec.patch_size
    size = size or pixels.get("image_size") or recorded.image_size(patch)
    size = size or max(round(_INFERENCE_SIZE / patch), 1) * patch
    notes += [f"using its own {', '.join(recorded.used)}"] * bool(recorded.used)
    shown = (name if path.name != Path(name).name else path.name) + f" ({network})" * (network != "teacher")
    lineage = [Origin(shown, licence=_licence(folder if settings else path, settings))]
    view = stats["mean"], stats["std"], size
    step = iteration + 1 if type(iteration := every.values.get("iteration")) is int else 0
    stored = StoredBackbone(spec, *view, step, lambda ours: layout.readers[ours](tensors.get), lineage)
    stored = stored.with_pixel_entries(pixels | stats | {"image_size": size})
    return replace(stored, notes=notes, assumed=assumed, heads=read_heads(every, prefix, spec.dim))


def _training_settings(path: Path, tensors: Tensors) -> dict[str, Any]:
    """Those of DINOv2 or DINOv3 that lie with the weights, unless they are about another model."""
    with suppress(UserError, OSError):
        given = read_settings(file) if (file := settings_near(path)) else {}
        patch = tensors.shapes.get("patch_embed.proj.weight", [given.get("student.patch_size")])[-1]
        if "student.arch" in given and given.get("student.patch_size", 16) == patch:
            return given
    return {}


def _stated_in(given: dict[str, Any], spec: BackboneSpec) -> dict[str, Any]:
    """What the tensors cannot tell."""
    if spec.has_table:
        offset, antialias = given.get("student.interpolate_offset", 0.1), given.get("student.interpolate_antialias")
        return {"table_offset": float(offset), "table_antialias": bool(antialias)}
    base, norm = (
        given.get("student.pos_embed_rope_base") or spec.rope_base,
        given.get("student.norm_layer", "layernorm"),
    )
    return {"rope_base": float(base), "norm_eps": NORM_EPS.get(norm, spec.norm_eps)}


def _usual_normalisation(channels: int) -> dict[str, list[float]]:
    if channels == 3:
        return {"mean": DataConfig().mean, "std": DataConfig().std}
    return {"mean": [0.5] * channels, "std": [0.25] * channels}


def _is_described(settings: dict[str, Any]) -> bool:
    return "model_type" in settings or "architecture" in settings


def _fitting_settings(file: Path, tensors: Tensors) -> dict[str, Any]:
    """Beside a file of any other name, a config.json may be about something else."""
    with suppress(UserError, OSError, KeyError, IndexError, TypeError, AttributeError):
        if _is_described(settings := _json(file)):
            _described(settings, tensors, "").check(tensors.shapes, "")
            return settings
    return {}


def _described(settings: dict[str, Any], tensors: Tensors, name: str) -> Layout:
    shapes = tensors.shapes
    if settings.get("model_type", "timm_wrapper") == "timm_wrapper":
        return timm.layout_for(timm.read_spec(settings, shapes, name), shapes)
    layout = huggingface.layout_for(huggingface.read_spec(settings, shapes, name), settings["model_type"])
    layout.link("mask_token", "embeddings.mask_token", lead=len(shapes.get("embeddings.mask_token", ())) == 3)
    return layout


def _undescribed(tensors: Tensors, name: str, heads: int | None, recorded: Recorded) -> tuple[Layout, dict[str, str]]:
    """From the names and shapes. It also returns what those cannot tell."""
    shapes, assumed = tensors.shapes, {}
    token, has_periods = shapes.get("cls_token") or shapes.get("embeddings.cls_token"), "rope_embed.periods" in shapes
    if token and not has_periods:
        stated = recorded.heads(token[-1])
        heads = stated or official.assumed_heads(token[-1], name, heads)
        assumed = {} if stated else {"heads": f"{heads} attention heads"}
    if huggingface_state.model_type_of(shapes):
        layout = _described(huggingface_state.settings_of(shapes, heads or 0), tensors, name)
    elif timm.is_timm(shapes):
        layout = _described({"model_args": {"num_heads": heads}}, tensors, name)
    else:
        is_release = not any(has_word(recorded.prefix, role) for role in ("teacher", "student"))
        layout = official.layout_for(official.read_spec(shapes, tensors.get, name, is_release, heads))
        layout.link("mask_token", "mask_token")
    spec = layout.spec
    if spec.has_attention:
        assumed["norm_eps"] = f"a LayerNorm epsilon of {spec.norm_eps:g}"
    if spec.has_table:
        rule = "antialiased" if spec.table_antialias else f"with an offset of {spec.table_offset:g}"
        assumed["table"] = f"a position table that is resized {rule}"
    elif spec.has_attention and not has_periods:
        assumed["rope_base"] = f"a RoPE base of {spec.rope_base:g}"
    return layout, assumed


def _view(settings: dict[str, Any], folder: Path | None, channels: int) -> tuple[Statistics, int | None]:
    """As far as the settings and the processor in `folder` give them."""
    statistics, size = timm_view(settings, channels)
    if statistics or not folder:
        return statistics, size
    joint = folder / _JOINT_PROCESSOR
    if joint.exists() and (processor := _json(joint).get("image_processor")):
        return processor_view(processor, channels, str(joint))
    if (folder / PROCESSOR).exists():
        return processor_view(_json(folder / PROCESSOR), channels, str(folder / PROCESSOR))
    return statistics, size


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
