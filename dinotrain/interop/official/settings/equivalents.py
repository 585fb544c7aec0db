"""What the names and settings of the official trainers mean in our terms. Both directions use these tables."""

from typing import NamedTuple


class VitSize(NamedTuple):
    dim: int
    depth: int
    heads: int
    ffn_ratio: float


class ConvNextSize(NamedTuple):
    dim: int  # of the last stage
    stages: list[int]  # the number of blocks in each stage


VITS = {
    "vit_tiny": VitSize(192, 12, 3, 4.0),
    "vit_small": VitSize(384, 12, 6, 4.0),
    "vit_base": VitSize(768, 12, 12, 4.0),
    "vit_large": VitSize(1024, 24, 16, 4.0),
    "vit_huge2": VitSize(1280, 32, 20, 4.0),
    "vit_giant2": VitSize(1536, 40, 24, 4.0),
    "vit_7b": VitSize(4096, 40, 32, 3.0),
}
CONVNEXTS = {
    "convnext_tiny": ConvNextSize(768, [3, 3, 9, 3]),
    "convnext_small": ConvNextSize(768, [3, 3, 27, 3]),
    "convnext_base": ConvNextSize(1024, [3, 3, 27, 3]),
    "convnext_large": ConvNextSize(1536, [3, 3, 27, 3]),
}
# Our `model.ffn_align` for each value of `student.ffn_layer`.
SWIGLU_ALIGN = {"swiglu": 8, "swiglufused": 8, "swiglu32": 32, "swiglu64": 64, "swiglu128": 128}
# DINOv3's square-root scaling multiplies the learning rate by this. DINOv2's rule of the same name does not.
V3_LR_FACTOR = 4
# Our name under `schedule` for each curve in DINOv3's `schedules` section.
CURVES = {"lr": "lr", "weight_decay": "weight_decay", "momentum": "momentum", "teacher_temp": "temperature"}

# The tables below give our key for each official key whose value means the same.
CLS_HEAD = {
    "dino.head_n_prototypes": "heads.cls.prototypes",
    "dino.head_bottleneck_dim": "heads.cls.bottleneck",
    "dino.head_hidden_dim": "heads.cls.hidden",
}
PATCH_HEAD = {
    "ibot.head_n_prototypes": "heads.patch.prototypes",
    "ibot.head_bottleneck_dim": "heads.patch.bottleneck",
    "ibot.head_hidden_dim": "heads.patch.hidden",
}
SAME_IN_BOTH = {
    **CLS_HEAD,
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
