"""Translates a case of the reference vectors into dinotrain's settings, names and batches."""

import json
import re

import torch
from safetensors.torch import load_file

from dinotrain.config.network import BackboneSpec, HeadSpec, HeadsSpec, NetworkSpec
from dinotrain.config.schema.objective import GramConfig, LossConfig
from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.config.schema.run import BatchConfig, RunConfig
from dinotrain.config.schema.schedule import Duration, Schedule, ScheduleConfig
from dinotrain.config.schema.training import Config
from dinotrain.config.schema.views import CropsConfig
from dinotrain.data.augment.masks import index_masks
from dinotrain.data.batches import MicroBatch
from dinotrain.models.randomness import ForwardRandomness

RENAMES = {
    r"^(dino_)?head\.": "cls_head.",
    r"^ibot_head\.": "patch_head.",
    r"last_layer\.weight_g": "gain",
    r"last_layer\.weight(_v)?": "prototypes",
    r"patch_embed\.proj": "patch_embed",
    r"pos_embed": "position_table",
    r"masked_embed": "mask_token",
    r"(register|storage)_tokens": "registers",
    r"local_cls_norm": "local_norm",
    r"ls(\d)\.gamma": r"gamma\1",
    r"mlp\.(fc1|w12|w1)\.": "ffn.up.",
    r"mlp\.(fc2|w3)\.": "ffn.down.",
}
CONSTANTS_AND_ALIASES = ("rope_embed.periods", "bias_mask", "last_layer2")
PADDING = 5


class Case:
    def __init__(self, path):
        self.settings = json.loads(path.read_text())
        self.tensors = load_file(path.with_suffix(".safetensors"))
        self.config = _config(self.settings)
        teacher = self.settings.get("distillation", {}).get("teacher_backbone")
        self.frozen_teacher = teacher and NetworkSpec(_backbone(teacher, masks=True), self.config.heads)
        self.images = self.settings["batch_size"] * self.settings["schedule"]["steps_per_epoch"]

    def weights(self, prefix):
        stored = {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}
        weights = {}
        for name, value in stored.items():
            if ".mlp.w2." in name or any(part in name for part in CONSTANTS_AND_ALIASES):
                continue
            if ".mlp.w1." in name:
                value = torch.cat([value, stored[name.replace(".w1.", ".w2.")]])
            for pattern, replacement in RENAMES.items():
                name = re.sub(pattern, replacement, name)
            if name.endswith(".gain") and getattr(self.config.heads, name.split("_")[0]).last_layer == "unit":
                assert (value == 1).all()
                continue
            weights[name] = value[0] if value.ndim == 3 else value
        return weights

    def centres(self, moment):
        keys = {"cls": f"{moment}.center", "patch": f"{moment}.center2"}
        return {head: self.tensors[key].flatten() for head, key in keys.items() if key in self.tensors}

    def batch(self, number, device):
        def get(name):
            tensor = self.tensors.get(f"step{number}.{name}")
            return None if tensor is None or not len(tensor) else tensor.to(device)

        masks = get("masks")
        if masks is not None:
            masks = index_masks(masks.cpu().numpy(), int(masks.sum()) + PADDING)
            masks = type(masks)(*(part.to(device) for part in masks))
        return MicroBatch(get("global_crops"), get("local_crops"), get("gram_crops"), masks, ForwardRandomness())


