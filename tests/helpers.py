"""Toy-sized runs of the real recipes."""

import json
import os
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

import dinotrain
from dinotrain.config.lengths import resolve_lengths
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.decode.images import decode
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.dtensors import fill_from_whole, whole
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.interop.hub import download
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import read_records
from dinotrain.train.infra.runtime import choose_runtime, find_gpu
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step

ROOT = Path(__file__).parent.parent
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# A process runs Triton either in the interpreter or on its GPU.
TRITON_DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * (not torch.cuda.is_available())]
HEAD = "{hidden:24,bottleneck:12,prototypes:50}"
TOY = [
    *(
        "model.dim=32",
        "model.depth=2",
        "model.heads=2",
        "model.patch_size=4",
        f"heads.cls={HEAD}",
        f"heads.patch={HEAD}",
    ),
    *("crops.global_size=16", "crops.local_size=8", "crops.local_count=3", "batch.size=8", "batch.micro=4"),
    *("run.steps=6", "log.every=1", "compute.device=cpu", "compute.recompute=none", "model.ffn_align=8"),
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


def toy_words(recipe, *overrides):
    return [f"recipe={recipe}", *TOY, *TOY_RESNET * ("resnet" in recipe), *map(str, overrides)]


def toy_config(recipe, *overrides, images=24):
    return resolve_lengths(load_config(toy_words(recipe, *overrides)), images)


@contextmanager
def lone_state(config, frozen_teacher=None):
    runtime = choose_runtime(config, World(), find_gpu(config.compute, World()))
    with process_group(World(), runtime.device) if runtime.uses_fsdp else nullcontext():
        state = TrainState(config, runtime, frozen_teacher)
        start_in_general_position(state)
        yield state


def batches_for(state, path, step):
    config, runtime = state.config, state.runtime
    each = config.micro_batches // runtime.world.size
    source = open_source(str(path), "data.path")
    raws = [draw_batch(config, source, step, runtime.world.rank * each + place) for place in range(each)]
    return [finish_batch(raw, config, runtime.device, runtime.dtype, runtime.compile) for raw in raws]


def start_in_general_position(state):
    """Initial weights, but for the mask token. With that at 0, a toy that drops all its branches gives a feature of
    exactly 0, whose normalisation has a gradient of 1e12 that would hide every error."""
    state.initialise()
    for network in (state.student, state.ema):
        if (token := getattr(network.backbone, "mask_token", None)) is not None:
            fill_from_whole(token, torch.linspace(-0.5, 0.5, token.numel())[None])


def step_with_gradients(state, batches, now):
    """The results of a step, and the whole gradients that its optimizer was given."""
    gradients = {}
    optimizer_step = state.optimizer.step

    def keep_gradients_and_step(*arguments):
        for name, weight in state.student.named_parameters():
            if weight.grad is not None:
                gradients[name] = whole(weight.grad).cpu().clone()
        return optimizer_step(*arguments)

    with mock.patch.object(state.optimizer, "step", keep_gradients_and_step):
        return train_step(state, batches, now), gradients


def randomise(module):
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.normal_(1 if "norm" in name or "gamma" in name else 0, 0.15)
    return module


def torchrun_command(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    return [*command, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]


def torchrun(ranks, *arguments, fails=False):
    command = torchrun_command(ranks, *arguments)
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, capture_output=True, text=True, timeout=600)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def wait_until(condition, what, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


def contents(source, channels=3):
    """Each image's key, class and pixels."""
    classes = [*source.classes, None]
    images = ((index, decode(source.fetch(index), Decoding(channels))) for index in range(len(source)))
    return [(source.key(index), classes[source.label(index)], pixels) for index, pixels in images]


def released_model():
    return download("facebook/dinov2-small")


def tokens(backbone, images):
    cls, patches = backbone(images)
    return torch.cat([cls[:, None], patches], 1)


def weights(model):
    return dinotrain.load_backbone(model).state_dict()


def losses(run):
    return [(record["step"], record["loss"]) for record in read_records(run / "metrics.jsonl")]


def saved_steps(run):
    return RunFolder(run).checkpoint_steps()


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def relative_error(found, wanted):
    found, wanted = found.detach(), wanted.detach()
    return float((found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-30))


def status_rows(shown):
    """What `dinotrain status` printed, by row."""
    rows = {line[:11].strip(): line[12:] for line in shown.splitlines() if not line.startswith(" ")}
    return rows | {"events": "\n".join(line for line in shown.splitlines() if line.startswith(" "))}


def alerts(run):
    """The texts that an offline Weights & Biases has stored, by title."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = {}
    for path in run.glob("wandb/offline-run-*/*.wandb"):
        # LevelDB's log format: blocks of 32 KiB, in which each part of a record has 7 bytes before it.
        data, place, record = path.read_bytes(), 7, b""
        while (place := place + (left if (left := -place % 32768) < 7 else 0)) + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, place + 4)
            record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):  # whole, or the last part
                alert, record = Record.FromString(record).alert, b""
                found |= {alert.title: alert.text} if alert.title else {}
    return found
