"""Running single training steps, without the trainer's loop."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.dtensors import fill_from_whole, whole
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.train.infra.runtime import choose_runtime, find_gpu
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step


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
