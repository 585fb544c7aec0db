"""Translates the YAML settings of DINOv2 and DINOv3."""

from collections.abc import Mapping
from typing import Any

from dinotrain.config.fields import MAX_STEPS
from dinotrain.interop.official.settings.defaults import V2_DEFAULTS, V3_DEFAULTS, V3_FIXED
from dinotrain.interop.official.settings.equivalents import PATCH_HEAD, SAME_IN_BOTH, SAME_IN_V3
from dinotrain.interop.official.settings.from_backbone import carry_backbone
from dinotrain.interop.official.settings.from_gram import carry_gram
from dinotrain.interop.official.settings.from_schedules import carry_loss_weight_curve, carry_schedules
from dinotrain.interop.official.settings.translation import Translation

_ONLY_IN_V2 = V2_DEFAULTS.keys() - V3_DEFAULTS.keys()
# DINOv2 has no default for `optim.lr`, but computes it from `optim.base_lr` and then stores it.
_ONLY_IN_V3 = V3_DEFAULTS.keys() - V2_DEFAULTS.keys() - {"optim.lr"}
_UNUSED_IN_BOTH = ("train.saveckp_freq", "train.cache_dataset", "teacher.in_chans", "MODEL.DEVICE", "MODEL.DTYPE")
_UNUSED_IN_V3 = (
    "dino.head_norm_last_layer",
    "dino.force_weight_norm",
    "ibot.head_norm_last_layer",
    "ibot.force_masking_even_with_zero_weight",
    "train.data_config",
    "train.chunk_schedule",
    "optim.dump_fsdp_weights_path",
)
# With several crop sizes, each of these is a list. They are in the order of a row of our `crops.sizes`.
_CROP_SIZE_KEYS = (
    "crops.global_crops_size",
    "crops.local_crops_size",
    "crops.gram_teacher_crops_size",
    "crops.global_local_crop_pairs_ratios",
)


def detect_version(given: Mapping[str, Any]) -> int | None:
    """Goes by the keys and values that only one trainer has. Returns None for a short file that could be either's."""
    if any(key in _ONLY_IN_V3 or key.startswith("schedules.") for key in given):
        return 3
    if any(key in _ONLY_IN_V2 for key in given):
        return 2
    if given.get("train.centering") == "centering" or given.get("student.ffn_layer") == "swiglufused":
        return 2
    return 3 if "optim.lr" in given else None


def translate(given: Mapping[str, Any], version: int, gpus: int, steps_done: int | None, source: str) -> Translation:
    """`steps_done` is None for a run that has not started, whose starting weights then matter."""
    if version == 3:
        translation = Translation("DINOv3", "dinov3_vitl16", given, V3_DEFAULTS)
    else:
        translation = Translation("DINOv2", "dinov2_vitl16", given, V2_DEFAULTS)

    with translation.translating(source):
        translation.copy(SAME_IN_BOTH | {"train.num_workers": "data.workers"})
        _carry_batch_and_optimizer(translation, gpus)
        _carry_heads(translation, version)
        _carry_data_and_outputs(translation)
        carry_backbone(translation, version)
        carry_schedules(translation, version)
        _carry_starting_weights(translation, has_started=steps_done is not None)
        if version == 3:
            _carry_v3_only(translation, gpus)
            carry_gram(translation, steps_done)
        else:
            _carry_v2_only(translation)
    return translation


def _carry_batch_and_optimizer(translation: Translation, gpus: int) -> None:
    per_gpu = translation["train.batch_size_per_gpu"]
    translation.carry("train.batch_size_per_gpu", {"batch.micro": per_gpu, "batch.size": per_gpu * gpus})
    translation.carry("optim.clip_grad", {"optim.clip": translation["optim.clip_grad"] or None})
    beta_keys = ["optim.adamw_beta1", "optim.adamw_beta2"]
    translation.carry(beta_keys, {"optim.betas": [translation[key] for key in beta_keys]})


