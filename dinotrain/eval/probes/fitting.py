"""What the trained probes share: a schedule of batches that any number of ranks cuts up, and summed gradients."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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

WEIGHT_STD = 0.01


@dataclass(frozen=True)
class Fitting:
    images: int
    steps: int
    batch: int
    seed: int
    world: World

    @classmethod
    def of(
        cls, settings: EvalSettings, world: World, images: int, batch: int, passes: int, least_steps: int
    ) -> "Fitting":
        batch = settings.step_batch or batch
        return cls(
            images, settings.steps or max(-(-passes * images // batch), least_steps), batch, settings.seed, world
        )

    def own(self, step: int) -> list[tuple[int, np.random.Generator]]:
        """This rank's images of the step, each with the generator of its view. It may have none."""
        places = stream_indices(self.seed, self.images, step * self.batch, self.batch).tolist()
        slots = range(self.world.rank, self.batch, self.world.size)
        return [(places[slot], generator(self.seed, Purpose.CROPS, step, slot)) for slot in slots]

    def rate(self, step: int, warmup_share: float = 0) -> float:
        """As a share of the peak: a line, then half a cosine to 0."""
        warmup = int(warmup_share * self.steps)
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def weights(self, *shape: int, device: torch.device) -> Tensor:
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed))
        return (WEIGHT_STD * drawn).to(device).requires_grad_()

    def describe(self) -> dict[str, int]:
        return {"steps": self.steps, "step_batch": self.batch}


@dataclass
class Resumable:
    """A probe's training that saves itself now and then. Every rank holds the same `tensors` and optimizer."""

    run: Inference
    tensors: Sequence[Tensor]
    optimizer: torch.optim.Optimizer | None = None

    def restore(self) -> int:
        """Returns the steps done."""
        saved = on_main_rank(lambda: self.run.interim and self.run.interim.read("probe"))
        if not saved:
            return 0
        with torch.no_grad():
            for number, tensor in enumerate(self.tensors):
                tensor.copy_(saved[f"tensor.{number}"])
        if self.optimizer:
            state: dict[int, dict[str, Tensor]] = {}
            for key in (key for key in saved if key.startswith("state.")):
                state.setdefault(int(key.split(".")[1]), {})[key.split(".")[2]] = saved[key]
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        say(f"resuming from step {int(saved['step'])}")
        return int(saved["step"])

    def after(self, step: int) -> None:
        if self.run.interim and self.run.interim.is_due and is_main():
            state = self.optimizer.state_dict()["state"] if self.optimizer else {}
            tensors = {f"state.{number}.{name}": one for number, own in state.items() for name, one in own.items()}
            tensors |= {f"tensor.{number}": one for number, one in enumerate(self.tensors)}
            self.run.interim.write(tensors | {"step": torch.tensor(step + 1)}, "probe")


def require_finite(optimizer: torch.optim.Optimizer) -> None:
    if not all(weight.isfinite().all() for group in optimizer.param_groups for weight in group["params"]):
        raise UserError("the training diverged, so there is no score; try a lower lr")


def sum_gradients(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        weight.grad = all_reduce_sum(torch.zeros_like(weight) if weight.grad is None else weight.grad)


def take_step(optimizer: torch.optim.Optimizer, rate: float, clip: float | None = None) -> None:
    """`rate` is a share of each group's first one."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    sum_gradients(weights)
    if clip:
        torch.nn.utils.clip_grad_norm_(weights, clip)
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak", group["lr"]) * rate
    optimizer.step()
    optimizer.zero_grad()
