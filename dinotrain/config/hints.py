"""Finds the setting that a user means, by its spelling or by the name that other trainers give it."""

import difflib
import re
from collections.abc import Collection

from dinotrain.config.fields import leaves

# Our keys, and the names that other trainers use for them. Case and separators do not count.
_ALIASES = {
    "schedule.lr.peak": ["lr", "learning_rate", "base_lr", "blr", "max_lr", "peak_lr"],
    "schedule.lr.end": ["min_lr", "lr_min", "final_lr", "lr_end", "end_lr", "eta_min"],
    "schedule.lr.warmup.steps": ["warmup", "warmup_steps", "warmup_iters", "lr_warmup", "lr_warmup_steps"],
    "schedule.lr.warmup.epochs": ["warmup", "warmup_epochs"],
    "schedule.lr.warmup.share": ["warmup", "warmup_ratio"],
    "schedule.lr_scaling": ["scaling_rule"],
    "schedule.weight_decay.peak": ["weight_decay", "wd"],
    "schedule.weight_decay.end": ["weight_decay_end", "final_weight_decay"],
    "schedule.momentum.peak": ["ema", "ema_decay", "ema_momentum", "momentum_teacher", "teacher_momentum"],
    "schedule.momentum.end": ["final_momentum_teacher"],
    "schedule.temperature.peak": ["teacher_temp", "teacher_temperature"],
    "schedule.temperature.start": ["warmup_teacher_temp"],
    "schedule.temperature.warmup.epochs": ["warmup_teacher_temp_epochs"],
    "schedule.freeze.epochs": ["freeze_last_layer", "freeze_last_layer_epochs"],
    "schedule.backbone_freeze.steps": ["freeze_backbone"],
    "schedule.gram_weight.peak": ["gram_loss_weight", "gram_anchoring"],
    "run.epochs": ["epochs", "num_epochs", "n_epochs", "max_epochs", "num_train_epochs"],
    "run.steps": ["steps", "max_steps", "num_steps", "total_steps", "iterations", "iters", "max_iter", "max_iters"],
    "run.dir": [
        "out",
        "output",
        "output_dir",
        "out_dir",
        "save_dir",
        "log_dir",
        "work_dir",
        "checkpoint_dir",
        "resume",
    ],
    "run.from": ["fork", "resume_from", "resume_from_checkpoint", "ckpt_path"],
    "batch.size": ["batch_size", "bs", "global_batch_size", "train_batch_size"],
    "batch.micro": [
        "batch_size_per_gpu",
        "per_device_train_batch_size",
        "micro_batch",
        "micro_batch_size",
        "local_batch_size",
        "grad_accum",
        "grad_accumulation",
        "grad_accum_steps",
        "gradient_accumulation",
        "gradient_accumulation_steps",
        "accum_iter",
        "accumulate_grad_batches",
        "accumulation_steps",
    ],
    "compute.recompute": [
        "activation_checkpointing",
        "gradient_checkpointing",
        "grad_checkpointing",
        "grad_ckpt",
        "checkpointing",
    ],
    "compute.precision": ["amp", "mixed_precision", "fp16", "use_fp16", "bf16", "autocast", "dtype"],
    "compute.float8": ["fp8", "fp8_enabled"],
    "compute.sharding": ["fsdp", "hsdp", "ddp", "zero", "strategy", "sharding_strategy"],
    "compute.compile": ["torch_compile"],
    "compute.attention": ["flash_attention", "flash_attn", "attn_implementation", "xformers"],
    "compute.device": ["accelerator", "cuda", "gpu"],
    "data.path": ["dataset", "dataset_path", "data_path", "data_dir", "data_root", "train_dir"],
    "data.workers": ["num_workers", "n_workers", "dataloader_num_workers"],
    "format": ["layout", "library", "framework"],
    "model": ["arch", "architecture", "backbone", "model_name"],
    "init.weights": ["pretrained", "pretrained_weights", "init_checkpoint"],
    "model.dim": ["embed_dim", "hidden_size", "width"],
    "model.depth": ["layers", "num_layers", "n_layers", "num_hidden_layers"],
    "model.heads": ["num_heads", "n_heads", "num_attention_heads"],
    "model.ffn_ratio": ["mlp_ratio"],
    "model.channels": ["in_chans", "in_channels", "num_channels"],
    "model.registers": ["num_register_tokens", "reg_tokens", "n_storage_tokens"],
    "model.drop_path": ["drop_path_rate", "stochastic_depth"],
    "model.layer_scale": ["init_values"],
    "heads.cls.prototypes": ["out_dim", "head_n_prototypes", "n_prototypes", "num_prototypes"],
    "crops.global_size": ["image_size", "img_size", "input_size", "resolution", "global_crops_size"],
    "crops.local_size": ["local_crops_size"],
    "crops.local_count": ["local_crops_number", "n_local_crops", "num_local_crops", "local_crops"],
    "crops.global_area": ["global_crops_scale"],
    "crops.local_area": ["local_crops_scale"],
    "masks.ratio": ["mask_ratio", "mask_ratio_min_max"],
    "masks.share": ["mask_sample_probability"],
    "loss.student_temperature": ["student_temp"],
    "loss.targets": ["centering", "sinkhorn"],
    "loss.koleo_weight": ["koleo", "koleo_loss_weight"],
    "optim.name": ["optimizer", "opt"],
    "optim.betas": ["beta1", "beta2", "adamw_beta1", "adamw_beta2"],
    "optim.clip": [
        "clip_grad",
        "grad_clip",
        "clip_grad_norm",
        "max_grad_norm",
        "gradient_clip_val",
        "gradient_clipping",
    ],
    "optim.layer_decay": ["layerwise_decay", "llrd"],
    "checkpoint.every": [
        "save_every",
        "save_steps",
        "save_freq",
        "save_interval",
        "saveckp_freq",
        "checkpoint_interval",
    ],
    "checkpoint.keep": ["save_total_limit", "max_to_keep", "keep_last"],
    "log.every": ["log_interval", "log_freq", "logging_steps", "print_freq", "log_every_n_steps"],
    "eval.every": ["eval_steps", "eval_freq", "eval_interval", "eval_period_iterations", "val_check_interval"],
    "eval.val": ["val_path", "val_dir", "val_dataset"],
    "cluster.nodes": ["nnodes", "num_nodes", "world_size"],
    "cluster.gpus_per_node": ["gpus", "ngpus", "num_gpus", "devices", "nproc_per_node", "world_size"],
    "cluster.hours": ["time", "time_limit", "walltime"],
    "cluster.share_of_peak": ["mfu"],
}
# The commands without a recipe have shorter keys for some of the same things.
_SHORT_KEYS = {
    "lr": "schedule.lr.peak",
    "steps": "run.steps",
    "out": "run.dir",
    "batch": "batch.size",
    "precision": "compute.precision",
    "device": "compute.device",
    "workers": "data.workers",
    "channels": "model.channels",
    "image_size": "crops.global_size",
    "layer_decay": "optim.layer_decay",
    "val": "eval.val",
}
_ALIASES |= {short_key: _ALIASES[key] for short_key, key in _SHORT_KEYS.items()}

