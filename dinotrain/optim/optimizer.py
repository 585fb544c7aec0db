"""The optimizer's step: choose the weights that learn, check their gradients, and update them and the EMA.

Each rank works on its own shards. Whether an update is applied is a boolean tensor, so nothing waits for the device.
"""

import torch
from torch import Tensor

from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.models.network import Network
from dinotrain.optim.ema import update_ema
from dinotrain.optim.gradients import collect_gradients
from dinotrain.optim.groups import ParamGroup, param_groups
from dinotrain.optim.rules import Rule
from dinotrain.optim.schedules import StepValues
from dinotrain.optim.updates import Updater


class Optimizer:
    """AdamW, SGD or a plug-in's `rule`, with gradient clipping.

    With `early_stem`, the patch embedding learns while the rest of the backbone is frozen.
    """

    def __init__(
        self,
        network: Network,
        config: OptimConfig,
        use_adamw_kernel: bool = False,
        rule: Rule | None = None,
        early_stem: bool = False,
    ) -> None:
        self.network = network
        self.config = config
        self.use_adamw_kernel = use_adamw_kernel
        self.parameters: dict[str, Tensor] = dict(network.named_parameters())
        self.groups = param_groups(network, config, early_stem)
        self._updater = Updater(self.parameters, config, rule)

    def state(self) -> dict[str, Tensor]:
        """The moments and step counts. They exist from the start, so a checkpoint always has the same keys."""
        return self._updater.state()

    @torch.no_grad()
    def step(
        self, schedule: StepValues, is_finite: Tensor, ema: Network | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Clip, update and move `ema`, but only if `is_finite` holds and all gradients are finite. Clear the gradients.

        Returns each module's gradient norm before clipping, and whether the update was applied.
        """
        gradients = collect_gradients(self.parameters, self._learning_groups(schedule))
        applies = is_finite & gradients.are_finite()
        if self.use_adamw_kernel and ema is not None:
            self._updater.update_with_ema_kernel(gradients, schedule, applies, self.network, ema)
        else:
            self._updater.update(gradients, schedule, applies)
            if ema is not None:
                update_ema(ema, self.network, applies * (1.0 - schedule.momentum))
        for parameter in self.parameters.values():
            parameter.grad = None
        return gradients.module_norms, applies

    def _learning_groups(self, schedule: StepValues) -> dict[ParamGroup, list[str]]:
        """The names of the parameters that this step updates, by group."""
        groups = {}
        for group, names in self.groups.items():
            trainable = [name for name in names if self.parameters[name].requires_grad]
            if trainable and not self._is_frozen(group, schedule):
                groups[group] = trainable
        return groups

    def _is_frozen(self, group: ParamGroup, schedule: StepValues) -> bool:
        if group.is_last_layer and schedule.prototypes_frozen and self.config.freeze_mode == "drop_grad":
            return True
        return group.module == "backbone" and schedule.backbone_frozen and not group.learns_early
