"""Translates the arguments that a checkpoint of DINO or iBOT stores. Their epochs are passes over the data."""

from collections.abc import Mapping
from typing import Any

from dinotrain.interop.official.settings.equivalents import VITS
from dinotrain.interop.official.settings.translation import Translation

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


def translate(given: Mapping[str, Any], gpus: int, steps_per_epoch: int, source: str) -> Translation:
    is_ibot, is_resnet = "pred_ratio" in given, given.get("arch") == "resnet50"
    base = "ibot_vits16" if is_ibot else "dino_resnet50" if is_resnet else "dino_vits16"
    defaults = {"use_bn_in_head": False, "optimizer": "adamw", **_FIXED_IN_IBOT}
    theirs = Translation("iBOT" if is_ibot else "DINO", base, given, defaults)
    with theirs.reading(source):
        theirs.copy({key: ours for key, ours in _SAME.items() if key in given})
        micro, lengths = theirs["batch_size_per_gpu"], {"epochs": "run", "warmup_epochs": "schedule.lr.warmup"}
        theirs.carry("batch_size_per_gpu world_size", {"batch.micro": micro, "batch.size": micro * gpus})
        lengths |= {"freeze_last_layer": "schedule.freeze", "warmup_teacher_temp_epochs": "schedule.temperature.warmup"}
        for key, ours in lengths.items():
            theirs.carry(key, {f"{ours}.steps": int(theirs[key]) * steps_per_epoch})
        theirs.carry("clip_grad", {"optim.clip": theirs["clip_grad"] or None})
        theirs.carry("norm_last_layer", {"heads.cls.last_layer": "unit" if theirs["norm_last_layer"] else "gain"})
        if theirs["optimizer"] in ("adamw", "sgd"):
            theirs.copy({"optimizer": "optim.name"})
        else:
            theirs.unsupported("optimizer", "here it is adamw, sgd or a plug-in")
        theirs.only({"use_bn_in_head": False})
        _carry_backbone(theirs, is_resnet)
        if is_ibot:
            _carry_ibot(theirs)
        theirs.harmless("use_fp16", "up to rounding, since bf16 takes the place of float16")
        theirs.harmless("output_dir saveckp_freq load_from", "see out= and checkpoint.keep_every")
        theirs.harmless("ngpus nodes timeout partition use_volta32 comment", "see the cluster.* settings")
        theirs.harmless("dist_url local_rank rank gpu", "`launch` or torchrun starts the ranks")
    return theirs


def _carry_backbone(theirs: Translation, is_resnet: bool) -> None:
    rate = "drop_path" if "drop_path" in theirs.given else "drop_path_rate"
    if is_resnet:
        theirs.carry("arch", {"model.kind": "resnet"})
        theirs.idle(f"patch_size {rate}", "a ResNet ignores it")
        return
    sizes = VITS.get(str(theirs["arch"]).replace("deit", "vit"))
    theirs.carry("arch", {"model.heads": sizes[2]} if sizes else {})
    theirs.copy({"patch_size": "model.patch_size"} | ({rate: "model.drop_path"} if rate in theirs.given else {}))
    theirs.idle("window_size", "it is for Swin")


def _carry_ibot(theirs: Translation) -> None:
    theirs.copy(_SAME_IN_IBOT)
    warmup = theirs.ours["schedule.temperature.warmup.steps"]
    theirs.ours |= {"schedule.patch_temperature.warmup.steps": warmup, "schedule.patch_temperature.per_epoch": True}
    theirs.only(_FIXED_IN_IBOT)
    theirs.idle("patch_out_dim", "patches use the CLS head")
    ratios, spreads = (
        value if isinstance(value, list) else [value] for value in (theirs["pred_ratio"], theirs["pred_ratio_var"])
    )
    spreads = spreads * len(ratios) if len(spreads) == 1 else spreads
    ranges = [[round(one - by, 9), round(one + by, 9)] for one, by in zip(ratios, spreads, strict=True) if one]
    span = [min(low for low, _ in ranges), max(high for _, high in ranges)]
    theirs.carry("pred_ratio pred_ratio_var", {"masks.share": len(ranges) / len(ratios), "masks.ratio": span})
    if any(one != span for one in ranges):
        theirs.unsupported("pred_ratio", f"here a mask's share is drawn from one range, {span}")