def _carry_heads(translation: Translation, version: int) -> None:
    translation.expect({"dino.head_nlayers": 3, "ibot.head_nlayers": 3})
    if translation["ibot.separate_head"] or version == 3:
        translation.copy(PATCH_HEAD)
        translation.carry("ibot.separate_head", {"heads.patch_mode": "separate"})
    else:
        translation.mark_unused(*PATCH_HEAD, why="patches use the CLS head")
        translation.carry("ibot.separate_head", {"heads.patch_mode": "shared"})
    if not translation["ibot.loss_weight"] and version == 2:
        translation.carry("ibot.loss_weight", {"heads.patch_mode": "none"})


def _carry_data_and_outputs(translation: Translation) -> None:
    eval_period = translation["evaluation.eval_period_iterations"]
    translation.carry("evaluation.eval_period_iterations", {"checkpoint.snapshot_every": max(eval_period, 0)})
    if folder := _image_folder(translation["train.dataset_path"] or ""):
        translation.carry("train.dataset_path", {"data.path": folder})
    else:
        translation.mark_harmless("train.dataset_path", why="give the images as data.path")
    translation.mark_harmless("train.output_dir", why="the run folder is out=")
    translation.mark_harmless("evaluation.", why="see eval.val and `dinotrain eval`")
    translation.mark_unused(*_UNUSED_IN_BOTH)


def _image_folder(dataset: str) -> str | None:
    """Reads a string such as `ImageNet:split=TRAIN:root=/data`. Returns None if it names no folder that we can read."""
    name, *parts = dataset.split(":")
    options = {}
    for part in parts:
        key, _, value = part.partition("=")
        options[key] = value
    if "root" not in options or options["root"].startswith("<"):  # the official files have <PATH/TO/DATASET>
        return None
    root = options["root"].rstrip("/")
    if name == "ImageNet":
        return f"{root}/{options.get('split', 'train').lower()}"
    return root if name == "ImageNet22k" else None


def _carry_starting_weights(translation: Translation, has_started: bool) -> None:
    # Our `init.carry` for each official key that names starting weights.
    carry_modes = {"student.pretrained_weights": "backbone", "student.resume_from_teacher_chkpt": "teacher"}
    all_keys = ("MODEL.WEIGHTS", *carry_modes, "hrft.enabled", "hrft.checkpoint_path")
    if translation["hrft.enabled"]:
        carry_modes["hrft.checkpoint_path"] = "teacher"
    if has_started:
        translation.mark_unused(*all_keys, why="the run has begun")
        return
    for key, mode in carry_modes.items():
        if translation[key]:
            translation.carry(key, {"init.weights": translation[key], "init.carry": mode})
    if translation["MODEL.WEIGHTS"]:
        translation.mark_unsupported("MODEL.WEIGHTS", "import that checkpoint instead")
    translation.mark_unused(*all_keys)


def _carry_v2_only(translation: Translation) -> None:
    targets = {"centering": "centering", "sinkhorn_knopp": "sinkhorn"}[translation["train.centering"]]
    translation.carry("train.centering", {"loss.targets": targets})
    if translation["student.drop_path_rate"]:
        translation.expect({"student.drop_path_uniform": True})
    else:
        translation.mark_unused("student.drop_path_uniform", why="without stochastic depth")
    translation.mark_unused("optim.lr", why="it is worked out from optim.base_lr")
    translation.mark_harmless("student.block_chunks", why="each block is sharded on its own")
    translation.mark_harmless("compute_precision.", why="up to rounding, since bf16 takes the place of float16")


def _carry_v3_only(translation: Translation, gpus: int) -> None:
    translation.expect(V3_FIXED)
    _carry_crops(translation)
    _carry_koleo_group(translation, gpus)
    _carry_local_loss_weight(translation)
    _carry_distillation(translation)
    if translation["train.data_config"]:
        translation.mark_harmless("train.data_config", why="if data.path names a mixture of the same sources")
    _carry_compute(translation)
    _carry_checkpoints(translation)
    translation.mark_unused("student.pos_embed_rope_dtype", "student.ffn_ratio", why="it never reaches the model")
    translation.mark_unused("optim.dino_head_wd_multiplier", why="it matches no parameter")
    translation.mark_unused(*_UNUSED_IN_V3)


