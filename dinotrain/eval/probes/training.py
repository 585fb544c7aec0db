"""The training loop of the tasks `linear`, `finetune`, `segmentation` and `depth`.

Every rank holds a whole copy of the probe and takes its share of each batch, and the gradients are summed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import World, is_main
from dinotrain.errors import UserError
from dinotrain.inference.features import Inference, say

Batch = TypeVar("Batch")
_WEIGHT_STD = 0.01
_SAVED_NAME = "probe"


class DrawnImage(NamedTuple):
    position: int  # in the training set
    rng: np.random.Generator  # for its augmentation


@dataclass(frozen=True)
class ProbeSchedule:
    """Says which images each step takes, and at what learning rate. Neither depends on the number of ranks."""

    images: int
    steps: int
    batch_size: int
    warmup_share: float
    seed: int
    world: World

    @classmethod
    def of(
        cls,
        settings: EvalSettings,
        world: World,
        images: int,
        *,
        batch_size: int,
        epochs: int,
        min_steps: int,
        warmup_share: float = 0,
    ) -> "ProbeSchedule":
        """The keywords give the task's protocol. The settings `step_batch` and `steps` override it."""
        batch_size = settings.step_batch or batch_size
        steps = settings.steps or max(math.ceil(epochs * images / batch_size), min_steps)
        return cls(images, steps, batch_size, warmup_share, settings.seed, world)

    def rank_images(self, step: int) -> list[DrawnImage]:
        """Returns this rank's share of the step's batch, which may be empty."""
        positions = stream_indices(self.seed, self.images, step * self.batch_size, self.batch_size).tolist()
        slots = range(self.world.rank, self.batch_size, self.world.size)
        return [DrawnImage(positions[slot], generator(self.seed, Purpose.CROPS, step, slot)) for slot in slots]

    def lr_scale(self, step: int) -> float:
        """Returns the learning rate as a share of its peak: a linear warm-up, then a cosine decay to 0."""
        warmup = int(self.warmup_share * self.steps)
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def describe(self) -> dict[str, int]:
        return {"steps": self.steps, "step_batch": self.batch_size}


def new_probe_weight(shape: Sequence[int], seed: int, device: torch.device) -> Tensor:
    """Returns a trainable weight. It is drawn on the CPU, so that it is the same on every rank and device."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (_WEIGHT_STD * values).to(device).requires_grad_()


class Probe(ABC, Generic[Batch]):
    """A model with its loss and its update rule, which `train_probe` trains."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> None:
        """`buffers` are further tensors that change during training, and so must be saved."""
        self.parameters = list(parameters)
        self._saved_tensors = [*parameters, *buffers]

    @abstractmethod
    def backward(self, batch: Batch, step: int) -> None:
        """Computes the gradients of this rank's share of a batch. Their sum over the ranks is the whole batch's."""

    @abstractmethod
    def update(self, lr_scale: float) -> None:
        """Applies the gradients, with the peak learning rates times `lr_scale`."""

    def has_diverged(self) -> bool:
        return not all(parameter.isfinite().all() for parameter in self.parameters)

    def state_dict(self) -> dict[str, Tensor]:
        return {f"tensor.{number}": tensor for number, tensor in enumerate(self._saved_tensors)}

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for number, tensor in enumerate(self._saved_tensors):
            tensor.copy_(saved[f"tensor.{number}"])


class OptimizerProbe(Probe[Batch]):
    """A probe that a PyTorch optimizer updates. The optimizer's initial learning rates are the peak ones."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor] = (), max_grad_norm: float | None = None
    ) -> None:
        parameters = []
        for group in optimizer.param_groups:
            parameters += group["params"]
        super().__init__(parameters, buffers)
        self._optimizer = optimizer
        self._peak_lrs = [group["lr"] for group in optimizer.param_groups]
        self._max_grad_norm = max_grad_norm

    def update(self, lr_scale: float) -> None:
        if self._max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters, self._max_grad_norm)
        for group, peak_lr in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_scale
        self._optimizer.step()

    def state_dict(self) -> dict[str, Tensor]:
        tensors = super().state_dict()
        for number, parameter_state in self._optimizer.state_dict()["state"].items():
            for name, tensor in parameter_state.items():
                tensors[f"state.{number}.{name}"] = tensor
        return tensors

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        super().load_state_dict(saved)
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in saved.items():
            if key.startswith("state."):
                _, number, name = key.split(".")
                state.setdefault(int(number), {})[name] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})


def train_probe(
    run: Inference, probe: Probe[Batch], schedule: ProbeSchedule, load_batches: Callable[[range], Iterable[Batch]]
) -> None:
    """Trains `probe`, resuming from saved progress if there is any. Every rank must call this.

    `load_batches` gives this rank's share of the batch for each of a range of steps.
    """
    first_step = _restore(run, probe)
    batches = load_batches(range(first_step, schedule.steps))
    for step, batch in enumerate(batches, first_step):
        probe.backward(batch, step)
        _sum_gradients(probe.parameters)
        probe.update(schedule.lr_scale(step))
        for parameter in probe.parameters:
            parameter.grad = None
        if run.saved_progress and run.saved_progress.is_due and is_main():
            run.saved_progress.write(probe.state_dict() | {"step": torch.tensor(step + 1)}, _SAVED_NAME)
    if probe.has_diverged():
        raise UserError("the training diverged, so there is no score; try a lower lr")


def _restore(run: Inference, probe: Probe) -> int:
    """Returns the number of steps that are already done."""
    saved = on_main_rank(lambda: run.saved_progress.read(_SAVED_NAME) if run.saved_progress else None)
    if not saved:
        return 0
    probe.load_state_dict(saved)
    steps_done = int(saved["step"])
    say(f"resuming from step {steps_done}")
    return steps_done


def _sum_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is None:  # This rank had no image, or the loss does not use the parameter.
            parameter.grad = torch.zeros_like(parameter)
        all_reduce_sum(parameter.grad)
