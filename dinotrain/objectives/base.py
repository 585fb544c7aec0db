"""The interface through which the training step uses an objective, and the loss terms that all objectives share."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch
from dinotrain.models.modified import HEAD_PREFIX
from dinotrain.models.network import Network, Outputs
from dinotrain.objectives import losses
from dinotrain.objectives.diagnostics import feature_rank
from dinotrain.objectives.group_losses import LossInputs, built_in_losses, collect_loss_inputs, plugin_losses
from dinotrain.objectives.neighbours import Memory
from dinotrain.objectives.terms import LossTerms
from dinotrain.optim.schedules import StepValues

Target = TypeVar("Target")  # the form in which an objective keeps the targets of one head
TeacherOutputs = Iterable[tuple[MicroBatch, Outputs]]  # each micro-batch, with the teacher's outputs for it


@dataclass(frozen=True)
class MicroBatchTargets(Generic[Target]):
    """What the student must predict for one micro-batch."""

    cls: Target
    patches: Target | None  # None if the method masks no patches
    teacher_cls: Tensor  # [2 * B, D]: the teacher's CLS features, for plug-in losses and the diagnostics


@dataclass(frozen=True)
class StepTargets:
    """What the teacher makes of this rank's micro-batches of one step."""

    per_micro_batch: deque[MicroBatchTargets[Any]]  # the step pops them, so that each is freed after its use
    next_centres: dict[str, Tensor] = field(default_factory=dict)  # by head; they count only if the update is applied
    diagnostics: dict[str, Tensor] = field(default_factory=dict)


class Objective(ABC, Generic[Target]):
    """A subclass defines the targets and the losses on CLS tokens and patches. The other terms work with any.

    The objective also holds what its losses keep between steps: the centres, the Gram teacher and the memory.
    """

    def __init__(self, config: Config, has_frozen_teacher: bool) -> None:
        self.config = config
        self.centres: dict[str, Tensor] = {}  # by head; only centering has any
        self.gram_teacher: Network | None = None  # `TrainState` builds it when the Gram term begins
        self.memory: Memory | None = None  # `TrainState` builds it for the neighbour term

        # In distillation the student sees every patch, and the masks only choose which patches the loss reads.
        self._masks_student = config.model.mask_token and not has_frozen_teacher
        group_losses = built_in_losses(config) + plugin_losses(config)
        self._koleo = next((loss for loss in group_losses if loss.metric == "koleo"), None)
        self._extra_losses = [loss for loss in group_losses if loss is not self._koleo]
        self._requested_inputs: set[str] = set()
        for loss in group_losses:
            self._requested_inputs.update(loss.inputs)

    def teacher_patch_indices(self, batch: MicroBatch) -> Tensor | None:
        """The patches that go through the teacher's head, as positions among all patches of the global crops."""
        return batch.masks.patch_indices if batch.masks else None

    def make_targets(
        self, teacher_outputs: TeacherOutputs, schedule: StepValues, with_diagnostics: bool
    ) -> StepTargets:
        targets = self._make_targets(teacher_outputs, schedule, with_diagnostics)
        if with_diagnostics:
            features = [batch_targets.teacher_cls for batch_targets in targets.per_micro_batch]
            targets.diagnostics["feature_rank"] = feature_rank(*features)
        return targets

    @abstractmethod
    def _make_targets(
        self, teacher_outputs: TeacherOutputs, schedule: StepValues, with_diagnostics: bool
    ) -> StepTargets: ...

    def run_student(self, student: Network, batch: MicroBatch, schedule: StepValues) -> Outputs:
        """The student's forward pass, which returns the features of unmasked patches only if a loss reads them."""
        has_gram_term = self.active_gram_teacher(schedule) is not None
        return student(
            batch.global_crops,
            batch.masks.patch_indices if batch.masks else None,
            batch.local_crops,
            masks=self._student_mask(batch),
            randomness=batch.randomness,
            all_patches=has_gram_term or "patches" in self._requested_inputs,
            only_heads_learn=schedule.backbone_frozen and not self.config.adapt.patch_embed,
        )

    @abstractmethod
    def cls_loss(self, student: Outputs, targets: MicroBatchTargets[Target], schedule: StepValues) -> LossTerms:
        """The term on the CLS tokens, weighted by `loss.dino_weight`."""

    @abstractmethod
    def patch_loss(self, student: Outputs, targets: MicroBatchTargets[Target], batch: MicroBatch) -> LossTerms:
        """The term on the masked patches, weighted by `loss.ibot_weight`."""

    def gram_loss(self, student: Outputs, batch: MicroBatch, schedule: StepValues) -> LossTerms:
        gram_teacher = self.active_gram_teacher(schedule)
        if gram_teacher is None:
            return LossTerms()
        assert batch.gram_crops is not None
        with torch.no_grad():
            anchor = gram_teacher.features(batch.gram_crops).patches
        gram = losses.gram_loss(student.features.patches, anchor, self.config.gram.reduction)
        return LossTerms.single("gram", gram, schedule.gram_weight)

    def neighbour_loss(self, student: Outputs, batch: MicroBatch) -> LossTerms:
        if self.memory is None:
            return LossTerms()
        assert batch.indices is not None
        loss = self.memory.loss(student.features.cls, batch.indices)
        return LossTerms.single("neighbours", loss, self.config.neighbours.weight)

    def features_for_group_losses(
        self, student: Outputs, targets: MicroBatchTargets[Target], batch: MicroBatch
    ) -> LossInputs:
        """What `koleo_loss` and `extra_losses` need of one micro-batch."""
        mask = self._student_mask(batch)
        return collect_loss_inputs(self._requested_inputs, batch, student, mask, targets.teacher_cls, self.config)

    def koleo_loss(self, micro_batches: Sequence[LossInputs], schedule: StepValues) -> LossTerms:
        if self._koleo is None:
            return LossTerms()
        return self._koleo.weighted_mean(micro_batches, schedule)

    def extra_losses(self, micro_batches: Sequence[LossInputs], student: Network, schedule: StepValues) -> LossTerms:
        """The kernel density term, SIGReg and the plug-ins' losses, whose heads are part of `student`."""
        terms = LossTerms()
        for loss in self._extra_losses:
            head = getattr(student, HEAD_PREFIX + loss.plugin.name, None)
            terms += loss.weighted_mean(micro_batches, schedule, head)
        return terms

    def update_centres(self, next_centres: dict[str, Tensor], was_applied: Tensor) -> None:
        for head, centre in next_centres.items():
            self.centres[head].copy_(centre.where(was_applied, self.centres[head]))

    def update_memory(self, was_applied: Tensor) -> None:
        if self.memory is not None:
            self.memory.update(was_applied)

    def active_gram_teacher(self, schedule: StepValues) -> Network | None:
        """The Gram teacher, if this step has a Gram term."""
        return self.gram_teacher if schedule.gram_weight else None

    def _student_mask(self, batch: MicroBatch) -> Tensor | None:
        """The patches [2 * B, P] that the student sees as the mask token."""
        return batch.masks.mask if batch.masks and self._masks_student else None
