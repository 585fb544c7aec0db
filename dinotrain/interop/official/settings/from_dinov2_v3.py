"""Translates the YAML settings of DINOv2 and DINOv3."""

from collections.abc import Mapping
from typing import Any

from dinotrain.config.fields import MOST_STEPS
from dinotrain.errors import UserError
from dinotrain.interop.official.settings import equivalents as tables
from dinotrain.interop.official.settings.schedules import carry_form_b, carry_schedules, steps_of
from dinotrain.interop.official.settings.translation import Translation

_IN_V2 = {*tables.V2_DEFAULTS, "optim.lr"}  # it works that out from base_lr
_OF_A_RUN = ("student.pretrained_weights", "student.resume_from_teacher_chkpt")


def version_of(given: Mapping[str, Any]) -> int | None:
    """By the keys that only one of the two has. None for a short file that might be either's."""
    if any(key.startswith("schedules.") or (key in tables.V3_DEFAULTS and key not in _IN_V2) for key in given):
        return 3
    is_second = given.get("train.centering") == "centering" or given.get("student.ffn_layer") == "swiglufused"
    if is_second or any(key in tables.V2_DEFAULTS and key not in tables.V3_DEFAULTS for key in given):
        return 2
    return 3 if "optim.lr" in given else None


def translate(given: Mapping[str, Any], version: int, gpus: int, steps_done: int | None, source: str) -> Translation:
    """`steps_done` is None for a run that has yet to start, whose starting weights then matter."""
    base, defaults = ("dinov3_vitl16", tables.V3_DEFAULTS) if version == 3 else ("dinov2_vitl16", tables.V2_DEFAULTS)
    theirs = Translation(f"DINOv{version}", base, given, defaults)
    with theirs.reading(source):
        _carry_common(theirs, gpus)
        carry_backbone(theirs, version)
        carry_schedules(theirs, version)
        _carry_start(theirs, steps_done)
        if version == 3:
            _carry_third(theirs, gpus)
            _carry_gram(theirs, steps_done)
        else:
            _carry_second(theirs)
    return theirs


def carry_backbone(theirs: Translation, version: int) -> None:
    arch, ffn = theirs["student.arch"], theirs["student.ffn_layer"]
    if arch in tables.CONVNEXTS:
        dim, stages = tables.CONVNEXTS[arch]
        sizes = {"model.kind": "convnext", "model.dim": dim, "model.stages": stages, "model.drop_path": 0.0}
        theirs.carry("student.arch", sizes | {"model.mask_token": False})
        del theirs.rows["student.drop_path_rate"]
        theirs.idle(
            " ".join(key for key in theirs.defaults if key.startswith("student.") and key not in _OF_A_RUN),
            "a ConvNeXt ignores it",
        )
        return
    sizes = dict(
        zip(("model.dim", "model.depth", "model.heads", "model.ffn_ratio"), tables.VITS.get(arch, ()), strict=False)
    )
    theirs.carry("student.arch", sizes)
    gated = (
        {"model.ffn": "swiglu", "model.ffn_align": tables.SWIGLU_ALIGN[ffn]}
        if theirs["student.ffn_layer"] != "mlp"
        else {}
    )
    theirs.carry("student.ffn_layer", {"model.ffn": "mlp"} | gated)
    theirs.carry("student.layerscale", {"model.layer_scale": theirs["student.layerscale"] or None})
    bias = "none" if not theirs["student.qkv_bias"] else "masked_key" if theirs["student.mask_k_bias"] else "full"
    theirs.carry("student.qkv_bias" + " student.mask_k_bias" * (version == 3), {"model.qkv_bias": bias})
    theirs.only({"student.proj_bias": True, "student.ffn_bias": True})
    theirs.copy(tables.SAME_IN_V3 if version == 3 else tables.SAME_IN_V2)
    if version == 2:
        return
    if (norm := theirs["student.norm_layer"]) in tables.NORM_EPS:
        theirs.carry("student.norm_layer", {"model.norm_eps": tables.NORM_EPS[norm]})
    else:
        theirs.unsupported("student.norm_layer", "here it is always LayerNorm")
    theirs.ours["model.rope_base"] = theirs.ours["model.rope_base"] or 100.0  # null goes with explicit periods
    for name, off in (("rescale", 1.0), ("jitter", 1.0), ("shift", 0.0)):
        theirs.carry(key := f"student.pos_embed_rope_{name}_coords", {f"model.rope_{name}": theirs[key] or off})
    theirs.idle("student.pos_embed_rope_normalize_coords", "on square crops; for other images it is `separate` here")


