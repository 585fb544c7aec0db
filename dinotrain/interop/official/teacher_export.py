"""`export format=official_teacher`: a teacher_checkpoint.pth with heads, and the config.yaml that goes with it."""

import json
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import write_tensors
from dinotrain.interop.layouts import official
from dinotrain.interop.official.settings.to_dinov2_v3 import official_settings
from dinotrain.utils.files import write_text
from dinotrain.weights.heads import head_shapes, official_names
from dinotrain.weights.stored_backbone import PIXELS_KEY, StoredBackbone

TEACHER_FILE, SETTINGS_FILE = "teacher_checkpoint.pth", "config.yaml"


def write_teacher(folder: Path, stored: StoredBackbone, name: str, dtype: torch.dtype) -> list[str]:
    """Returns what the official code cannot do as it is."""
    spec, heads = stored.spec, stored.heads
    if not heads:
        raise UserError(f"{name} holds no heads; name a checkpoint or a run with one, or use format=official")
    if spec.has_batch_norm:
        raise UserError("the evaluation code of DINOv2 and DINOv3 has no ResNet; use format=official")
    if stored.standardises:
        raise UserError(
            f"{name} was trained with data.standardise=true, which the official code cannot do; "
            "use format=official with dinotrain.preprocessing"
        )
    layout, names = official.layout_for(spec), {theirs: ours for ours, theirs in official_names(heads.spec).items()}
    layout.link("mask_token", "mask_token")
    for block in range(spec.depth * (spec.position == "rope") * spec.has_attention):  # its bias_mask hides the keys'
        layout.link(bias := f"blocks.{block}.attn.qkv.bias", bias)
    shapes = head_shapes(spec.dim, heads.spec)
    like = {f"backbone.{theirs}": tensor.to(dtype) for theirs, tensor in layout.theirs().items()}
    like |= {theirs: torch.empty(shapes[ours], dtype=dtype, device="meta") for theirs, ours in names.items()}
    fixed_gains = {f"{key[:-1]}g": len(like[key]) for key in names if key.endswith("_v") and f"{key[:-1]}g" not in like}
    like |= {key: torch.ones(rows, 1, dtype=dtype) for key, rows in fixed_gains.items()}

    def get(key: str) -> torch.Tensor:
        if key.startswith("backbone."):
            return layout.writers[key.removeprefix("backbone.")](stored.get)
        return like[key] if key in fixed_gains else heads.get(names[key])

    entries: dict[str, object] = {PIXELS_KEY: json.dumps(stored.pixel_entries())}
    if stored.step:
        entries["iteration"] = stored.step - 1
    write_tensors(folder / TEACHER_FILE, like, get, lambda tensors: {"teacher": tensors, **entries})
    config = stored.checkpoint.config if stored.checkpoint else Config(model=spec, heads=heads.spec)
    side = (spec.table_grid or 0) * spec.patch_size if spec.has_table else stored.image_size  # it sizes their table
    config = replace(config, data=replace(config.data, mean=stored.mean, std=stored.std))
    config.crops = replace(config.crops, global_size=side)
    if not stored.checkpoint:
        config.crops.local_size = max(side * 3 // 7 // spec.patch_size, 1) * spec.patch_size  # as 96 is to 224
    settings, caveats = official_settings(config, with_training=stored.checkpoint is not None)
    gpus = f"# The run's batch is that of {config.micro_batches} GPUs.\n" * (stored.checkpoint is not None)
    write_text(folder / SETTINGS_FILE, gpus + yaml.safe_dump(settings, sort_keys=False))
    return caveats
