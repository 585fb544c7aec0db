"""Our settings as a config.yaml of DINOv3, or of DINOv2 for a backbone with a position table."""

import math
from typing import Any

from dinotrain.config.fields import leaves
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.interop.official.settings import equivalents as tables
from dinotrain.interop.official.settings.schedules import FORM_B, V3_LR_FACTOR
from dinotrain.interop.official.settings.translation import nested

UNOFFICIAL_ARCH = "vit_custom"


def official_settings(config: Config, with_training: bool) -> tuple[dict[str, Any], list[str]]:
    """`config` is settled. Also returns what the official code cannot build as it is."""
    model, ours = config.model, {key: value for key, value, _ in leaves(config)}
    version = 2 if model.has_table else 3
    same = tables.SAME | tables.PATCH_HEAD | (tables.SAME_IN_V2 if version == 2 else tables.SAME_IN_V3)
    of_networks = ("model.", "heads.", "data.", "crops.global_size", "crops.local_size")
    theirs = {key: ours[own] for key, own in same.items() if with_training or own.startswith(of_networks)}
    backbone, caveats = _backbone(model, version)
    theirs |= backbone | {"ibot.separate_head": version == 3 or config.heads.patch_mode == "separate"}
    if not config.heads.for_patches:
        theirs["ibot.loss_weight"] = 0.0
    if version == 2 and (config.data.mean, config.data.std) != (Config().data.mean, Config().data.std):
        caveats.append(
            f"DINOv2 has no setting for the normalisation, which is {config.data.mean} and {config.data.std}"
        )
    if not with_training or config.gram_size or config.crops.sizes or config.distill.teacher:
        lacks = "Gram anchoring, mixed crop sizes or distillation" if with_training else "how it was trained"
        caveats.append(f"the config says nothing of {lacks}, which evaluation does not need")
    return nested(dict(sorted((theirs | _training(config, version) if with_training else theirs).items()))), caveats


def _backbone(model: BackboneSpec, version: int) -> tuple[dict[str, Any], list[str]]:
    if not model.has_attention:
        names = (name for name, sizes in tables.CONVNEXTS.items() if sizes == (model.dim, model.stages))
        arch = next(names, "convnext_custom")
        return {"student.arch": arch}, [f"the official code has no ConvNeXt with the stages {model.stages}"] * (
            "custom" in arch
        )
    arch = next((name for name, sizes in tables.VITS.items() if _has_sizes(model, sizes)), UNOFFICIAL_ARCH)
    sizes = (
        f"width {model.dim}, {model.depth} blocks, {model.heads} heads and a feed-forward ratio of {model.ffn_ratio:g}"
    )
    caveats = [f"the official code has no size with {sizes}; add one there as {arch}"] * (arch == UNOFFICIAL_ARCH)
    gated = "swiglufused" if version == 2 else f"swiglu{model.ffn_align if model.ffn_align in (32, 64, 128) else ''}"
    theirs = {"arch": arch, "ffn_layer": "mlp" if model.ffn == "mlp" else gated, "layerscale": model.layer_scale}
    theirs["qkv_bias"] = model.qkv_bias != "none"
    norms = {eps: name for name, eps in tables.NORM_EPS.items() if version == 3 or name == "layernorm"}
    if model.norm_eps not in norms:
        caveats.append(f"DINOv{version} has no setting for model.norm_eps={model.norm_eps:g}, and takes 1e-6")
    if version == 2:
        theirs["block_chunks"] = 0
    else:
        theirs |= {"norm_layer": norms.get(model.norm_eps, "layernorm"), "mask_k_bias": model.qkv_bias == "masked_key"}
        theirs |= {"ffn_ratio": model.ffn_ratio, "pos_embed_rope_dtype": "fp32"}
        theirs["pos_embed_rope_rescale_coords"] = model.rope_rescale if model.rope_rescale != 1 else None
        theirs["pos_embed_rope_jitter_coords"] = model.rope_jitter if model.rope_jitter != 1 else None
        theirs["pos_embed_rope_shift_coords"] = model.rope_shift or None
    return {f"student.{key}": value for key, value in theirs.items()}, caveats


def _has_sizes(model: BackboneSpec, sizes: tuple[int, int, int, float]) -> bool:
    return (model.dim, model.depth, model.heads, model.ffn_ratio) == sizes


def _training(config: Config, version: int) -> dict[str, Any]:
    """As near as their settings come. Evaluation reads none of these."""
    schedule, lr = config.schedule, config.schedule.lr
    curves = {name: getattr(schedule, ours) for name, ours in FORM_B.items()}
    lengths = [one.steps or 0 for curve in curves.values() for one in (curve.warmup, curve.decay)]
    epoch = math.gcd(config.run.steps or 1, schedule.freeze.steps or 0, *lengths)
    rule = {"sqrt": "sqrt_wrt_1024", "linear": "linear_wrt_256", "none": "none"}[schedule.lr_scaling]
    factor: float = V3_LR_FACTOR if (version, schedule.lr_scaling) == (3, "sqrt") else 1
    if version == 2 and schedule.lr_scaling != "sqrt":  # it has no other rule
        own = config.batch.size / 256 if schedule.lr_scaling == "linear" else 1
        rule, factor = "sqrt_wrt_1024", math.sqrt(config.batch.size / 1024) / own
    theirs: dict[str, Any] = {
        "train.batch_size_per_gpu": config.batch.micro,
        "train.OFFICIAL_EPOCH_LENGTH": epoch,
        "optim.epochs": (config.run.steps or 1) // epoch,
        "optim.scaling_rule": rule,
        "optim.clip_grad": config.optim.clip or 0.0,
        "optim.adamw_beta1": config.optim.betas[0],
        "optim.adamw_beta2": config.optim.betas[1],
    }
    if version == 2:
        theirs["train.centering"] = "centering" if config.loss.targets == "centering" else "sinkhorn_knopp"
    else:
        theirs["crops.horizontal_flips"] = config.crops.flip > 0
    ends = {name: curve.peak if curve.end is None else curve.end for name, curve in curves.items()}
    if version == 3 and schedule.exact_end:
        for name, curve in curves.items():
            by = factor if name == "lr" else 1
            parts = {"start": curve.start, "peak": curve.peak / by, "end": ends[name] / by}
            parts["warmup_epochs"] = (curve.warmup.steps or 0) // epoch
            parts |= {} if curve.decay.steps is None else {"cosine_epochs": curve.decay.steps // epoch}
            theirs |= {f"schedules.{name}.{part}": value for part, value in parts.items()}
        return theirs | {"schedules.lr.freeze_last_layer_epochs": (schedule.freeze.steps or 0) // epoch}
    return theirs | {
        "optim.lr" if version == 3 else "optim.base_lr": lr.peak / factor,
        "optim.min_lr": ends["lr"],
        "optim.warmup_epochs": (lr.warmup.steps or 0) // epoch,
        "optim.freeze_last_layer_epochs": (schedule.freeze.steps or 0) // epoch,
        "optim.weight_decay": schedule.weight_decay.peak,
        "optim.weight_decay_end": ends["weight_decay"],
        "teacher.momentum_teacher": schedule.momentum.peak,
        "teacher.final_momentum_teacher": ends["momentum"],
        "teacher.warmup_teacher_temp": schedule.temperature.start,
        "teacher.teacher_temp": schedule.temperature.peak,
        "teacher.warmup_teacher_temp_epochs": (schedule.temperature.warmup.steps or 0) // epoch,
    }