def _carry_crops(translation: Translation) -> None:
    translation.copy({theirs: ours for theirs, ours in SAME_IN_V3.items() if theirs.startswith("crops.")})
    flip_probability = 0.5 if translation["crops.horizontal_flips"] else 0.0
    translation.carry("crops.horizontal_flips", {"crops.flip": flip_probability})

    global_sizes = translation["crops.global_crops_size"]
    if not isinstance(global_sizes, list):
        translation.mark_unused("crops.global_local_crop_pairs_ratios", why="with one size of crops")
        return
    columns = [translation[key] or global_sizes for key in _CROP_SIZE_KEYS]
    rows = [
        [global_size, local_size, gram_size or global_size, share]
        for global_size, local_size, gram_size, share in zip(*columns, strict=True)
    ]
    global_size, local_size, _, _ = rows[0]
    translation.carry(
        _CROP_SIZE_KEYS, {"crops.sizes": rows, "crops.global_size": global_size, "crops.local_size": local_size}
    )


def _carry_koleo_group(translation: Translation, gpus: int) -> None:
    if not translation["dino.koleo_loss_distributed"]:
        translation.carry("dino.koleo_loss_distributed", {"loss.koleo_group": None})
        keys = [key for key in translation.defaults if key.startswith("dino.koleo_distributed")]
        translation.mark_unused(*keys, why="KoLeo is not distributed")
        return
    size_key = "dino.koleo_distributed_loss_group_size"
    group_size = translation[size_key] or gpus * translation["train.batch_size_per_gpu"]
    translation.carry(["dino.koleo_loss_distributed", size_key], {"loss.koleo_group": group_size})
    translation.expect({"dino.koleo_distributed_replicas": 0, "dino.koleo_distributed_loss_group_data": True})


def _carry_local_loss_weight(translation: Translation) -> None:
    switch_key = "dino.reweight_dino_local_loss"
    section = "dino.local_loss_weight_schedule"
    if translation[switch_key]:
        carry_loss_weight_curve(translation, section, "schedule.local_weight", switch_key)
    translation.mark_unused(switch_key, f"{section}.", why="local crops have the weight 1")


def _carry_distillation(translation: Translation) -> None:
    if translation["distillation.enabled"]:
        teacher = translation["distillation.checkpoint_path"] or "the-official-teacher"
        keys = ["distillation.enabled", "distillation.checkpoint_path", "distillation.full_cfg_path"]
        translation.carry(keys, {"distill.teacher": teacher})
    translation.mark_unused("distillation.", why="the run does not distil")
    if translation["multidistillation.enabled"] and translation["multidistillation.global_batch_size"]:
        translation.copy({"multidistillation.global_batch_size": "batch.size"})
    translation.mark_unused("multidistillation.", why="there is one student")


def _carry_compute(translation: Translation) -> None:
    precision = "float32" if translation["compute_precision.param_dtype"] == "fp32" else "auto"
    translation.carry("compute_precision.param_dtype", {"compute.precision": precision})
    translation.mark_harmless("compute_precision.", why="gradients are reduced in float32; see compute.sharding")

    if not translation["train.checkpointing"]:
        recompute = "none"
    elif translation["train.checkpointing_full"]:
        recompute = "full"
    else:
        recompute = "selective"
    translation.carry(["train.checkpointing", "train.checkpointing_full"], {"compute.recompute": recompute})
    translation.carry("train.compile", {"compute.compile": None if translation["train.compile"] else False})

    float8 = "rowwise" if translation["student.fp8_enabled"] else "none"
    translation.carry("student.fp8_enabled", {"compute.float8": float8})
    translation.mark_harmless(
        "student.fp8_filter", why="up to rounding, since float8 is for the blocks' linear maps here"
    )
    translation.mark_harmless("train.cudagraphs", "optim.multi_tensor_optim", why="it has no counterpart")
    translation.mark_harmless("train.monitor_gradient_norm", "gram.compute_stats", why="see metrics.jsonl")


def _carry_checkpoints(translation: Translation) -> None:
    translation.copy({"checkpointing.period": "checkpoint.every", "checkpointing.max_to_keep": "checkpoint.keep"})
    keep_every = translation["checkpointing.keep_every"]
    if not keep_every or keep_every > MAX_STEPS:  # a huge number means "never"
        keep_every = None
    translation.carry("checkpointing.keep_every", {"checkpoint.keep_every": keep_every})
    translation.mark_harmless("train.sharded_eval_checkpoint", why="it has no counterpart")