def _carry_common(theirs: Translation, gpus: int) -> None:
    theirs.copy(tables.SAME | {"train.num_workers": "data.workers"})
    micro = theirs["train.batch_size_per_gpu"]
    theirs.carry("train.batch_size_per_gpu", {"batch.micro": micro, "batch.size": micro * gpus})
    theirs.carry("optim.clip_grad", {"optim.clip": theirs["optim.clip_grad"] or None})
    betas = [theirs["optim.adamw_beta1"], theirs["optim.adamw_beta2"]]
    theirs.carry("optim.adamw_beta1 optim.adamw_beta2", {"optim.betas": betas})
    theirs.only({"dino.head_nlayers": 3, "ibot.head_nlayers": 3})
    if theirs["ibot.separate_head"] or theirs.trainer == "DINOv3":
        theirs.copy(tables.PATCH_HEAD)
        theirs.carry("ibot.separate_head", {"heads.patch_mode": "separate"})
    else:
        theirs.idle(" ".join(tables.PATCH_HEAD), "patches use the CLS head")
        theirs.carry("ibot.separate_head", {"heads.patch_mode": "shared"})
    if not theirs["ibot.loss_weight"] and theirs.trainer == "DINOv2":
        theirs.carry("ibot.loss_weight", {"heads.patch_mode": "none"})
    every = theirs["evaluation.eval_period_iterations"]
    theirs.carry("evaluation.eval_period_iterations", {"checkpoint.snapshot_every": max(every, 0)})
    if path := _data_path(theirs["train.dataset_path"]):
        theirs.carry("train.dataset_path", {"data.path": path})
    theirs.harmless("train.dataset_path", "give the images as data.path")
    theirs.harmless("train.output_dir", "the run folder is out=")
    theirs.harmless("evaluation.", "see eval.val and `dinotrain eval`")
    theirs.idle("train.saveckp_freq train.cache_dataset teacher.in_chans MODEL.DEVICE MODEL.DTYPE")


def _data_path(dataset: str | None) -> str | None:
    name, *parts = (dataset or "").split(":")
    options = dict(part.partition("=")[::2] for part in parts)
    if "root" not in options or name not in ("ImageNet", "ImageNet22k") or options["root"].startswith("<"):
        return None
    return options["root"].rstrip("/") + f"/{options.get('split', 'train').lower()}" * (name == "ImageNet")


def _carry_start(theirs: Translation, steps_done: int | None) -> None:
    keys = (
        "MODEL.WEIGHTS student.pretrained_weights student.resume_from_teacher_chkpt hrft.enabled hrft.checkpoint_path"
    )
    starts = {"student.pretrained_weights": "backbone", "student.resume_from_teacher_chkpt": "teacher"}
    starts |= {"hrft.checkpoint_path": "teacher"} if theirs["hrft.enabled"] else {}
    for key, carry in starts.items() if steps_done is None else ():
        if theirs[key]:
            theirs.carry(key, {"init.weights": theirs[key], "init.carry": carry})
    if steps_done is None and theirs["MODEL.WEIGHTS"]:
        theirs.unsupported("MODEL.WEIGHTS", "import that checkpoint instead")
    theirs.idle(keys, "" if steps_done is None else "the run has begun")


def _carry_second(theirs: Translation) -> None:
    targets = {"centering": "centering", "sinkhorn_knopp": "sinkhorn"}[theirs["train.centering"]]
    theirs.carry("train.centering", {"loss.targets": targets})
    if theirs["student.drop_path_rate"]:
        theirs.only({"student.drop_path_uniform": True})
    theirs.idle("student.drop_path_uniform", "without stochastic depth")
    theirs.idle("optim.lr", "it is worked out from optim.base_lr")
    theirs.harmless("student.block_chunks", "each block is sharded on its own")
    theirs.harmless("compute_precision.", "up to rounding, since bf16 takes the place of float16")


