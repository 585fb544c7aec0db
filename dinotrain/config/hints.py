"""Finds the setting that a user means, by its spelling or by the name that it usually has in the field."""

import difflib
import re
from collections.abc import Collection

from dinotrain.config.fields import leaves

# Our keys, in any command, and other names for them. Case and separators do not count.
_USUAL_NAMES = {
    "schedule.lr.peak lr": "lr learning_rate base_lr blr max_lr peak_lr",
    "schedule.lr.end": "min_lr lr_min final_lr lr_end end_lr eta_min",
    "schedule.lr.warmup.steps": "warmup warmup_steps warmup_iters lr_warmup lr_warmup_steps",
    "schedule.lr.warmup.epochs": "warmup warmup_epochs",
    "schedule.lr.warmup.share": "warmup warmup_ratio",
    "schedule.lr_scaling": "scaling_rule",
    "schedule.weight_decay.peak": "weight_decay wd",
    "schedule.weight_decay.end": "weight_decay_end final_weight_decay",
    "schedule.momentum.peak": "ema ema_decay ema_momentum momentum_teacher teacher_momentum",
    "schedule.momentum.end": "final_momentum_teacher",
    "schedule.temperature.peak": "teacher_temp teacher_temperature",
    "schedule.temperature.start": "warmup_teacher_temp",
    "schedule.temperature.warmup.epochs": "warmup_teacher_temp_epochs",
    "schedule.freeze.epochs": "freeze_last_layer freeze_last_layer_epochs",
    "schedule.backbone_freeze.steps": "freeze_backbone",
    "schedule.gram_weight.peak": "gram_loss_weight gram_anchoring",
    "run.epochs": "epochs num_epochs n_epochs max_epochs num_train_epochs",
    "run.steps steps": "steps max_steps num_steps total_steps iterations iters max_iter max_iters",
    "run.dir out": "out output output_dir out_dir save_dir log_dir work_dir checkpoint_dir resume",
    "run.from": "fork resume_from resume_from_checkpoint ckpt_path",
    "batch.size batch": "batch_size bs global_batch_size train_batch_size",
    "batch.micro": "batch_size_per_gpu per_device_train_batch_size micro_batch micro_batch_size local_batch_size "
    "grad_accum grad_accumulation grad_accum_steps gradient_accumulation gradient_accumulation_steps accum_iter "
    "accumulate_grad_batches accumulation_steps",
    "compute.recompute": "activation_checkpointing gradient_checkpointing grad_checkpointing grad_ckpt checkpointing",
    "compute.precision precision": "amp mixed_precision fp16 use_fp16 bf16 autocast dtype",
    "compute.float8": "fp8 fp8_enabled",
    "compute.sharding": "fsdp hsdp ddp zero strategy sharding_strategy",
    "compute.compile": "torch_compile",
    "compute.attention": "flash_attention flash_attn attn_implementation xformers",
    "compute.device device": "accelerator cuda gpu",
    "data.path": "dataset dataset_path data_path data_dir data_root train_dir",
    "data.workers workers": "num_workers n_workers dataloader_num_workers",
    "format": "layout library framework",
    "model": "arch architecture backbone model_name",
    "init.weights": "pretrained pretrained_weights init_checkpoint",
    "model.dim": "embed_dim hidden_size width",
    "model.depth": "layers num_layers n_layers num_hidden_layers",
    "model.heads": "num_heads n_heads num_attention_heads",
    "model.ffn_ratio": "mlp_ratio",
    "model.channels channels": "in_chans in_channels num_channels",
    "model.registers": "num_register_tokens reg_tokens n_storage_tokens",
    "model.drop_path": "drop_path_rate stochastic_depth",
    "model.layer_scale": "init_values",
    "heads.cls.prototypes": "out_dim head_n_prototypes n_prototypes num_prototypes",
    "crops.global_size image_size": "image_size img_size input_size resolution global_crops_size",
    "crops.local_size": "local_crops_size",
    "crops.local_count": "local_crops_number n_local_crops num_local_crops local_crops",
    "crops.global_area": "global_crops_scale",
    "crops.local_area": "local_crops_scale",
    "masks.ratio": "mask_ratio mask_ratio_min_max",
    "masks.share": "mask_sample_probability",
    "loss.student_temperature": "student_temp",
    "loss.targets": "centering sinkhorn",
    "loss.koleo_weight": "koleo koleo_loss_weight",
    "optim.name": "optimizer opt",
    "optim.betas": "beta1 beta2 adamw_beta1 adamw_beta2",
    "optim.clip": "clip_grad grad_clip clip_grad_norm max_grad_norm gradient_clip_val gradient_clipping",
    "optim.layer_decay layer_decay": "layerwise_decay llrd",
    "checkpoint.every": "save_every save_steps save_freq save_interval saveckp_freq checkpoint_interval",
    "checkpoint.keep": "save_total_limit max_to_keep keep_last",
    "log.every": "log_interval log_freq logging_steps print_freq log_every_n_steps",
    "eval.every": "eval_steps eval_freq eval_interval eval_period_iterations val_check_interval",
    "eval.val val": "val_path val_dir val_dataset",
    "cluster.nodes": "nnodes num_nodes world_size",
    "cluster.gpus_per_node": "gpus ngpus num_gpus devices nproc_per_node world_size",
    "cluster.hours": "time time_limit walltime",
    "cluster.share_of_peak": "mfu",
}


def suggestion(word: str, known: Collection[str]) -> str:
    """The end of a message, or nothing. A known name comes before a likeness of spelling, which may mislead."""
    name = word.rpartition(".")[2]
    close = (
        _spelt(word, known)
        or _ending_in(word, known)
        or _usually_called(word, known)
        or _usually_called(name, known)
        or difflib.get_close_matches(word, known, n=1, cutoff=0.85)
        or _ending_in(name, known)
        or difflib.get_close_matches(word, known, n=1)
    )
    if word in ("epochs", "steps", "warmup"):  # every duration ends in these
        close = _usually_called(word, known) or close
    close = [f"{key}.peak" if f"{key}.peak" in known else key for key in sorted(close, key=len)]
    return f"; did you mean {' or '.join(close[:3])}?" if close else ""


def matching_keys(word: str, settings: object) -> list[str]:
    """Those that hold `word` in their key or a usual name, or as the start of a word in their help."""
    helps, part = {key: rule.help for key, _, rule in leaves(settings)}, _plain(word)
    usual = [keys for keys, names in _USUAL_NAMES.items() if any(part in _plain(name) for name in names.split())]
    named = {*" ".join(usual).split(), *_usually_called(word.rpartition(".")[2], helps)}
    start = re.compile(rf"\b{re.escape(word)}", re.IGNORECASE)
    return [key for key, text in helps.items() if key in named or part in _plain(key) or start.search(text)]


def _spelt(word: str, known: Collection[str]) -> list[str]:
    return sorted(key for key in known if _plain(key) == _plain(word))


def _ending_in(word: str, known: Collection[str]) -> list[str]:
    return sorted(key for key in known if key.endswith("." + word))


def _usually_called(word: str, known: Collection[str]) -> list[str]:
    usual = (keys for keys, names in _USUAL_NAMES.items() if _plain(word) in map(_plain, names.split()))
    return [key for keys in usual for key in keys.split() if key in known]


def _plain(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.lower())
