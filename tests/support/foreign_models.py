"""Tiny random models of transformers and timm."""

import timm
import torch
import transformers

import dinotrain
from tests.support.tensors import randomise, relative_error, tokens

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
TRANSFORMERS = {
    "v1": lambda: transformers.ViTConfig(**SMALL, intermediate_size=50),
    "v2 gated": lambda: transformers.Dinov2Config(**SMALL, use_swiglu_ffn=True, use_mask_token=False),
    "v2 registers": lambda: transformers.Dinov2WithRegistersConfig(**SMALL),
    "v3": lambda: transformers.DINOv3ViTConfig(**SMALL, intermediate_size=48),
    "v3 gated": lambda: transformers.DINOv3ViTConfig(
        **SMALL, intermediate_size=70, use_gated_mlp=True, hidden_act="silu", num_register_tokens=4, key_bias=True
    ),
    "v3 no bias": lambda: transformers.DINOv3ViTConfig(**SMALL, query_bias=False, value_bias=False, rope_theta=30.0),
    "convnext": lambda: transformers.DINOv3ConvNextConfig(hidden_sizes=[8, 16, 20, 32], depths=[1, 1, 2, 1]),
    "resnet": lambda: transformers.ResNetConfig(depths=[1, 1, 1, 1]),
}
TINY = {"embed_dim": 48, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32, "dynamic_img_size": True}


@torch.no_grad()
def assert_matches(model, theirs, sizes=((32, 32), (64, 96))):
    ours = dinotrain.load_backbone(model)
    for size in sizes:
        images = torch.randn(2, 3, *size)
        assert relative_error(tokens(ours, images), theirs(images)) < 1e-4


def saved(name, folder, **options):
    randomise(transformers.AutoModel.from_config(TRANSFORMERS[name]())).save_pretrained(folder, **options)
    return folder


def vit(heads=1, dim=64):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": dim, "depth": 1, "num_heads": heads}
    return randomise(timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)).eval()
