"""Works out the architecture of another library's backbone, from its config.json or from its tensors alone."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.backbone_search import has_word
from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.interop.layouts import huggingface, huggingface_state, official, timm
from dinotrain.interop.layouts.tensor_layout import TensorLayout
from dinotrain.interop.model_folder import read_json
from dinotrain.interop.trainer_folder import NORM_EPS, find_settings_file, read_settings
from dinotrain.interop.training_arguments import TrainingArguments


@dataclass(frozen=True)
class Architecture:
    layout: TensorLayout
    assumed: dict[str, str] = field(default_factory=dict)  # a phrase for each fact that no file states, by topic


def describes_architecture(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of transformers (`model_type`) or of timm (`architecture`)."""
    return "model_type" in config or "architecture" in config


def is_transformers_config(config: dict[str, Any]) -> bool:
    """transformers can also wrap a timm model, whose files then have timm's layout."""
    return config.get("model_type", "timm_wrapper") != "timm_wrapper"


def layout_from_config(config: dict[str, Any], tensors: Tensors, source: str) -> TensorLayout:
    shapes = tensors.shapes
    if not is_transformers_config(config):
        return timm.layout_for(timm.read_spec(config, shapes, source), shapes)
    layout = huggingface.layout_for(huggingface.read_spec(config, shapes, source), config["model_type"])
    # A ViTModel has a mask token only if it was built with one, and the token's shape varies between model types.
    mask_token_shape = shapes.get("embeddings.mask_token", ())
    layout.link("mask_token", "embeddings.mask_token", leading_axis=len(mask_token_shape) == 3)
    return layout


def read_config_if_it_fits(file: Path, tensors: Tensors) -> dict[str, Any]:
    """Beside a weights file with an unusual name, a config.json may describe another model. It then counts as empty."""
    with suppress(UserError, OSError, KeyError, IndexError, TypeError, AttributeError):
        config = read_json(file)
        if describes_architecture(config):
            layout_from_config(config, tensors, "").check(tensors.shapes, "")
            return config
    return {}


def infer_architecture(tensors: Tensors, source: str, heads: int | None, arguments: TrainingArguments) -> Architecture:
    """Reads the architecture from the tensors' names and shapes. `heads` applies if `arguments` state no number."""
    shapes = tensors.shapes
    assumed = {}
    cls_token_shape = shapes.get("cls_token") or shapes.get("embeddings.cls_token")
    has_rope_periods = "rope_embed.periods" in shapes  # they tell the number of heads and RoPE's base
    if cls_token_shape and not has_rope_periods:
        dim = cls_token_shape[-1]
        stated_heads = arguments.attention_heads(dim)
        if stated_heads:
            heads = stated_heads
        else:
            heads = _unstated_heads(dim, source, heads, arguments)
            assumed["heads"] = f"{heads} attention heads"

    layout = _infer_layout(tensors, source, heads, arguments.prefix)
    spec = layout.spec
    if spec.has_attention:
        assumed["norm_eps"] = f"a LayerNorm epsilon of {spec.norm_eps:g}"
    if spec.has_table:
        rule = "antialiased" if spec.table_antialias else f"with an offset of {spec.table_offset:g}"
        assumed["table"] = f"a position table that is resized {rule}"
    elif spec.has_attention and not has_rope_periods:
        assumed["rope_base"] = f"a RoPE base of {spec.rope_base:g}"
    return Architecture(layout, assumed)


def _unstated_heads(dim: int, source: str, given: int | None, arguments: TrainingArguments) -> int:
    heads = official.given_or_usual_heads(dim, source, given)
    if given is None:
        arguments.check_assumed_heads(heads, dim, source)
    return heads


def _infer_layout(tensors: Tensors, source: str, heads: int | None, prefix: str) -> TensorLayout:
    shapes = tensors.shapes
    if huggingface_state.model_type_of(shapes):
        return layout_from_config(huggingface_state.infer_config(shapes, heads or 0), tensors, source)
    if timm.has_timm_names(shapes):
        return layout_from_config({"model_args": {"num_heads": heads}}, tensors, source)
    is_release = not has_word(prefix, "teacher") and not has_word(prefix, "student")
    layout = official.layout_for(official.read_spec(tensors, source, is_release, heads))
    layout.link("mask_token", "mask_token")
    return layout


def read_trainer_settings(path: Path, tensors: Tensors) -> dict[str, Any]:
    """The config.yaml of DINOv2 or DINOv3 that lies with the weights. It counts as empty if it is another model's."""
    with suppress(UserError, OSError):
        file = find_settings_file(path)
        settings = read_settings(file) if file else {}
        kernel_shape = tensors.shapes.get("patch_embed.proj.weight")
        patch_size = kernel_shape[-1] if kernel_shape else settings.get("student.patch_size")
        if "student.arch" in settings and settings.get("student.patch_size", 16) == patch_size:
            return settings
    return {}


def apply_trainer_settings(spec: BackboneSpec, settings: dict[str, Any]) -> BackboneSpec:
    """Takes from a ViT's config.yaml the facts that its tensors cannot tell."""
    if spec.has_table:
        offset = settings.get("student.interpolate_offset", 0.1)
        antialias = settings.get("student.interpolate_antialias")
        return replace(spec, table_offset=float(offset), table_antialias=bool(antialias))
    rope_base = settings.get("student.pos_embed_rope_base") or spec.rope_base
    norm_layer = settings.get("student.norm_layer", "layernorm")
    return replace(spec, rope_base=float(rope_base), norm_eps=NORM_EPS.get(norm_layer, spec.norm_eps))
