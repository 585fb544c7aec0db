"""Translates our settings to a config.yaml of DINOv3, or of DINOv2 if the backbone has a position table."""

import math
from typing import Any

from dinotrain.config.fields import leaves
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config
from dinotrain.interop.official.settings.equivalents import (
    CONVNEXTS,
    CURVES,
    PATCH_HEAD,
    SAME_IN_BOTH,
    SAME_IN_V2,
    SAME_IN_V3,
    V3_LR_FACTOR,
    VITS,
    ConvNextSize,
    VitSize,
)
from dinotrain.interop.official.settings.translation import nest_by_dots
from dinotrain.interop.trainer_folder import NORM_EPS

# Our keys that start like this describe the networks and their input. The others describe the training.
_NETWORK_KEYS = ("model.", "heads.", "data.", "crops.global_size", "crops.local_size")
_SCALING_RULES = {"sqrt": "sqrt_wrt_1024", "linear": "linear_wrt_256", "none": "none"}


def official_settings(config: Config, with_training: bool) -> tuple[dict[str, Any], list[str]]:
    """Returns the nested settings, and a caveat for each thing that the official code cannot do unchanged.

    The lengths in `config` must be in steps.
    """
    version = 2 if config.model.has_table else 3
    caveats: list[str] = []
    settings = _equivalent_settings(config, version, with_training)
    if config.model.has_attention:
        settings |= _vit_settings(config.model, version, caveats)
    else:
        settings["student.arch"] = _convnext_name(config.model, caveats)
    settings["ibot.separate_head"] = version == 3 or config.heads.patch_mode == "separate"
    if not config.heads.for_patches:
        settings["ibot.loss_weight"] = 0.0
    if with_training:
        settings |= _training_settings(config, version)
    caveats += _omissions(config, version, with_training)
    return nest_by_dots(dict(sorted(settings.items()))), caveats


def _equivalent_settings(config: Config, version: int, with_training: bool) -> dict[str, Any]:
    values = {key: value for key, value, _ in leaves(config)}
    our_keys = SAME_IN_BOTH | PATCH_HEAD | (SAME_IN_V2 if version == 2 else SAME_IN_V3)
    return {
        theirs: values[ours] for theirs, ours in our_keys.items() if with_training or ours.startswith(_NETWORK_KEYS)
    }


def _omissions(config: Config, version: int, with_training: bool) -> list[str]:
    caveats = []
    data = config.data
    default_data = Config().data
    if version == 2 and (data.mean != default_data.mean or data.std != default_data.std):
        caveats.append(f"DINOv2 has no setting for the normalisation, which is {data.mean} and {data.std}")
    if not with_training:
        caveats.append("the config says nothing of how it was trained, which evaluation does not need")
    elif config.gram_size or config.crops.sizes or config.distill.teacher:
        caveats.append(
            "the config says nothing of Gram anchoring, mixed crop sizes or distillation, "
            "which evaluation does not need"
        )
    if with_training and config.neighbours.weight:
        caveats.append("the config says nothing of the neighbour loss, which evaluation does not need")
    return caveats


def _convnext_name(model: BackboneSpec, caveats: list[str]) -> str:
    for name, size in CONVNEXTS.items():
        if size == ConvNextSize(model.dim, model.stages):
            return name
    caveats.append(f"the official code has no ConvNeXt with the stages {model.stages}")
    return "convnext_custom"


def _vit_name(model: BackboneSpec, caveats: list[str]) -> str:
    for name, size in VITS.items():
        if size == VitSize(model.dim, model.depth, model.heads, model.ffn_ratio):
            return name
    caveats.append(
        f"the official code has no size with width {model.dim}, {model.depth} blocks, {model.heads} heads and a "
        f"feed-forward ratio of {model.ffn_ratio:g}; add one there as vit_custom"
    )
    return "vit_custom"


def _vit_settings(model: BackboneSpec, version: int, caveats: list[str]) -> dict[str, Any]:
    settings = {
        "student.arch": _vit_name(model, caveats),
        "student.ffn_layer": _ffn_layer(model, version),
        "student.layerscale": model.layer_scale,
        "student.qkv_bias": model.qkv_bias != "none",
    }
    norm_layers = {eps: name for name, eps in NORM_EPS.items() if version == 3 or name == "layernorm"}
    if model.norm_eps not in norm_layers:
        caveats.append(f"DINOv{version} has no setting for model.norm_eps={model.norm_eps:g}, and takes 1e-6")
    if version == 2:
        return settings | {"student.block_chunks": 0}
    return settings | {
        "student.norm_layer": norm_layers.get(model.norm_eps, "layernorm"),
        "student.mask_k_bias": model.qkv_bias == "masked_key",
        "student.ffn_ratio": model.ffn_ratio,
        "student.pos_embed_rope_dtype": "fp32",
        "student.pos_embed_rope_rescale_coords": model.rope_rescale if model.rope_rescale != 1 else None,
        "student.pos_embed_rope_jitter_coords": model.rope_jitter if model.rope_jitter != 1 else None,
        "student.pos_embed_rope_shift_coords": model.rope_shift or None,
    }