_MAX_SUGGESTIONS = 3


def suggestion(unknown: str, known: Collection[str]) -> str:
    """The end of an error message, like "; did you mean batch.size?", or "" if nothing is close."""
    closest = sorted(_closest_keys(unknown, known), key=len)[:_MAX_SUGGESTIONS]
    if not closest:
        return ""
    # Someone who names a schedule most likely means its peak.
    keys = [f"{key}.peak" if f"{key}.peak" in known else key for key in closest]
    return f"; did you mean {' or '.join(keys)}?"


def matching_keys(term: str, settings: object) -> list[str]:
    """The keys for `--settings TERM`: it is part of the key or of an alias, or starts a word of the help text."""
    help_texts = {key: info.help for key, _, info in leaves(settings)}
    by_alias = set(_keys_with_alias(term.rpartition(".")[2], help_texts))
    for key, aliases in _ALIASES.items():
        if any(_normalise(term) in _normalise(alias) for alias in aliases):
            by_alias.add(key)

    word_start = re.compile(rf"\b{re.escape(term)}", re.IGNORECASE)
    return [
        key
        for key, text in help_texts.items()
        if key in by_alias or _normalise(term) in _normalise(key) or word_start.search(text)
    ]


def _closest_keys(unknown: str, known: Collection[str]) -> list[str]:
    """A known alias comes before a similar spelling, which may mislead."""
    # Every duration has a key that ends in one of these names, so the ending says nothing.
    if unknown in ("epochs", "steps", "warmup") and _keys_with_alias(unknown, known):
        return _keys_with_alias(unknown, known)

    last_part = unknown.rpartition(".")[2]
    return (
        _keys_spelled_alike(unknown, known)
        or _keys_ending_in(unknown, known)
        or _keys_with_alias(unknown, known)
        or _keys_with_alias(last_part, known)
        or difflib.get_close_matches(unknown, known, n=1, cutoff=0.85)
        or _keys_ending_in(last_part, known)
        or difflib.get_close_matches(unknown, known, n=1)
    )


def _keys_spelled_alike(name: str, known: Collection[str]) -> list[str]:
    return sorted(key for key in known if _normalise(key) == _normalise(name))


def _keys_ending_in(name: str, known: Collection[str]) -> list[str]:
    return sorted(key for key in known if key.endswith("." + name))


def _keys_with_alias(name: str, known: Collection[str]) -> list[str]:
    return [key for key, aliases in _ALIASES.items() if key in known and _normalise(name) in map(_normalise, aliases)]


def _normalise(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.lower())
