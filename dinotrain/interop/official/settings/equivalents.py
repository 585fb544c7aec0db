"""Facts about DINOv2's and DINOv3's settings: their defaults, which a short file leaves out, and their sizes."""

from typing import Any

from dinotrain.config.schema.data import DataConfig

# Width, blocks, attention heads, and the feed-forward ratio.
VITS = {
    "vit_tiny": (192, 12, 3, 4.0),
    "vit_small": (384, 12, 6, 4.0),
    "vit_base": (768, 12, 12, 4.0),
    "vit_large": (1024, 24, 16, 4.0),
    "vit_huge2": (1280, 32, 20, 4.0),
    "vit_giant2": (1536, 40, 24, 4.0),
    "vit_7b": (4096, 40, 32, 3.0),
}
# The last stage's width, and the blocks in each stage.
CONVNEXTS = {
    "convnext_tiny": (768, [3, 3, 9, 3]),
    "convnext_small": (768, [3, 3, 27, 3]),
    "convnext_base": (1024, [3, 3, 27, 3]),
    "convnext_large": (1536, [3, 3, 27, 3]),
}
NORM_EPS = {"layernorm": 1e-6, "layernormbf16": 1e-5}
SWIGLU_ALIGN = {"swiglu": 8, "swiglufused": 8, "swiglu32": 32, "swiglu64": 64, "swiglu128": 128}

_HEAD = {"head_n_prototypes": "prototypes", "head_bottleneck_dim": "bottleneck", "head_hidden_dim": "hidden"}
CLS_HEAD = {f"dino.{theirs}": f"heads.cls.{ours}" for theirs, ours in _HEAD.items()}
PATCH_HEAD = {f"ibot.{theirs}": f"heads.patch.{ours}" for theirs, ours in _HEAD.items()}
# Their key and ours, where the value means the same.
SAME = CLS_HEAD | {
    "dino.loss_weight": "loss.dino_weight",
    "dino.koleo_loss_weight": "loss.koleo_weight",
    "ibot.loss_weight": "loss.ibot_weight",
    "ibot.mask_sample_probability": "masks.share",
    "ibot.mask_ratio_min_max": "masks.ratio",
    "train.seed": "seed",
    "student.patch_size": "model.patch_size",
    "student.drop_path_rate": "model.drop_path",
    "student.in_chans": "model.channels",
    "optim.patch_embed_lr_mult": "optim.patch_embed_lr",
    "optim.layerwise_decay": "optim.layer_decay",
    "crops.global_crops_scale": "crops.global_area",
    "crops.local_crops_scale": "crops.local_area",
    "crops.local_crops_number": "crops.local_count",
    "crops.global_crops_size": "crops.global_size",
    "crops.local_crops_size": "crops.local_size",
}
SAME_IN_V2 = {
    "student.num_register_tokens": "model.registers",
    "student.interpolate_offset": "model.table_offset",
    "student.interpolate_antialias": "model.table_antialias",
}
SAME_IN_V3 = {
    "student.n_storage_tokens": "model.registers",
    "student.untie_global_and_local_cls_norm": "model.local_norm",
    "student.pos_embed_rope_base": "model.rope_base",
    "crops.rgb_mean": "data.mean",
    "crops.rgb_std": "data.std",
}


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
# What DINOv3 can vary and we cannot, with the value that we compute, which is also its default.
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
