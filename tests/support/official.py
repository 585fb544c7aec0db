"""Output of the official trainers: a recorded folder, and others in their layouts made from the reference cases."""

import argparse
import json
import sys
import tarfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file

from dinotrain.distributed.dtensors import whole
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.interop.official.settings.translation import nest_by_dots
from dinotrain.optim.schedules import values_at
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step
from tests.support.paths import ROOT
from tests.support.reference_case import Case

VECTORS = ROOT / "tests/vectors"


def unpack_run(folder):
    with tarfile.open(VECTORS / "official_run.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder / "official_run"


class Recorded(Case):
    """Step 13 of the recorded run; a batch's number is its rank."""

    def __init__(self, folder, config):
        self.settings, self.config = json.loads((folder / "expected.json").read_text()), config
        tensors = load_file(folder / "expected.safetensors")
        self.tensors = {name.replace("rank", "step"): one for name, one in tensors.items()}


def resumed(run, world=World()):  # noqa: B008
    saved = newest_listed(RunFolder(run))
    config = saved.config
    config.compute.device, config.compute.precision, config.compute.compile = "cpu", "float32", False
    state = TrainState(config, choose_runtime(config, world, None), saved.frozen_teacher, steps_done=saved.step)
    saved.load_into(state.tensors(), exactly=True)
    return state, saved.step


def step_13(run, folder, world):
    with process_group(world, torch.device("cpu")) if world.size > 1 else nullcontext():
        state, done = resumed(run, world)
        recorded, now = Recorded(folder, state.config), values_at(state.config, done, 24)
        results = train_step(state, [recorded.batch(rank, "cpu") for rank in range(world.rank, 2, world.size)], now)
        return float(results["loss"]), {name: whole(one).clone() for name, one in state.tensors().items()}


def part(case, prefix, new=""):
    return {new + name.removeprefix(prefix): one for name, one in case.tensors.items() if name.startswith(prefix)}


def settings_of(case, version):
    """As a user of that trainer would have written them for a reference case."""
    given, model, schedule = case.settings, case.settings["backbone"], case.settings["schedule"]
    own = {
        "train.batch_size_per_gpu": given["batch_size"],
        "train.OFFICIAL_EPOCH_LENGTH": 1,
        "student.arch": "vit_test",
        "student.patch_size": model["patch_size"],
        "student.drop_path_rate": 0.0,
        "student.qkv_bias": model["qkv_bias"],
        "student.ffn_layer": model["ffn"] + "fused" * (version == 2 and model["ffn"] != "mlp"),
        "optim.epochs": schedule["total_steps"],
        "optim.layerwise_decay": given["optimizer"]["layer_decay"],
        "optim.adamw_beta2": given["optimizer"]["beta2"],
        "crops.global_crops_size": given["global_size"],
        "crops.local_crops_size": given["local_size"],
        "crops.local_crops_number": given["n_local_crops"],
    }
    if version == 3:
        own |= {"student.norm_layer": "layernormbf16", "student.mask_k_bias": model["mask_key_bias"]}
    else:
        own |= {"student.interpolate_offset": model["pos_offset"], "ibot.separate_head": given["ibot_head"] != "shared"}
        own |= {"student.interpolate_antialias": model["pos_antialias"]}
        own["train.centering"] = "centering" if given["loss"]["targets"] == "centering" else "sinkhorn_knopp"
    if schedule["form"] == "A":
        own |= {"optim.lr" if version == 3 else "optim.base_lr": schedule["base_lr"], "optim.warmup_epochs": 0}
        own |= {"optim.min_lr": schedule["min_lr"], "teacher.warmup_teacher_temp_epochs": 3}
        own |= dict(zip(("optim.weight_decay", "optim.weight_decay_end"), schedule["weight_decay"], strict=True))
        return own | {"teacher.momentum_teacher": schedule["teacher_momentum"][0]}
    sections = {name: f"schedules.{name}" for name in ("lr", "weight_decay", "teacher_temp")}
    sections |= {"teacher_momentum": "schedules.momentum", "gram_weight": "gram.loss_weight_schedule"}
    for name, section in (sections | {"local_weight": "dino.local_loss_weight_schedule"}).items():
        own |= {f"{section}.{key.replace('steps', 'epochs')}": value for key, value in schedule[name].items()}
    own |= {"schedules.lr.freeze_last_layer_epochs": 1, "dino.reweight_dino_local_loss": True}
    own |= {"gram.use_loss": True, "gram.img_level": True, "crops.gram_teacher_no_distortions": True}
    own |= {"gram.update_frequency": 1, "gram.it_first_update": 1, "gram.max_updates": 1}
    return own | {"crops.gram_teacher_crops_size": given["gram"]["crop_size"]}


def write_settings(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(nest_by_dots(settings)))
    return folder


def write_sharded(folder, content):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(content, checkpoint_id=folder, no_dist=True)
    return folder


def write_third(folder, case):
    """A DINOv3 output folder before the case's first step."""
    distils = bool(case.frozen_teacher)
    model = part(case, "init.student.", "student.") | part(case, "init.teacher.", "teacher.")
    model |= part(case, "init.ema." if distils else "init.teacher.", "model_ema.")
    model |= part(case, "init.gram_teacher.", "gram_teacher.")
    write_sharded(folder / "ckpt/0", {"iteration": -1, "model": model})
    return write_settings(folder, settings_of(case, 3) | {"distillation.enabled": distils})


def write_first(path, case, images):
    """DINO's or iBOT's checkpoint.pth after the case's first step, which PyTorch's own AdamW takes here."""
    given, first, is_ibot = case.settings, case.settings["steps"][0], case.settings["case"] == "ibot"
    student = {name: one.clone() for name, one in part(case, "init.student.").items()}
    student |= {name: student[name.replace("layer2", "layer")] for name in student if "last_layer2" in name}
    gradients = part(case, "step1.grad.")
    learning = {name: one for name, one in student.items() if name in gradients}
    groups = [[one for one in learning.values() if (one.ndim > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": first["weight_decay"]}, {"params": groups[1], "weight_decay": 0}],
        lr=first["lr"],
    )
    for name, one in learning.items():
        scale = min(1, given["optimizer"]["clip"] / (gradients[name].norm() + 1e-6))
        one.grad = None if "last_layer" in name else gradients[name] * scale
    optimizer.step()
    teacher = {
        name: one.lerp(student[name], 1 - first["teacher_momentum"])
        for name, one in part(case, "init.teacher.").items()
    }
    arguments = {"arch": "vit_test", "patch_size": 4, "out_dim": 64, "norm_last_layer": not is_ibot, "epochs": 4}
    arguments |= {"momentum_teacher": 0.9, "warmup_teacher_temp": 0.04, "teacher_temp": 0.07, "warmup_epochs": 0}
    arguments |= {"warmup_teacher_temp_epochs": 3, "weight_decay": 0.2, "weight_decay_end": 0.8, "clip_grad": 1.5}
    arguments |= {"batch_size_per_gpu": 4, "world_size": 1, "freeze_last_layer": 1, "lr": 0.64, "min_lr": 1e-4}
    arguments |= {"optimizer": "adamw", "local_crops_number": 3, "data_path": str(images), "use_fp16": False}
    arguments["drop_path" if is_ibot else "drop_path_rate"] = 0.0
    if is_ibot:
        arguments |= {"lambda1": 1.0, "lambda2": 1.0, "pred_ratio": [0, 0.3], "pred_ratio_var": [0, 0.2]}
        arguments |= {"warmup_teacher_patch_temp": 0.05, "teacher_patch_temp": 0.09, "shared_head": True}
    content = {
        "student": {f"module.{name}": one for name, one in student.items()},
        "teacher": teacher,
        "optimizer": optimizer.state_dict(),
        "epoch": 1,
        "args": argparse.Namespace(**arguments),
        "ibot_loss" if is_ibot else "dino_loss": part(case, "step1.center", "center"),
    }
    torch.save(content, path)
    return path


if __name__ == "__main__":
    own_world = World.from_environment()
    outcome = step_13(Path(sys.argv[1]), Path(sys.argv[2]), own_world)
    if own_world.rank == 0:
        torch.save(outcome, sys.argv[3])
