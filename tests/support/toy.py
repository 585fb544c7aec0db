"""Overrides that shrink the real recipes to toy size."""

from dinotrain.config.lengths import resolve_lengths
from dinotrain.resolve.training import load_config

HEAD = "{hidden:24,bottleneck:12,prototypes:50}"
TOY = [
    "model.dim=32",
    "model.depth=2",
    "model.heads=2",
    "model.patch_size=4",
    f"heads.cls={HEAD}",
    f"heads.patch={HEAD}",
    "crops.global_size=16",
    "crops.local_size=8",
    "crops.local_count=3",
    "batch.size=8",
    "batch.micro=4",
    "run.steps=6",
    "log.every=1",
    "compute.device=cpu",
    "compute.recompute=none",
    "model.ffn_align=8",
    "compute.sharding=hybrid",
    "compute.precision=float32",  # `auto` depends on the processor
    "compute.float8=none",
    "compute.first_contact=false",
]
AT_PEAK_LR = ["schedule.lr.warmup.steps=0", "schedule.lr.peak=2e-3", "schedule.lr_scaling=none"]
TOY_RESNET = [
    "model.dim=2048",
    "model.stages=[1,1,1,1]",
    "crops.global_size=64",
    "crops.local_size=32",
    "model.patch_size=32",
]
TOY_CONVNEXT = ["model=convnext_t", "model.stages=[1,2]"]


def toy_overrides(recipe, *overrides):
    resnet = TOY_RESNET if "resnet" in recipe else []
    return [f"recipe={recipe}", *TOY, *resnet, *map(str, overrides)]


def toy_config(recipe, *overrides, images=24):
    return resolve_lengths(load_config(toy_overrides(recipe, *overrides)), images)
