"""Runs the losses that compare images with each other: KoLeo, its alternatives, and the plug-ins' `Loss` classes.

Each loss is called on fixed groups of images. A group may span several micro-batches or several ranks, and holds the
same images on any number of ranks.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch
from dinotrain.data.metadata.columns import UnusableColumn
from dinotrain.distributed.collectives import all_gather
from dinotrain.distributed.ranks import group_rank
from dinotrain.errors import UserError
from dinotrain.models.network import Outputs
from dinotrain.objectives.regularisers import KernelDensity, KoLeo, SIGReg
from dinotrain.objectives.terms import LossTerms
from dinotrain.optim.schedules import StepValues
from dinotrain.plugins.base import Loss
from dinotrain.plugins.registry import Registered, inputs_of
from dinotrain.plugins.selection import active, in_plugin, instance
from dinotrain.utils.seeds import keyed_seed


class LossInputs(NamedTuple):
    """What the losses may ask for of one micro-batch."""

    views: dict[str, Tensor]  # [views, images, ...]
    meta: dict[str, Tensor]  # [images, ...]
    step: int
    micro_batch: int  # its number within the step, over all ranks


@dataclass(frozen=True)
class GroupLoss:
    """One `Loss`, with the settings that say how to call it."""

    metric: str
    plugin: Registered
    loss: Loss
    inputs: tuple[str, ...]  # the arguments that it asks for
    micro_batches_per_group: int
    seed: int
    fixed_weight: float | None = None  # None: the weight follows the plug-in's schedule
    seeds_each_group: bool = True  # False: all groups of a step get the same random numbers

    def weighted_mean(
        self, micro_batches: Sequence[LossInputs], schedule: StepValues, head: nn.Module | None = None
    ) -> LossTerms:
        """The mean over groups. `micro_batches` make up whole groups, or this rank's part of one group."""
        size = min(self.micro_batches_per_group, len(micro_batches))
        ranks_per_group = max(self.micro_batches_per_group // len(micro_batches), 1)
        values = []
        for first in range(0, len(micro_batches), size):
            arguments = self._arguments(micro_batches[first : first + size], ranks_per_group)
            values.append(self._call(arguments, head))
        mean = values[0] if len(values) == 1 else torch.stack(values).mean()
        weight = schedule.loss_weights[self.plugin.name] if self.fixed_weight is None else self.fixed_weight
        return LossTerms.single(self.metric, mean, weight)

    def _arguments(self, group: Sequence[LossInputs], ranks: int) -> dict[str, Any]:
        """The arguments of one call, apart from `head`."""
        arguments: dict[str, Any] = {}
        for name in self.inputs:
            if name in group[0].views:
                views = torch.cat([inputs.views[name] for inputs in group], dim=1)
                if views.is_floating_point():
                    views = views.float()
                arguments[name] = _gather_group(views, ranks, dim=1)
        if "meta" in self.inputs:
            arguments["meta"] = _gather_metadata(group, ranks)
        if "generator" in self.inputs:
            arguments["generator"] = self._generator(group[0])
        return arguments

    def _generator(self, first: LossInputs) -> torch.Generator:
        group_number = first.micro_batch // self.micro_batches_per_group if self.seeds_each_group else 0
        seed = keyed_seed(self.seed, first.step, self.plugin.name, group_number)
        return torch.Generator(first.views["cls"].device).manual_seed(seed)

    def _call(self, arguments: dict[str, Any], head: nn.Module | None) -> Tensor:
        if "head" in self.inputs:
            if head is not None:
                return self._call_with_head(arguments, head)
            arguments = arguments | {"head": None}
        with in_plugin(self.plugin):
            term = self.loss(**arguments)
        return checked_term(self.plugin.name, term)

    def _call_with_head(self, arguments: dict[str, Any], head: nn.Module) -> Tensor:
        """Call the loss while its head has float32 weights, like its other inputs."""
        weights = {f"head.{name}": weight.float() for name, weight in head.named_parameters()}
        with in_plugin(self.plugin):
            term = functional_call(_HeadCaller(head), weights, (partial(self.loss, **arguments),))
        term = checked_term(self.plugin.name, term)
        # FSDP needs a gradient for the same weights on every rank, whichever of them these images have used.
        for weight in weights.values():
            term = term + 0 * weight.sum()
        return term


def built_in_losses(config: Config) -> list[GroupLoss]:
    """The regularisers whose weight is not 0."""
    settings = config.loss
    # The weights of KoLeo and SIGReg are stated for each of the two global views, and the losses return their mean.
    regularisers: list[tuple[str, Loss, float]] = [
        ("koleo", KoLeo(), 2 * settings.koleo_weight),
        ("kde", KernelDensity(settings.kde_kappa), settings.kde_weight),
        ("sigreg", SIGReg(), 2 * settings.sigreg_weight),
    ]
    return [
        GroupLoss(
            metric=name,
            plugin=Registered(name, type(loss), Loss, None, {}),
            loss=loss,
            inputs=inputs_of(type(loss)),
            micro_batches_per_group=config.loss_groups["loss.koleo_group"],
            seed=config.seed,
            fixed_weight=weight,
            seeds_each_group=False,
        )
        for name, loss, weight in regularisers
        if weight
    ]


def plugin_losses(config: Config) -> list[GroupLoss]:
    return [
        GroupLoss(
            metric=f"ext/{plugin.name}",
            plugin=plugin,
            loss=instance(plugin, config.ext[plugin.name]),
            inputs=inputs_of(plugin.cls),
            micro_batches_per_group=config.loss_groups[f"ext.{plugin.name}.group_size"],
            seed=config.seed,
        )
        for plugin in active(config, Loss)
    ]


def collect_loss_inputs(
    requested: Collection[str],
    batch: MicroBatch,
    student: Outputs,
    mask: Tensor | None,
    teacher_cls: Tensor,
    config: Config,
) -> LossInputs:
    """Gather the `requested` inputs of one micro-batch, and split their rows into [views, images]."""
    global_count = len(batch.global_crops)
    rows = {"cls": student.features.cls[:global_count], "teacher_cls": teacher_cls, "images": batch.global_crops}
    if "local_cls" in requested:
        rows["local_cls"] = student.features.cls[global_count:]
    if "bottleneck" in requested:
        unnormalised = student.cls.bottleneck if student.cls.raw is None else student.cls.raw
        rows["bottleneck"] = unnormalised[:global_count]
    if "patches" in requested:
        rows["patches"] = student.features.patches
    if "mask" in requested:
        if mask is None:
            patch_count = (batch.global_crops.shape[-1] // config.model.patch_size) ** 2
            mask = batch.global_crops.new_zeros(global_count, patch_count, dtype=torch.bool)
        rows["mask"] = mask

    image_count = global_count // 2
    views = {name: tensor.unflatten(0, (len(tensor) // image_count, image_count)) for name, tensor in rows.items()}
    step, micro_batch = batch.place
    return LossInputs(views, batch.meta or {}, step, micro_batch)


def checked_term(name: str, term: Any) -> Tensor:
    """Return what a plug-in's loss returned as float32, or refuse it if it is not a scalar tensor."""
    if not isinstance(term, Tensor) or term.ndim or not term.is_floating_point():
        found = f"{term.dtype} {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise UserError(f"the loss {name!r} must return a float tensor with no axes, such as a mean, not {found}")
    return term.float()


class Metadata(dict[str, Tensor]):
    """The `meta` argument of a loss. Asking for a column that is missing or unusable raises an error that says why."""

    def __init__(self, columns: dict[str, Tensor]) -> None:
        self._problems = {str(name): name.problem for name in columns if isinstance(name, UnusableColumn)}
        super().__init__({name: values for name, values in columns.items() if name not in self._problems})

    def get(self, name: str, default: Any = None) -> Any:
        if name in self or name in self._problems:
            return self[name]
        return default

    def __missing__(self, name: str) -> Tensor:
        if name in self._problems:
            raise UserError(self._problems[name])
        raise KeyError(f"these images have no metadata {name!r}, only {', '.join(self)}")


def _gather_metadata(group: Sequence[LossInputs], ranks: int) -> Metadata:
    columns = {}
    for name in group[0].meta:
        column = torch.cat([inputs.meta[name] for inputs in group])
        columns[name] = _gather_group(column, ranks, dim=0)
    return Metadata(columns)


def _gather_group(tensor: Tensor, ranks: int, dim: int) -> Tensor:
    """Concatenate `tensor` over the `ranks` neighbouring ranks that share this rank's group.

    Each rank computes the whole term, but only its own rows carry a gradient, so no gradient has to cross ranks.
    """
    if ranks == 1:
        return tensor
    position = group_rank() % ranks
    first_rank = group_rank() - position
    parts = list(all_gather(tensor.detach()[None])[first_rank : first_rank + ranks])
    if tensor.requires_grad:
        # Gradients are averaged over ranks, but these must add up. This keeps the value and scales the gradient.
        parts[position] = tensor.detach() + ranks * (tensor - tensor.detach())
    return torch.cat(parts, dim=dim)


class _HeadCaller(nn.Module):
    """Lets `functional_call` replace a head's weights for the whole of a loss's call, however the loss uses it."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, loss: Callable[..., Tensor]) -> Tensor:
        return loss(head=self.head)
