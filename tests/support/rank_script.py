"""Runs on every rank of `test_distributed.py`: five steps of each scenario, with everything worth comparing."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from dinotrain.data.augment.masks import index_masks
from dinotrain.distributed.dtensors import local, whole
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.models.network import Network
from dinotrain.optim.schedules import values_at
from dinotrain.train.infra.parallelize import reshard
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.train.state import TrainState
from tests.support.steps import batches_for, start_in_general_position, step_with_gradients
from tests.support.toy import AT_PEAK_LR, toy_config

SCENARIOS = {
    "dino": ["dino_vits16", "model.drop_path=0.3"],
    "ibot": ["ibot_vits16", "model.drop_path=0.3"],
    "groups": ["dinov3_vitl16", "model.layer_scale=0.1", "loss.koleo_group=8", "schedule.backbone_freeze.steps=1"],
    "one-group": ["dinov3_vitl16", "model.layer_scale=0.1", "loss.koleo_group=16"],
    "dinov2": ["dinov2_vitl16"],
    # At LayerScale's 1e-5 the CLS tokens all but coincide, and KoLeo's gradient is a difference of huge terms.
    "dinov3": [
        "dinov3_7b",
        "model.layer_scale=0.1",
        "optim.clip=1",
        "schedule.gram_weight.peak=2",
        "gram.refresh_every=2",
    ],
}
SHARED = [*AT_PEAK_LR, "batch.size=16", "schedule.freeze.steps=2", "schedule.momentum.peak=0.8"]
STEPS = 5


def run_scenario(name, photos, world, overrides):
    config = toy_config(*SCENARIOS[name], *SHARED, *overrides)
    state = TrainState(config, choose_runtime(config, world, None))
    start_in_general_position(state)
    with torch.autograd.profiler.profile() as gathering:
        initial = gathered(dict(state.student.named_parameters()))
    seen = {
        "initial": initial,
        "gathered_by": sorted({event.name for event in gathering.function_events if event.name.startswith("c10d::")}),
        "losses": [],
        "gradients": [],
        "teacher_lag": [],
    }
    teacher_shards = dict(state.ema.named_parameters())
    for step in range(STEPS):
        now, batches = values_at(config, step, 24), batches_for(state, photos, step)
        if step == 1 and world.rank == 0:
            batches[0] = without_masks(batches[0])
        if step == 3:
            batches = [without_masks(batch) for batch in batches]
        results, gradients = step_with_gradients(state, batches, now)
        seen["losses"].append({key: float(one) for key, one in results.items() if not key.startswith("grad_norm")})
        seen["gradients"].append(gradients)
        seen["teacher_lag"].append(teacher_lag(state, teacher_shards, batches[0].global_crops))
    seen["final"] = gathered({key: value for key, value in state.tensors().items() if not key.startswith("optimizer")})
    with torch.no_grad():
        seen["share_held"] = sum(local(weight).numel() for weight in state.student.parameters()) / sum(
            map(torch.numel, seen["initial"].values())
        )
    return seen


def gathered(tensors):
    return {name: whole(tensor).clone() for name, tensor in tensors.items()}


def without_masks(batch):
    if batch.masks is None:
        return batch
    return batch._replace(
        masks=index_masks(np.zeros(batch.masks.mask.shape, dtype=bool), len(batch.masks.patch_indices))
    )


@torch.no_grad()
def teacher_lag(state, shards, images):
    """How far the teacher's output is from that of a plain copy of its present shards."""
    plain = Network(state.config.model, state.config.heads)
    plain.load_state_dict(gathered(shards))
    found, wanted = (network(images, None).cls for network in (state.ema, plain))
    reshard(state.ema)
    return max(float((mine - theirs).abs().max()) for mine, theirs in zip(found, wanted, strict=True))


if __name__ == "__main__":
    photos, out, layouts = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    world = World.from_environment()
    with process_group(world, torch.device("cpu")):
        for layout, (names, overrides) in layouts.items():
            for name in names:
                seen = run_scenario(name, photos, world, overrides)
                if world.rank == 0:
                    torch.save(seen, out / f"{layout}-{name}.pt")