def _carry_third(theirs: Translation, gpus: int) -> None:
    theirs.only(tables.V3_FIXED)
    theirs.copy({key: ours for key, ours in tables.SAME_IN_V3.items() if key.startswith("crops.")})
    theirs.carry("crops.horizontal_flips", {"crops.flip": 0.5 if theirs["crops.horizontal_flips"] else 0.0})
    if isinstance(sides := theirs["crops.global_crops_size"], list):
        names = "global_crops_size", "local_crops_size", "gram_teacher_crops_size", "global_local_crop_pairs_ratios"
        columns = [theirs[f"crops.{name}"] or sides for name in names]
        rows = [[side, local, gram or side, share] for side, local, gram, share in zip(*columns, strict=True)]
        first = {"crops.global_size": rows[0][0], "crops.local_size": rows[0][1]}
        theirs.carry(" ".join(f"crops.{name}" for name in names), {"crops.sizes": rows} | first)
    theirs.idle("crops.global_local_crop_pairs_ratios", "with one size of crops")
    if theirs["dino.koleo_loss_distributed"]:
        group = theirs["dino.koleo_distributed_loss_group_size"] or gpus * theirs["train.batch_size_per_gpu"]
        theirs.carry("dino.koleo_loss_distributed dino.koleo_distributed_loss_group_size", {"loss.koleo_group": group})
        theirs.only({"dino.koleo_distributed_replicas": 0, "dino.koleo_distributed_loss_group_data": True})
    else:
        theirs.carry("dino.koleo_loss_distributed", {"loss.koleo_group": None})
        theirs.idle(" ".join(key for key in theirs.defaults if "koleo_distributed" in key), "KoLeo is not distributed")
    if theirs["dino.reweight_dino_local_loss"]:
        carry_form_b(theirs, "dino.local_loss_weight_schedule", "local_weight", also="dino.reweight_dino_local_loss")
    theirs.idle("dino.reweight_dino_local_loss dino.local_loss_weight_schedule.", "local crops have the weight 1")
    if theirs["distillation.enabled"]:
        teacher = theirs["distillation.checkpoint_path"] or "the-official-teacher"
        theirs.carry(
            "distillation.enabled distillation.checkpoint_path distillation.full_cfg_path", {"distill.teacher": teacher}
        )
    theirs.idle("distillation.", "the run does not distil")
    if theirs["multidistillation.enabled"] and (size := theirs["multidistillation.global_batch_size"]):
        theirs.carry("multidistillation.global_batch_size", {"batch.size": size})
    theirs.idle("multidistillation.", "there is one student")
    if theirs["train.data_config"]:
        theirs.harmless("train.data_config", "if data.path names a mixture of the same sources")
    _carry_operation(theirs)
    theirs.idle("student.pos_embed_rope_dtype student.ffn_ratio", "it never reaches the model")
    theirs.idle("optim.dino_head_wd_multiplier", "it matches no parameter")
    theirs.idle("dino.head_norm_last_layer ibot.head_norm_last_layer dino.force_weight_norm train.data_config")
    theirs.idle("ibot.force_masking_even_with_zero_weight train.chunk_schedule optim.dump_fsdp_weights_path")