def _config(case):
    loss, optimizer, patch_head = case["loss"], case["optimizer"], case["ibot_head"]
    assert optimizer["name"] == "adamw" and case["n_global_crops"] == 2
    mode = "none" if patch_head is None else "shared" if patch_head == "shared" else "separate"
    config = Config(
        run=RunConfig(steps=case["schedule"]["total_steps"]),
        batch=BatchConfig(case["batch_size"], case["batch_size"]),
        crops=CropsConfig(case["global_size"], case["local_size"], case["n_local_crops"]),
        model=_backbone(case["backbone"], masks=patch_head is not None),
        heads=HeadsSpec(_head(case["dino_head"]), _head(patch_head) if mode == "separate" else HeadSpec(), mode),
        loss=LossConfig(
            targets=loss["targets"],
            sinkhorn_rounds=loss.get("sinkhorn_iters", 0),
            centre_momentum=loss.get("center_momentum", 0),
            centre_patches="all" if _is_first_generation(case) else "masked",
            student_temperature=loss["student_temp"],
            dino_weight=loss["dino_weight"],
            ibot_weight=loss["ibot_weight"],
            koleo_weight=loss["koleo_weight"],
        ),
        optim=OptimConfig(
            betas=[optimizer["beta1"], optimizer["beta2"]],
            eps=optimizer["eps"],
            clip=optimizer["clip"] or None,
            clip_scope=optimizer["clip_scope"],
            layer_decay=optimizer["layer_decay"],
            patch_embed_lr=optimizer["patch_embed_lr_mult"],
            freeze_mode=optimizer["freeze_mode"],
        ),
        schedule=_schedule(case),
    )
    if gram := case.get("gram"):
        assert gram["per_image"] and gram["normalize"] and not gram["clamp_negative"] and not gram["resize_antialias"]
        config.gram = GramConfig(
            None, gram["crop_size"], gram["refresh_every"], gram["first_refresh"], gram["max_refreshes"]
        )
    return config


def _is_first_generation(case):
    """The JSON has no key for the patch centre's rows or for stepwise temperatures; both go with this rate rule."""
    return case["schedule"]["lr_rule"] == "linear_256"


def _backbone(given, masks):
    spec = BackboneSpec(
        dim=given["dim"],
        depth=given["depth"],
        heads=given["heads"],
        patch_size=given["patch_size"],
        ffn=given["ffn"],
        ffn_ratio=given["ffn_ratio"],
        ffn_align=given.get("swiglu_align", 8),
        qkv_bias="none" if not given["qkv_bias"] else "masked_key" if given["mask_key_bias"] else "full",
        layer_scale=1.0 if given["layerscale"] else None,
        norm_eps=given["norm_eps"],
        registers=given["n_registers"],
        mask_token=masks,
        local_norm=given["untied_local_cls_norm"],
    )
    if given["position"] == "rope":
        spec.rope_base = given["rope_base"]
    else:
        spec.position, spec.table_grid = "table", given["pos_grid"]
        spec.table_offset, spec.table_antialias = given["pos_offset"], given["pos_antialias"]
    assert spec.ffn_hidden == given["ffn_hidden"]
    return spec


def _head(given):
    assert given["layers"] == 3
    last_layer = "plain" if not given["weight_norm"] else "gain" if given["train_gain"] else "unit"
    return HeadSpec(given["hidden"], given["bottleneck"], given["prototypes"], last_layer)


def _schedule(case):
    given = case["schedule"]
    form_b = given["form"] == "B"
    schedule = ScheduleConfig(
        lr_scaling="linear" if given["lr_rule"] == "linear_256" else "sqrt",
        exact_end=form_b,
        scale_lr_end=form_b,
        freeze=Duration(given["freeze_last_layer_steps"]),
    )
    names = {"teacher_momentum": "momentum", "teacher_temp": "temperature", "teacher_patch_temp": "patch_temperature"}
    for key, value in given.items():
        if isinstance(value, dict):
            spans = Duration(value["warmup_steps"]), Duration(value.get("cosine_steps"))
            curve = Schedule(value["start"], value["peak"], value["end"], *spans)
        elif isinstance(value, list) and key.endswith("_temp"):
            curve = Schedule(
                *value, warmup=Duration(given["teacher_temp_warmup_steps"]), per_epoch=_is_first_generation(case)
            )
        elif isinstance(value, list):
            curve = Schedule(0, *value)
        else:
            continue
        setattr(schedule, names.get(key, key), curve)
    if not form_b:
        schedule.lr = Schedule(0, given["base_lr"], given["min_lr"], Duration(given["lr_warmup_steps"]))
        # Form A has no curve for these two: they are constants, which only the steps record.
        first = case["steps"][0]
        for name, default in (("local_weight", 1.0), ("gram_weight", 0.0)):
            if name not in given:
                setattr(schedule, name, Schedule(peak=first.get(name, default)))
    if given["lr_rule"] == "4_sqrt_1024":
        schedule.lr.peak *= 4
        schedule.lr.end *= 4 if form_b else 1
    return schedule
