"""A toy model that tells faint tints apart, labelled images for it, and the overrides of runs that start from it."""

import shutil

import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.paths import ROOT

HEAD = "{hidden:8,bottleneck:8,prototypes:20}"
WRECKING = ("schedule.lr.peak=3",)
IMPROVING = (
    f"plugins=[{ROOT / 'tests/support/supervised_plugin.py'}]",
    "ext.supervised.weight=100",
    "schedule.lr.peak=3e-3",
    "colour.jitter=0",
    "colour.grey=0",
    "run.steps=12",
    "eval.every=2",
    "checkpoint.every=4",
)


def draw_tints(folder, count, strength=50, seed=0):
    """Three classes that overlap, so that no classifier is perfect."""
    rng = np.random.default_rng(seed)
    for tint, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 160, (4, 4, 3), dtype=np.uint8)
            pixels[..., tint] += strength
            Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC).save(folder / name / f"{number}.png")
    return folder


def edited_copy(model, folder, edit):
    """A copy of a transformers folder, whose tensors `edit` has changed in place."""
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def half_blind_copy(model, folder):
    """A copy that hardly sees colour, and so has much to learn."""

    def fade(tensors):
        kernel = tensors["embeddings.patch_embeddings.projection.weight"]
        kernel.copy_(0.02 * kernel + 0.2 * (kernel - kernel.mean((2, 3), keepdim=True)))

    return edited_copy(model, folder, fade)


def adapting(model, images, run, *more):
    """The model's usual size is 224 px."""
    return [
        "recipe=dinov3_vits16",
        f"init.weights={model}",
        f"data.path={images}",
        f"run.dir={run}",
        f"heads.cls={HEAD}",
        f"heads.patch={HEAD}",
        "crops.global_size=16",
        "crops.local_count=0",
        "batch.size=16",
        "batch.micro=8",
        "run.steps=6",
        "schedule.lr.warmup.steps=0",
        "schedule.lr_scaling=none",
        "schedule.momentum.peak=0",
        "eval.every=1",
        "eval.holdout=0.4",
        "eval.source_size_images=0",
        "compute.device=cpu",
        "compute.precision=float32",
        "compute.first_contact=false",
        *map(str, more),
    ]