def _ffn_layer(model: BackboneSpec, version: int) -> str:
    if model.ffn == "mlp":
        return "mlp"
    if version == 2:
        return "swiglufused"
    return f"swiglu{model.ffn_align}" if model.ffn_align in (32, 64, 128) else "swiglu"


def _training_settings(config: Config, version: int) -> dict[str, Any]:
    """These come as close to our run as the official settings allow. Evaluation reads none of them."""
    epoch_length = _epoch_length(config)
    scaling_rule, lr_factor = _lr_scaling(config, version)
    settings: dict[str, Any] = {
        "train.batch_size_per_gpu": config.batch.micro,
        "train.OFFICIAL_EPOCH_LENGTH": epoch_length,
        "optim.epochs": (config.run.steps or 1) // epoch_length,
        "optim.scaling_rule": scaling_rule,
        "optim.clip_grad": config.optim.clip or 0.0,
        "optim.adamw_beta1": config.optim.betas[0],
        "optim.adamw_beta2": config.optim.betas[1],
    }
    if version == 2:
        settings["train.centering"] = "centering" if config.loss.targets == "centering" else "sinkhorn_knopp"
    else:
        settings["crops.horizontal_flips"] = config.crops.flip > 0
    if version == 3 and config.schedule.exact_end:
        return settings | _schedules_section(config, epoch_length, lr_factor)
    return settings | _flat_schedule_keys(config, version, epoch_length, lr_factor)


def _epoch_length(config: Config) -> int:
    """The longest official epoch in which every length of the run is a whole number."""
    lengths = [config.run.steps or 1, config.schedule.freeze.steps or 0]
    for name in CURVES.values():
        curve = getattr(config.schedule, name)
        lengths += [curve.warmup.steps or 0, curve.decay.steps or 0]
    return math.gcd(*lengths)


def _lr_scaling(config: Config, version: int) -> tuple[str, float]:
    """Returns the official scaling rule, and the factor by which it scales the learning rate more than we do."""
    scaling = config.schedule.lr_scaling
    if version == 3:
        return _SCALING_RULES[scaling], V3_LR_FACTOR if scaling == "sqrt" else 1
    # DINOv2 has only the square-root rule.
    if scaling == "sqrt":
        return _SCALING_RULES["sqrt"], 1
    our_scale = config.batch.size / 256 if scaling == "linear" else 1
    return _SCALING_RULES["sqrt"], math.sqrt(config.batch.size / 1024) / our_scale


def _schedules_section(config: Config, epoch_length: int, lr_factor: float) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "schedules.lr.freeze_last_layer_epochs": _in_epochs(config.schedule.freeze.steps, epoch_length)
    }
    for theirs, ours in CURVES.items():
        curve = getattr(config.schedule, ours)
        factor = lr_factor if theirs == "lr" else 1
        section = f"schedules.{theirs}"
        settings[f"{section}.start"] = curve.start
        settings[f"{section}.peak"] = curve.peak / factor
        settings[f"{section}.end"] = _end_value(curve) / factor
        settings[f"{section}.warmup_epochs"] = _in_epochs(curve.warmup.steps, epoch_length)
        if curve.decay.steps is not None:
            settings[f"{section}.cosine_epochs"] = _in_epochs(curve.decay.steps, epoch_length)
    return settings


def _flat_schedule_keys(config: Config, version: int, epoch_length: int, lr_factor: float) -> dict[str, Any]:
    schedule = config.schedule
    lr_key = "optim.lr" if version == 3 else "optim.base_lr"
    return {
        lr_key: schedule.lr.peak / lr_factor,
        "optim.min_lr": _end_value(schedule.lr),
        "optim.warmup_epochs": _in_epochs(schedule.lr.warmup.steps, epoch_length),
        "optim.freeze_last_layer_epochs": _in_epochs(schedule.freeze.steps, epoch_length),
        "optim.weight_decay": schedule.weight_decay.peak,
        "optim.weight_decay_end": _end_value(schedule.weight_decay),
        "teacher.momentum_teacher": schedule.momentum.peak,
        "teacher.final_momentum_teacher": _end_value(schedule.momentum),
        "teacher.warmup_teacher_temp": schedule.temperature.start,
        "teacher.teacher_temp": schedule.temperature.peak,
        "teacher.warmup_teacher_temp_epochs": _in_epochs(schedule.temperature.warmup.steps, epoch_length),
    }


def _in_epochs(steps: int | None, epoch_length: int) -> int:
    return (steps or 0) // epoch_length


def _end_value(curve: Schedule) -> float:
    return curve.peak if curve.end is None else curve.end
