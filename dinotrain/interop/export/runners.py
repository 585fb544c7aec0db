"""Runs a model with transformers, with timm or with our own code, so that their outputs can be compared."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.errors import UserError
from dinotrain.models.backbone import named_weights
from dinotrain.models.network import build_backbone
from dinotrain.utils.host import return_freed_memory
from dinotrain.weights.stored_backbone import StoredBackbone

Forward = Callable[[Tensor], Tensor]  # from images to their CLS and patch features, [N, 1 + patches, dim]


def with_transformers(folder: Path | str) -> Forward:
    model = _load_with_transformers(folder)
    if hasattr(model, "classifier"):
        model = model.base_model
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    registers = getattr(model.config, "num_register_tokens", 0)

    def forward(images: Tensor) -> Tensor:
        return _cls_and_patches(model(images, **options).last_hidden_state, registers)

    return forward


def logits_with_transformers(folder: Path, images: Tensor) -> Tensor:
    return _load_with_transformers(folder)(images).logits


def _load_with_transformers(folder: Path | str) -> Any:
    from transformers import AutoConfig, AutoModel, AutoModelForImageClassification
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model_classes = AutoConfig.from_pretrained(folder).architectures or []
    is_classifier = any(name.endswith("ForImageClassification") for name in model_classes)
    loader = AutoModelForImageClassification if is_classifier else AutoModel
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise UserError(f"transformers misses {', '.join(sorted(report['missing_keys']))}")
    return model


def logits_with_timm(folder: Path, images: Tensor) -> Tensor:
    return _load_with_timm(folder)(images)


def _load_with_timm(folder: Path) -> Any:
    import timm

    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def with_timm(folder: Path) -> Forward:
    model = _load_with_timm(folder)
    registers = getattr(model, "num_prefix_tokens", 1) - 1
    # ConvNeXt's final norm lies in its head, and takes [N, dim, H, W].
    head = getattr(model, "head", None)
    final_norm = getattr(head, "norm", nn.Identity())

    def forward(images: Tensor) -> Tensor:
        tokens = _cls_and_patches(model.forward_features(images), registers)
        as_feature_map = tokens.mT.unsqueeze(-1)
        return final_norm(as_feature_map).squeeze(-1).mT

    return forward


def _cls_and_patches(output: Tensor, registers: int) -> Tensor:
    if output.ndim == 4:  # a convolutional network's feature map, whose mean serves as CLS
        return torch.cat([output.mean((2, 3))[:, None], output.flatten(2).mT], 1)
    return torch.cat([output[:, :1], output[:, 1 + registers :]], 1)


def run_block_by_block(stored: StoredBackbone) -> Forward:
    """Runs our own backbone. Each block holds its weights only while it runs, so a 7B model needs little memory."""
    with torch.device("meta"):
        backbone = build_backbone(stored.spec)
    prefixes = {module: f"{name}." for name, module in backbone.named_modules()}

    def load(module: nn.Module, prefix: str, names: Iterable[str]) -> None:
        state = {name: stored.get(prefix + name).float() for name in names}
        module.load_state_dict(state, strict=False, assign=True)

    def load_block(block: nn.Module, inputs: object) -> None:
        load(block, prefixes[block], named_weights(block))

    def free_block(block: nn.Module, inputs: object, output: object) -> None:
        block.to_empty(device="meta")
        return_freed_memory()

    blocks = backbone.list_blocks()
    block_prefixes = tuple(prefixes[block] for block in blocks)
    load(backbone, "", [name for name in named_weights(backbone) if not name.startswith(block_prefixes)])
    for block in blocks:
        block.register_forward_pre_hook(load_block)
        block.register_forward_hook(free_block)
    backbone.eval()

    def forward(images: Tensor) -> Tensor:
        cls, patches = backbone(images)
        return torch.cat([cls[:, None], patches], 1)

    return forward
