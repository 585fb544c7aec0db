"""The baseline DIET-CP: a linear head learns to tell each image's index, and the last two blocks learn with it.

python -m benchmarks.quality.adapting.baseline WEIGHTS IMAGES OUT SEED [STEPS]
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.models.backbone import named_weights
from dinotrain.models.vit import ViT
from dinotrain.train.infra.runtime import configure_torch
from dinotrain.weights.backbone import open_backbone, read_backbone
from dinotrain.weights.folder import write_folder

SIZE = 112
_BATCH = 32
_HEAD_ALONE = 0.05  # of the steps


def train(backbone: ViT, images: Path, seed: int, steps: int = 800) -> None:
    torch.manual_seed(seed)
    backbone.requires_grad_(False)
    learning = nn.ModuleList([*backbone.blocks[-2:], backbone.norm])
    files = sorted(images.iterdir())
    augment = _augmentation()
    head = nn.Linear(backbone.spec.dim, len(files), bias=False)
    groups = [{"params": head.parameters()}, {"params": learning.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3, 1e-4], total_steps=steps, pct_start=0.1)
    order = torch.cat([torch.randperm(len(files)) for _ in range(steps * _BATCH // len(files) + 1)])
    no_patches = torch.empty(0, dtype=torch.long)

    for step in range(steps):
        learning.requires_grad_(step >= _HEAD_ALONE * steps)
        indices = order[step * _BATCH : (step + 1) * _BATCH]
        crops = torch.stack([augment(pil_loader(files[index])) for index in indices.tolist()])
        with torch.autocast("cpu", torch.bfloat16):
            logits = head(backbone(crops, patch_indices=no_patches).cls)
        F.cross_entropy(logits.float(), indices, label_smoothing=0.3).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _augmentation() -> v2.Compose:
    return v2.Compose(
        [
            v2.RandomResizedCrop(SIZE, scale=(0.2, 1.0)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.3),
            v2.RandomGrayscale(0.2),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def main(weights: str, images: str, out: str, *numbers: str) -> None:
    configure_torch(ComputeConfig(), torch.device("cpu"))  # The trainer tunes the allocator too.
    stored = open_backbone(weights)
    backbone = read_backbone(stored)
    assert isinstance(backbone, ViT)
    train(backbone, Path(images), *map(int, numbers))
    adapted = named_weights(backbone.requires_grad_(False))
    Path(out).mkdir(exist_ok=True)
    write_folder(Path(out), replace(stored, get=adapted.__getitem__), "huggingface")


if __name__ == "__main__":
    main(*sys.argv[1:])
