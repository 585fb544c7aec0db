"""Applies gradients to weights: by PyTorch's fused AdamW or SGD, by a plug-in's rule, or by our AdamW kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.distributed.dtensors import local
from dinotrain.kernels.adamw import adamw_ema
from dinotrain.models.network import Network
from dinotrain.optim.gradients import Gradients
from dinotrain.optim.groups import ParamGroup
from dinotrain.optim.mixed_precision import Bf16Weights
from dinotrain.optim.rules import Rule
from dinotrain.optim.schedules import StepValues
from dinotrain.utils.torch_internals import foreach_add_, foreach_div_

_PLUGIN_PREFIX = "ext_"  # of the moments of a plug-in's rule, in a checkpoint


def moment_names(config: OptimConfig, rule: Rule | None) -> list[str]:
    """The tensors that the optimizer keeps for each weight, in the weight's shape."""
    if rule:
        return [_PLUGIN_PREFIX + name for name in rule.state_names]
    return ["mean", "square"] if config.name == "adamw" else ["mean"]


class Updater:
    """Holds the moments and step counts. An update changes nothing unless the boolean tensor `applies` is true."""

    def __init__(self, parameters: dict[str, Tensor], config: OptimConfig, rule: Rule | None) -> None:
        self.parameters = parameters
        self.config = config
        self.rule = rule

        trainable = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        self.moments: dict[str, dict[str, Tensor]] = {}  # by the moment's name, then by the parameter's
        for moment in moment_names(config, rule):
            self.moments[moment] = {name: torch.zeros_like(weight) for name, weight in trainable.items()}
        self.steps: dict[str, Tensor] = {}
        if config.name != "sgd":
            self.steps = {name: torch.zeros((), device=weight.device) for name, weight in trainable.items()}

    def state(self) -> dict[str, Tensor]:
        state = {}
        for prefix, tensors in {**self.moments, "steps": self.steps}.items():
            for name, tensor in tensors.items():
                state[f"{prefix}.{name}"] = tensor
        return state

    def update(self, gradients: Gradients, schedule: StepValues, applies: Tensor) -> None:
        """Clip the gradients and update the weights, group by group."""
        skips = (~applies).float()
        gradients.clip_tensors(self.config)
        divisors = gradients.module_divisors(self.config)
        for group, names in gradients.groups.items():
            grads = [gradients.shards[name] for name in names]
            divisor = divisors.get(group.module)
            if self.rule is None:
                self._update_by_torch(group, names, grads, divisor, schedule, skips)
            else:
                if divisor is not None:
                    foreach_div_(grads, divisor)
                self._update_by_rule(self.rule, group, names, schedule, applies)

    def update_with_ema_kernel(
        self, gradients: Gradients, schedule: StepValues, applies: Tensor, network: Network, ema: Network
    ) -> None:
        """Clip, apply AdamW, move the EMA and write any bf16 weights, all in one pass over the memory."""
        # Weights that rest in this step come last, and only their EMA moves. Weights that never learn equal their EMA.
        resting = [name for name in self.moments["mean"] if name not in gradients.shards]
        names = [*gradients.shards, *resting]

        learning_rates = []
        weight_decays = []
        for group, group_names in gradients.groups.items():
            learning_rates += [group.learning_rate(schedule)] * len(group_names)
            weight_decays += [group.weight_decay(schedule)] * len(group_names)

        student_bf16 = Bf16Weights.of(network)
        ema_bf16 = Bf16Weights.of(ema)
        divisors = gradients.tensor_divisors(self.config)
        steps = [self.steps[name] for name in gradients.shards]
        foreach_add_(steps, applies.float(), alpha=1)
        adamw_ema(
            _shards(self.parameters, names),
            _shards(self.moments["mean"], names),
            _shards(self.moments["square"], names),
            _shards(dict(ema.named_parameters()), names),
            [student_bf16.copies[name] for name in names] if student_bf16 else [],
            [ema_bf16.copies[name] for name in names] if ema_bf16 else [],
            [grad.contiguous() for grad in gradients.shards.values()],
            steps,
            learning_rates,
            weight_decays,
            divisors,
            applies,
            list(self.config.betas),
            self.config.eps,
            1.0 - schedule.momentum,
        )
        for bf16_weights in (student_bf16, ema_bf16):
            if bf16_weights:
                bf16_weights.mark_current()

    def _update_by_torch(
        self,
        group: ParamGroup,
        names: list[str],
        grads: list[Tensor],
        divisor: Tensor | None,
        schedule: StepValues,
        skips: Tensor,
    ) -> None:
        weights = _shards(self.parameters, names)
        means = _shards(self.moments["mean"], names)
        beta1, beta2 = self.config.betas
        options: dict[str, Any] = {
            "fused": True,
            # These two are meant for loss scaling. Here they clip and skip within the update, with no extra pass.
            "grad_scale": divisor,
            "found_inf": skips,
            "lr": group.learning_rate(schedule),
            "weight_decay": group.weight_decay(schedule),
            "maximize": False,
        }
        if self.config.name == "sgd":
            sgd(weights, grads, list(means), momentum=beta1, dampening=0.0, nesterov=False, **options)
        else:
            squares = _shards(self.moments["square"], names)
            steps = [self.steps[name] for name in names]
            options |= {"beta1": beta1, "beta2": beta2, "eps": self.config.eps, "amsgrad": False}
            adamw(weights, grads, means, squares, [], steps, **options)

    def _update_by_rule(
        self, rule: Rule, group: ParamGroup, names: list[str], schedule: StepValues, applies: Tensor
    ) -> None:
        for name in names:
            state = {moment.removeprefix(_PLUGIN_PREFIX): tensors[name] for moment, tensors in self.moments.items()}
            rule.update(
                self.parameters[name],
                state,
                applies,
                name=name,
                step=self.steps[name] + 1,
                lr=group.learning_rate(schedule),
                weight_decay=group.weight_decay(schedule),
            )
            self.steps[name] += applies


def _shards(tensors: Mapping[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    return [local(tensors[name]) for name in names]
