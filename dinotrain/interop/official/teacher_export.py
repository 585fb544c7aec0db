"""`export format=official_teacher`: writes a teacher_checkpoint.pth with heads, and its config.yaml."""

import json
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import write_tensors
from dinotrain.interop.layouts import official
from dinotrain.interop.layouts.official_heads import head_shapes, official_names
from dinotrain.interop.layouts.tensor_layout import TensorLayout
from dinotrain.interop.model_folder import PIXELS_KEY
from dinotrain.interop.official.settings.to_dinov2_v3 import official_settings
from dinotrain.interop.trainer_folder import SETTINGS_FILE, TEACHER_FILE
from dinotrain.utils.files import write_text
from dinotrain.weights.heads import StoredHeads
from dinotrain.weights.stored_backbone import StoredBackbone


def write_teacher(folder: Path, stored: StoredBackbone, name: str, dtype: torch.dtype) -> list[str]:
    """Returns a caveat for each thing that the official code cannot do unchanged. `name` is used in messages."""
    if not stored.heads:
        raise UserError(f"{name} holds no heads; name a checkpoint or a run with one, or use format=official")
    if stored.spec.has_batch_norm:
        raise UserError("the evaluation code of DINOv2 and DINOv3 has no ResNet; use format=official")
    if stored.standardises:
        raise UserError(
            f"{name} was trained with data.standardise=true, which the official code cannot do; "
            "use format=official with dinotrain.preprocessing"
        )
    _write_checkpoint(folder / TEACHER_FILE, stored, stored.heads, dtype)

    config = _config_to_export(stored, stored.heads)
    settings, caveats = official_settings(config, with_training=stored.checkpoint is not None)
    text = yaml.safe_dump(settings, sort_keys=False)
    if stored.checkpoint:
        text = f"# The run's batch is that of {config.micro_batches} GPUs.\n{text}"
    write_text(folder / SETTINGS_FILE, text)
    return caveats


def _write_checkpoint(path: Path, stored: StoredBackbone, heads: StoredHeads, dtype: torch.dtype) -> None:
    layout = _training_layout(stored.spec)
    templates = {f"backbone.{name}": template.to(dtype) for name, template in layout.their_templates().items()}
    our_names = {theirs: ours for ours, theirs in official_names(heads.spec).items()}
    shapes = head_shapes(stored.spec.dim, heads.spec)
    for theirs, ours in our_names.items():
        templates[theirs] = torch.empty(shapes[ours], dtype=dtype, device="meta")

    # Weight normalisation always stores a gain. Our heads with `last_layer=unit` have none, so they get ones.
    unit_gains = {}
    for theirs in our_names:
        gain = theirs.replace("weight_v", "weight_g")
        if gain not in our_names:
            unit_gains[gain] = torch.ones(len(templates[theirs]), 1, dtype=dtype)

    def get(name: str) -> torch.Tensor:
        if name.startswith("backbone."):
            return layout.writers[name.removeprefix("backbone.")](stored.get)
        if name in unit_gains:
            return unit_gains[name]
        return heads.get(our_names[name])

    entries: dict[str, object] = {PIXELS_KEY: json.dumps(stored.pixel_entries())}
    if stored.step:
        entries["iteration"] = stored.step - 1
    write_tensors(path, templates | unit_gains, get, wrap=lambda tensors: {"teacher": tensors, **entries})


def _training_layout(spec: BackboneSpec) -> TensorLayout:
    """Unlike a released backbone, a teacher keeps the mask token and the biases as they were trained."""
    layout = official.layout_for(spec)
    layout.link("mask_token", "mask_token")
    if spec.has_attention and spec.position == "rope":  # DINOv3's `bias_mask` hides the key bias, so none is zeroed
        for block in range(spec.depth):
            bias = f"blocks.{block}.attn.qkv.bias"
            layout.link(bias, bias)
    return layout


def _config_to_export(stored: StoredBackbone, heads: StoredHeads) -> Config:
    spec = stored.spec
    # The official code sizes its position table by the global crop.
    global_size = (spec.table_grid or 0) * spec.patch_size if spec.has_table else stored.image_size
    if stored.checkpoint:
        config = stored.checkpoint.config
        local_size = config.crops.local_size
    else:
        config = Config(model=spec, heads=heads.spec)
        local_patches = global_size * 3 // 7 // spec.patch_size  # in the usual ratio of 96 to 224
        local_size = max(local_patches, 1) * spec.patch_size
    data = replace(config.data, mean=stored.mean, std=stored.std)
    crops = replace(config.crops, global_size=global_size, local_size=local_size)
    return replace(config, data=data, crops=crops)