def _carry_operation(theirs: Translation) -> None:
    is_full = theirs["compute_precision.param_dtype"] == "fp32"
    theirs.carry("compute_precision.param_dtype", {"compute.precision": "float32" if is_full else "auto"})
    theirs.harmless("compute_precision.", "gradients are reduced in float32; see compute.sharding")
    recompute = (
        "none" if not theirs["train.checkpointing"] else "full" if theirs["train.checkpointing_full"] else "selective"
    )
    theirs.carry("train.checkpointing train.checkpointing_full", {"compute.recompute": recompute})
    theirs.carry("train.compile", {"compute.compile": None if theirs["train.compile"] else False})
    theirs.carry("student.fp8_enabled", {"compute.float8": "rowwise" if theirs["student.fp8_enabled"] else "none"})
    theirs.harmless("student.fp8_filter", "up to rounding, since float8 is for the blocks' linear maps here")
    theirs.copy({"checkpointing.period": "checkpoint.every", "checkpointing.max_to_keep": "checkpoint.keep"})
    kept = theirs["checkpointing.keep_every"]
    theirs.carry("checkpointing.keep_every", {"checkpoint.keep_every": kept if kept and kept <= MOST_STEPS else None})
    theirs.harmless("train.cudagraphs train.sharded_eval_checkpoint optim.multi_tensor_optim", "it has no counterpart")
    theirs.harmless("train.monitor_gradient_norm gram.compute_stats", "see metrics.jsonl")


def _carry_gram(theirs: Translation, steps_done: int | None) -> None:
    if not theirs["gram.use_loss"]:
        theirs.idle("gram. crops.gram_teacher_crops_size crops.gram_teacher_no_distortions", "the Gram term is off")
        return
    plain = {"ema_teacher": False, "normalized": True, "img_level": True, "tokens_used": "all", "remove_neg": False}
    plain |= {"remove_only_teacher_neg": False, "global_teacher_resize_antialias": False}
    theirs.only({f"gram.{name}": value for name, value in plain.items()})
    theirs.only({"gram.global_teacher_resize_method": "bicubic", "crops.gram_teacher_no_distortions": True})
    if "crops.sizes" not in theirs.ours:
        side = theirs["crops.gram_teacher_crops_size"] or theirs["crops.global_crops_size"]
        theirs.carry("crops.gram_teacher_crops_size", {"gram.crop_size": side})
    theirs.copy({"gram.update_frequency": "gram.refresh_every", "gram.it_first_update": "gram.first_refresh"})
    refreshes = theirs["gram.max_updates"] if theirs["gram.rep_update"] else 0
    theirs.carry("gram.rep_update gram.max_updates", {"gram.max_refreshes": refreshes})
    if "gram.loss_weight_schedule.peak" in theirs.given:
        carry_form_b(theirs, "gram.loss_weight_schedule", "gram_weight", also="gram.use_loss")
    else:
        theirs.carry("gram.use_loss gram.loss_weight", {"schedule.gram_weight.peak": theirs["gram.loss_weight"]})
    theirs.idle("gram.loss_weight gram.loss_weight_schedule")
    if (copied := theirs["gram.it_load_ema_teacher"]) >= max(steps_done or 0, 1):
        _carry_late_gram_teacher(theirs, copied)
    elif steps_done is None and theirs["gram.ckpt"] not in (None, "", "ignore"):
        theirs.copy({"gram.ckpt": "gram.weights"})
    theirs.idle(
        "gram.ckpt gram.it_load_ema_teacher", "" if steps_done is None else "the checkpoint has the Gram teacher"
    )


def _carry_late_gram_teacher(theirs: Translation, step: int) -> None:
    """Our Gram term begins with that copy, and its schedule counts from there."""
    ours, weight = theirs.ours, "schedule.gram_weight"
    wait = steps_of(theirs, "gram.loss_weight_schedule.warmup_epochs") if f"{weight}.start" in ours else 0
    theirs.carry("gram.it_load_ema_teacher", {"gram.start_step": step, f"{weight}.warmup.steps": max(wait - step, 0)})
    if wait < step or ours[f"{weight}.start"] or ours[f"{weight}.peak"]:
        theirs.unsupported("gram.it_load_ema_teacher", "here the Gram term and its schedule begin only with that copy")


def require_sizes(theirs: Translation, typed: list[str], source: str) -> None:
    """Where no tensors tell them."""
    if "model.dim" not in theirs.ours and not {"model.dim", "model.depth", "model.heads"} <= set(typed):
        raise UserError(
            f"{source} has student.arch={theirs['student.arch']}, which is no official size; "
            "give model.dim=, model.depth= and model.heads="
        )
