"""Clipping, fused AdamW, SGD or a user's rule, and the EMA, on each rank's own shards."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.distributed.collectives import all_reduce_over_shards, local
from dinotrain.kernels.adamw import adamw_ema
from dinotrain.models.network import Network
from dinotrain.optim.ema import update_ema
from dinotrain.optim.groups import ParamGroup, param_groups
from dinotrain.optim.mixed_precision import WorkingCopy
from dinotrain.optim.rules import Rule
from dinotrain.optim.schedules import StepValues
from dinotrain.utils.torch_internals import foreach_add_, foreach_div_, foreach_norm

_OF_A_RULE = "ext_"


class Optimizer:
    """Its state is keyed by parameter name and exists from the start, so a checkpoint always has the same keys."""

    def __init__(
        self,
        network: Network,
        config: OptimConfig,
        own_kernel: bool = False,
        rule: Rule | None = None,
        early_stem: bool = False,
    ) -> None:
        self.network, self.config, self.own_kernel, self.rule = network, config, own_kernel, rule
        self.parameters: dict[str, Tensor] = dict(network.named_parameters())
        self.groups = param_groups(network, config, early_stem)
        trained = {name: weight for name, weight in self.parameters.items() if weight.requires_grad}
        self.moments = {
            kind: {name: torch.zeros_like(weight) for name, weight in trained.items()}
            for kind in moment_names(config, rule)
        }
        self.mean, self.square = self.moments.get("mean", {}), self.moments.get("square", {})
        counted = {} if config.name == "sgd" else trained
        self.steps = {name: torch.zeros((), device=weight.device) for name, weight in counted.items()}

    def state(self) -> dict[str, Tensor]:
        parts = self.moments | {"steps": self.steps}
        return {f"{kind}.{name}": tensor for kind, part in parts.items() for name, tensor in part.items()}

    @torch.no_grad()
    def step(
        self, values: StepValues, is_finite: Tensor, ema: Network | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Clip, update, clear the gradients and move `ema`, but only if `is_finite` holds and all gradients are finite.

        Returns each module's gradient norm before clipping, and whether the update was made.
        """
        drops_last_layer = values.prototypes_frozen and self.config.freeze_mode == "drop_grad"
        groups = {
            group: trained
            for group, names in self.groups.items()
            if (trained := [name for name in names if self.parameters[name].requires_grad])
            and not (drops_last_layer and group.is_last_layer)
            and not (values.backbone_frozen and group.module == "backbone" and not group.learns_early)
        }
        grads = {name: self._local_grad(name) for names in groups.values() for name in names}
        tensor_norms, norms = self._norms(groups, grads)
        updates = is_finite & torch.stack(list(norms.values())).isfinite().all()
        if self.own_kernel and ema is not None:
            if self.config.clip_scope != "tensor":
                tensor_norms = torch.cat([norms[group.module].expand(len(names)) for group, names in groups.items()])
            self._update_in_one_pass(groups, grads, tensor_norms, values, updates, ema)
        else:
            self._update(groups, grads, tensor_norms, norms, values, updates)
            if ema is not None:
                update_ema(ema, self.network, updates * (1.0 - values.momentum))
        for parameter in self.parameters.values():
            parameter.grad = None
        return norms, updates

    def _update(
        self,
        groups: dict[ParamGroup, list[str]],
        grads: dict[str, Tensor],
        tensor_norms: Tensor,
        norms: dict[str, Tensor],
        values: StepValues,
        updates: Tensor,
    ) -> None:
        skips = (~updates).float()
        divisors, clip = {}, self.config.clip
        if clip and self.config.clip_scope == "tensor":
            foreach_div_(list(grads.values()), _clipping_divisor(tensor_norms, clip).unbind())
        elif clip:
            divisors = {module: _clipping_divisor(norm, clip) for module, norm in norms.items()}
        for group, names in groups.items():
            if self.rule:
                if group.module in divisors:
                    foreach_div_([grads[name] for name in names], divisors[group.module])
                self._update_by_rule(self.rule, group, names, values, updates)
                continue
            weights, means = ([local(part[name]) for name in names] for part in (self.parameters, self.mean))
            tensors, (beta1, beta2) = (weights, [grads[name] for name in names], means), self.config.betas
            options: dict[str, Any] = {
                "fused": True,
                "grad_scale": divisors.get(group.module),  # clips within the update, with no pass of its own
                "found_inf": skips,
                "lr": _learning_rate(group, values),
                "weight_decay": values.weight_decay if group.decays else 0.0,
                "maximize": False,
            }
            if self.config.name == "sgd":
                sgd(*tensors, momentum=beta1, dampening=0.0, nesterov=False, **options)  # type: ignore[arg-type]
                continue
            squares, steps = [local(self.square[name]) for name in names], [self.steps[name] for name in names]
            adamw(*tensors, squares, [], steps, beta1=beta1, beta2=beta2, eps=self.config.eps, amsgrad=False, **options)

    def _update_by_rule(
        self, rule: Rule, group: ParamGroup, names: list[str], values: StepValues, updates: Tensor
    ) -> None:
        rates = {"lr": _learning_rate(group, values), "weight_decay": values.weight_decay if group.decays else 0.0}
        for name in names:
            state = {kind.removeprefix(_OF_A_RULE): part[name] for kind, part in self.moments.items()}
            rule.update(self.parameters[name], state, updates, name=name, step=self.steps[name] + 1, **rates)
            self.steps[name] += updates

    def _update_in_one_pass(
        self,
        groups: dict[ParamGroup, list[str]],
        grads: dict[str, Tensor],
        clipped_norms: Tensor,  # for each gradient, the norm that clipping holds down
        values: StepValues,
        updates: Tensor,
        ema: Network,
    ) -> None:
        order = [*grads, *(name for name in self.mean if name not in grads)]  # a frozen weight equals its EMA
        owners, steps = [group for group, names in groups.items() for _ in names], [self.steps[name] for name in grads]
        copies = [copy for network in (self.network, ema) if (copy := WorkingCopy.of(network))]
        state: list[Any] = [self.parameters, self.mean, self.square, dict(ema.named_parameters())]
        clip = self.config.clip
        foreach_add_(steps, updates.float(), alpha=1)
        adamw_ema(
            *([local(part[name]) for name in order] for part in state),
            *([[copy.copies[name] for name in order] for copy in copies] or ([], [])),
            [grad.contiguous() for grad in grads.values()],
            steps,
            [_learning_rate(group, values) for group in owners],
            [values.weight_decay if group.decays else 0.0 for group in owners],
            _clipping_divisor(clipped_norms, clip) if clip else torch.ones_like(clipped_norms),
            updates,
            list(self.config.betas),
            self.config.eps,
            1.0 - values.momentum,
        )
        for copy in copies:
            copy.mark_current()

    def _local_grad(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        # A weight that no loss reads, such as the mask token in distillation, is still decayed.
        return torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)

    def _norms(self, groups: dict[ParamGroup, list[str]], grads: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Of each whole gradient, in the order of `grads`, and of each module."""
        squares = torch.stack(foreach_norm(list(grads.values()))).square()
        all_reduce_over_shards(squares, next(iter(self.parameters.values())))
        modules = defaultdict(list)
        for group, part in zip(groups, squares.split([len(names) for names in groups.values()]), strict=True):
            modules[group.module].append(part)
        return squares.sqrt(), {module: torch.cat(parts).sum().sqrt() for module, parts in modules.items()}


def moment_names(config: OptimConfig, rule: Rule | None) -> list[str]:
    """What the optimizer keeps for each weight, in the weight's shape."""
    if rule:
        return [_OF_A_RULE + name for name in rule.rule.state_names]
    return ["mean", "square"] if config.name == "adamw" else ["mean"]


def _learning_rate(group: ParamGroup, values: StepValues) -> float:
    if group.learns_early and values.backbone_frozen:
        return values.lr
    return 0.0 if group.is_last_layer and values.prototypes_frozen else values.lr * group.lr_scale


def _clipping_divisor(norm: Tensor, largest: float) -> Tensor:
    return ((norm + 1e-6) / largest).clamp_min(1)
