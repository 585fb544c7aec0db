"""Runs the regularisers and users' `Loss` classes on groups of images that are the same on any number of ranks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch
from dinotrain.data.sources.base import UnusableColumn
from dinotrain.distributed.collectives import all_gather, group_rank
from dinotrain.errors import UserError
from dinotrain.models.modified import HEAD_PREFIX
from dinotrain.models.network import Outputs
from dinotrain.objectives.losses import KoLeo
from dinotrain.objectives.regularisers import KernelDensity, SIGReg
from dinotrain.optim.schedules import StepValues
from dinotrain.plugins.base import Loss
from dinotrain.plugins.registry import Registered, inputs_of
from dinotrain.plugins.selection import active, in_plugin, instance
from dinotrain.utils.seeds import keyed_seed


class LossInputs(NamedTuple):
    """Of one micro-batch."""

    views: dict[str, Tensor]  # [views, images, ...]
    meta: dict[str, Tensor]  # [images, ...]
    place: Sequence[int]  # its step, and its number within that


@dataclass(frozen=True)
class FeatureLoss:
    metric: str
    plugin: Registered
    loss: Loss
    inputs: tuple[str, ...]
    micro_batches: int  # in one of its groups
    weight: Callable[[StepValues], float]
    seed: int
    draws_per_step: bool = False  # and not for each group

    def mean_over(self, passes: Sequence[LossInputs], network: nn.Module) -> Tensor:
        """`passes` hold whole groups, or this rank's part of one."""
        size, ranks = min(self.micro_batches, len(passes)), max(self.micro_batches // len(passes), 1)
        terms = [self._of_group(passes[first : first + size], ranks, network) for first in range(0, len(passes), size)]
        return terms[0] if len(terms) == 1 else torch.stack(terms).mean()

    def _of_group(self, passes: Sequence[LossInputs], ranks: int, network: nn.Module) -> Tensor:
        given: dict[str, Any] = {}
        for name in (name for name in self.inputs if name in passes[0].views):
            joined = torch.cat([one.views[name] for one in passes], dim=1)
            given[name] = _with_neighbours(joined.float() if joined.is_floating_point() else joined, ranks, 1)
        if "meta" in self.inputs:
            columns = {name: torch.cat([one.meta[name] for one in passes]) for name in passes[0].meta}
            given["meta"] = Metadata({name: _with_neighbours(one, ranks, 0) for name, one in columns.items()})
        if "generator" in self.inputs:
            step, micro = passes[0].place
            seed = keyed_seed(
                self.seed, step, self.plugin.name, 0 if self.draws_per_step else micro // self.micro_batches
            )
            given["generator"] = torch.Generator(passes[0].views["cls"].device).manual_seed(seed)
        head = getattr(network, HEAD_PREFIX + self.plugin.name, None) if "head" in self.inputs else None
        weights = {name: weight.float() for name, weight in head.named_parameters()} if head is not None else {}
        with in_plugin(self.plugin):
            if head is None:
                term = self.loss(**given, **({"head": None} if "head" in self.inputs else {}))
            else:
                in_float32 = {f"head.{name}": weight for name, weight in weights.items()}
                term = functional_call(_WithHead(head), in_float32, (partial(self.loss, **given),))
        term = checked_term(self.plugin.name, term)
        # FSDP needs a gradient for the same weights on every rank, whichever of them these images have used.
        return sum((0 * weight.sum() for weight in weights.values()), term)


def feature_losses(config: Config) -> list[FeatureLoss]:
    groups, losses = config.loss_groups, []
    built_in: list[tuple[str, Loss, float]] = [
        ("koleo", KoLeo(), 2 * config.loss.koleo_weight),  # for each of the two views
        ("kde", KernelDensity(config.loss.kde_kappa), config.loss.kde_weight),
        ("sigreg", SIGReg(), 2 * config.loss.sigreg_weight),
    ]
    for name, own, fixed in (one for one in built_in if one[2]):
        plugin, group = Registered(name, type(own), Loss, None, {}), groups["loss.koleo_group"]
        constant = partial(_fixed_weight, fixed)
        losses.append(FeatureLoss(name, plugin, own, inputs_of(type(own)), group, constant, config.seed, True))
    for plugin in active(config, Loss):
        name, loss = plugin.name, instance(plugin, config.ext[plugin.name])
        group, weight = groups[f"ext.{name}.group_size"], partial(_scheduled_weight, name)
        losses.append(FeatureLoss(f"ext/{name}", plugin, loss, inputs_of(plugin.cls), group, weight, config.seed))
    return losses


def loss_inputs(
    wanted: Collection[str],
    batch: MicroBatch,
    outputs: Outputs,
    mask: Tensor | None,
    teacher_cls: Tensor,
    config: Config,
) -> LossInputs:
    crops, student = len(batch.global_crops), outputs.features
    rows = {"cls": student.cls[:crops], "teacher_cls": teacher_cls, "images": batch.global_crops}
    if "local_cls" in wanted:
        rows["local_cls"] = student.cls[crops:]
    if "bottleneck" in wanted:
        rows["bottleneck"] = (outputs.cls.bottleneck if outputs.cls.raw is None else outputs.cls.raw)[:crops]
    if "patches" in wanted:
        rows["patches"] = student.patches
    if "mask" in wanted:
        patches = (batch.global_crops.shape[-1] // config.model.patch_size) ** 2
        rows["mask"] = batch.global_crops.new_zeros(crops, patches, dtype=torch.bool) if mask is None else mask
    views = {name: one.unflatten(0, (2 * len(one) // crops, crops // 2)) for name, one in rows.items()}
    return LossInputs(views, batch.meta or {}, batch.place)


def checked_term(name: str, term: Any) -> Tensor:
    if not isinstance(term, Tensor) or term.ndim or not term.is_floating_point():
        found = f"{term.dtype} {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise UserError(f"the loss {name!r} must return a float tensor with no axes, such as a mean, not {found}")
    return term.float()


def _fixed_weight(weight: float, now: StepValues) -> float:
    return weight


def _scheduled_weight(name: str, now: StepValues) -> float:
    return now.loss_weights[name]


def _with_neighbours(own: Tensor, ranks: int, axis: int) -> Tensor:
    """The group is so many neighbouring ranks. Each works out the whole term with only its own rows live, so that no
    gradient needs to cross ranks."""
    if ranks == 1:
        return own
    place = group_rank() % ranks
    group = list(all_gather(own.detach()[None])[group_rank() - place :][:ranks])
    if own.requires_grad:  # gradients are averaged over ranks, and these must add up
        group[place] = own.detach() + ranks * (own - own.detach())
    return torch.cat(group, dim=axis)


class _WithHead(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, loss: Callable[..., Tensor]) -> Tensor:
        return loss(head=self.head)


class Metadata(dict[str, Tensor]):
    def __init__(self, columns: dict[str, Tensor]) -> None:
        self._problems = {str(name): name.problem for name in columns if isinstance(name, UnusableColumn)}
        super().__init__({name: values for name, values in columns.items() if name not in self._problems})

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name in self._problems else default

    def __missing__(self, name: str) -> Tensor:
        if name in self._problems:
            raise UserError(self._problems[name])
        raise KeyError(f"these images have no metadata {name!r}, only {', '.join(self)}")
