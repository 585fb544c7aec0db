"""Translates the arguments that a checkpoint of DINO or iBOT stores. Their epochs are passes over the data."""

from collections.abc import Mapping
from typing import Any

from dinotrain.interop.official.settings.equivalents import VITS
from dinotrain.interop.official.settings.translation import Translation

# Our key for each argument whose value means the same.
_SAME = {
    "out_dim": "heads.cls.prototypes",
    "momentum_teacher": "schedule.momentum.peak",
    "warmup_teacher_temp": "schedule.temperature.start",
    "teacher_temp": "schedule.temperature.peak",
    "weight_decay": "schedule.weight_decay.peak",
    "weight_decay_end": "schedule.weight_decay.end",
    "lr": "schedule.lr.peak",
    "min_lr": "schedule.lr.end",
    "global_crops_scale": "crops.global_area",
    "local_crops_scale": "crops.local_area",
    "local_crops_number": "crops.local_count",
    "seed": "seed",
    "num_workers": "data.workers",
    "data_path": "data.path",
}
_SAME_IN_IBOT = {
    "lambda1": "loss.dino_weight",
    "lambda2": "loss.ibot_weight",
    "warmup_teacher_patch_temp": "schedule.patch_temperature.start",
    "teacher_patch_temp": "schedule.patch_temperature.peak",
}
# Our key, in steps, for each argument that counts epochs.
_LENGTHS = {
    "epochs": "run.steps",
    "warmup_epochs": "schedule.lr.warmup.steps",
    "freeze_last_layer": "schedule.freeze.steps",
    "warmup_teacher_temp_epochs": "schedule.temperature.warmup.steps",
}
# iBOT has these arguments and we do not. We always behave as with these values.
_FIXED_IN_IBOT = {
    "shared_head": True,
    "shared_head_teacher": True,
    "norm_in_head": None,
    "act_in_head": "gelu",
    "use_masked_im_modeling": True,
    "pred_shape": "block",
    "pred_start_epoch": 0,
    "global_crops_number": 2,
}
_DEFAULTS = {"use_bn_in_head": False, "optimizer": "adamw", **_FIXED_IN_IBOT}


def translate(given: Mapping[str, Any], gpus: int, steps_per_epoch: int, source: str) -> Translation:
    is_ibot = "pred_ratio" in given
    is_resnet = given.get("arch") == "resnet50"
    if is_ibot:
        translation = Translation("iBOT", "ibot_vits16", given, _DEFAULTS)
    else:
        translation = Translation("DINO", "dino_resnet50" if is_resnet else "dino_vits16", given, _DEFAULTS)

    with translation.translating(source):
        translation.copy({theirs: ours for theirs, ours in _SAME.items() if theirs in given})
        _carry_optimisation(translation, gpus, steps_per_epoch)
        translation.expect({"use_bn_in_head": False})
        _carry_backbone(translation, is_resnet)
        if is_ibot:
            _carry_ibot(translation)
        _mark_operational_arguments(translation)
    return translation


def _carry_optimisation(translation: Translation, gpus: int, steps_per_epoch: int) -> None:
    per_gpu = translation["batch_size_per_gpu"]
    translation.carry(["batch_size_per_gpu", "world_size"], {"batch.micro": per_gpu, "batch.size": per_gpu * gpus})
    for theirs, ours in _LENGTHS.items():
        translation.carry(theirs, {ours: int(translation[theirs]) * steps_per_epoch})
    translation.carry("clip_grad", {"optim.clip": translation["clip_grad"] or None})
    last_layer = "unit" if translation["norm_last_layer"] else "gain"
    translation.carry("norm_last_layer", {"heads.cls.last_layer": last_layer})
    if translation["optimizer"] in ("adamw", "sgd"):
        translation.copy({"optimizer": "optim.name"})
    else:
        translation.mark_unsupported("optimizer", "here it is adamw, sgd or a plug-in")


def _carry_backbone(translation: Translation, is_resnet: bool) -> None:
    drop_path_key = "drop_path" if "drop_path" in translation.given else "drop_path_rate"
    if is_resnet:
        translation.carry("arch", {"model.kind": "resnet"})
        translation.mark_unused("patch_size", drop_path_key, why="a ResNet ignores it")
        return
    # The tensors will tell all sizes but the number of attention heads.
    size = VITS.get(str(translation["arch"]).replace("deit", "vit"))
    translation.carry("arch", {"model.heads": size.heads} if size else {})
    translation.copy({"patch_size": "model.patch_size"})
    if drop_path_key in translation.given:
        translation.copy({drop_path_key: "model.drop_path"})
    translation.mark_unused("window_size", why="it is for Swin")


def _carry_ibot(translation: Translation) -> None:
    translation.copy(_SAME_IN_IBOT)
    ours = translation.ours
    ours["schedule.patch_temperature.warmup.steps"] = ours["schedule.temperature.warmup.steps"]
    ours["schedule.patch_temperature.per_epoch"] = True
    translation.expect(_FIXED_IN_IBOT)
    translation.mark_unused("patch_out_dim", why="patches use the CLS head")
    _carry_mask_ratios(translation)


def _carry_mask_ratios(translation: Translation) -> None:
    """For each image, iBOT picks one of its ratios and varies it by up to `pred_ratio_var`. 0 means no mask."""
    ratios = _as_list(translation["pred_ratio"])
    variations = _as_list(translation["pred_ratio_var"])
    if len(variations) == 1:
        variations = variations * len(ratios)
    ranges = [
        [round(ratio - variation, 9), round(ratio + variation, 9)]
        for ratio, variation in zip(ratios, variations, strict=True)
        if ratio
    ]
    whole_range = [min(low for low, _ in ranges), max(high for _, high in ranges)]
    masked_share = len(ranges) / len(ratios)
    translation.carry(["pred_ratio", "pred_ratio_var"], {"masks.share": masked_share, "masks.ratio": whole_range})
    if any(ratio_range != whole_range for ratio_range in ranges):
        translation.mark_unsupported("pred_ratio", f"here a mask's share is drawn from one range, {whole_range}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mark_operational_arguments(translation: Translation) -> None:
    translation.mark_harmless("use_fp16", why="up to rounding, since bf16 takes the place of float16")
    translation.mark_harmless("output_dir", "saveckp_freq", "load_from", why="see out= and checkpoint.keep_every")
    cluster_keys = ("ngpus", "nodes", "timeout", "partition", "use_volta32", "comment")
    translation.mark_harmless(*cluster_keys, why="see the cluster.* settings")
    translation.mark_harmless("dist_url", "local_rank", "rank", "gpu", why="`launch` or torchrun starts the ranks")
