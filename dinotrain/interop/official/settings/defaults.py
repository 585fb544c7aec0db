"""The default settings of DINOv2 and DINOv3, by dotted key. A short config file leaves them out."""

from typing import Any

from dinotrain.config.schema.data import DataConfig


def _section(name: str, **values: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in values.items()}


_HEAD_SIZES = {"head_n_prototypes": 65536, "head_bottleneck_dim": 256, "head_hidden_dim": 2048, "head_nlayers": 3}
_COMMON = {
    **_section("dino", loss_weight=1.0, koleo_loss_weight=0.1, **_HEAD_SIZES),
    **_section("ibot", loss_weight=1.0, mask_sample_probability=0.5, mask_ratio_min_max=[0.1, 0.5], **_HEAD_SIZES),
    **_section("train", batch_size_per_gpu=64, OFFICIAL_EPOCH_LENGTH=1250, seed=0, num_workers=10, dataset_path=""),
    **_section("student", arch="vit_large", patch_size=16, drop_path_rate=0.3, layerscale=1e-5, ffn_layer="mlp"),
    **_section("student", qkv_bias=True, proj_bias=True, ffn_bias=True, in_chans=3, pretrained_weights=""),
    **_section("teacher", momentum_teacher=0.992, final_momentum_teacher=1.0, teacher_temp=0.07),
    **_section("teacher", warmup_teacher_temp=0.04, warmup_teacher_temp_epochs=30),
    **_section("optim", epochs=100, warmup_epochs=10, min_lr=1e-6, scaling_rule="sqrt_wrt_1024", clip_grad=3.0),
    **_section("optim", weight_decay=0.04, weight_decay_end=0.4, freeze_last_layer_epochs=1, layerwise_decay=0.9),
    **_section("optim", patch_embed_lr_mult=0.2, adamw_beta1=0.9, adamw_beta2=0.999),
    **_section("crops", global_crops_scale=[0.32, 1.0], local_crops_scale=[0.05, 0.32], local_crops_number=8),
    **_section("crops", global_crops_size=224, local_crops_size=96),
    "evaluation.eval_period_iterations": 12500,
    "MODEL.WEIGHTS": "",
}
V2_DEFAULTS = _COMMON | {
    **_section("student", num_register_tokens=0, interpolate_offset=0.1, interpolate_antialias=False),
    **_section("student", drop_path_uniform=True, block_chunks=0),
    "ibot.separate_head": False,
    "train.centering": "centering",
    "optim.base_lr": 0.004,
    "compute_precision.grad_scaler": True,
}
# DINOv3 has these settings and we do not. We always behave as with these values, which are also its defaults.
V3_FIXED = {
    **_section("dino", global_ignore_diagonal=True, koleo_topk=1),
    **_section("ibot", separate_head=True, mask_random_circular_shift=False),
    **_section("train", centering="sinkhorn_knopp", use_teacher_head=True, learn_from_teacher_tokens=False),
    **_section("student", untie_cls_and_patch_norms=False, pos_embed_type="rope"),
    **_section("student", pos_embed_rope_min_period=None, pos_embed_rope_max_period=None),
    **_section("optim", optimizer="adamw", schedule_trunc_extra=0.0),
    **_section("crops", localcrops_subset_of_globalcrops=False, share_color_jitter=False),
    "crops.teacher_to_student_resolution_scale": 1.0,
    "multidistillation.enabled": False,
    "MODEL.META_ARCHITECTURE": "SSLMetaArch",
}
V3_DEFAULTS = {
    **_COMMON,
    **V3_FIXED,
    **_section("compute_precision", param_dtype="bf16", reduce_dtype="fp32"),
    **_section("dino", koleo_loss_distributed=False, koleo_distributed_loss_group_size=None),
    **_section("dino", koleo_distributed_replicas=0, koleo_distributed_loss_group_data=True),
    **_section("dino", reweight_dino_local_loss=False),
    **_section("dino.local_loss_weight_schedule", start=0.5, peak=0.5, end=0.5, warmup_epochs=0),
    **_section("gram", use_loss=False, loss_weight=1.0, ema_teacher=False, ckpt=None, it_load_ema_teacher=-1),
    **_section("gram", rep_update=True, update_frequency=50000, it_first_update=0, max_updates=None, tokens_used="all"),
    **_section("gram", normalized=True, img_level=False, remove_neg=False, remove_only_teacher_neg=False),
    **_section("gram", global_teacher_resize_method="bicubic", global_teacher_resize_antialias=False),
    **_section("train", checkpointing=False, checkpointing_full=False, compile=True, data_config=None),
    **_section("student", norm_layer="layernorm", n_storage_tokens=0, mask_k_bias=False, resume_from_teacher_chkpt=""),
    **_section("student", untie_global_and_local_cls_norm=False, fp8_enabled=False, fp8_filter="blocks"),
    **_section("student", pos_embed_rope_base=100.0, pos_embed_rope_rescale_coords=None),
    **_section("student", pos_embed_rope_shift_coords=None, pos_embed_rope_jitter_coords=None),
    **_section("student", pos_embed_rope_normalize_coords="separate"),
    **_section("distillation", enabled=False, full_cfg_path="", checkpoint_path=""),
    **_section("hrft", enabled=False, checkpoint_path=""),
    **_section("crops", horizontal_flips=True, rgb_mean=DataConfig().mean, rgb_std=DataConfig().std),
    **_section("crops", gram_teacher_crops_size=None, gram_teacher_no_distortions=False),
    **_section("checkpointing", period=3750, max_to_keep=3, keep_every=None),
    "crops.global_local_crop_pairs_ratios": 1.0,
    "optim.lr": 0.001,
}
