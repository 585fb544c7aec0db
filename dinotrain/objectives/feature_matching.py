"""The objective of `distill.loss=features`: linear maps of the student's tokens predict a frozen teacher's features."""

from collections import deque

from torch import Tensor

from dinotrain.data.batches import MicroBatch
from dinotrain.models.network import Outputs
from dinotrain.objectives.base import MicroBatchTargets, Objective, StepTargets, TeacherOutputs
from dinotrain.objectives.losses import matching_loss
from dinotrain.objectives.terms import LossTerms
from dinotrain.optim.schedules import StepValues


class FeatureMatching(Objective[Tensor]):
    """The heads are linear and have no prototypes, so a head's `bottleneck` holds features of the teacher's width."""

    def cls_loss(self, student: Outputs, targets: MicroBatchTargets[Tensor], schedule: StepValues) -> LossTerms:
        error = matching_loss(student.cls.bottleneck, targets.cls)
        return LossTerms.single("match_cls", error, self.config.loss.dino_weight)

    def patch_loss(self, student: Outputs, targets: MicroBatchTargets[Tensor], batch: MicroBatch) -> LossTerms:
        if batch.masks is None or student.patches is None or targets.patches is None:
            return LossTerms()
        error = matching_loss(student.patches.bottleneck, targets.patches, batch.masks.weights)
        return LossTerms.single("match_patches", error, self.config.loss.ibot_weight)

    def _make_targets(
        self, teacher_outputs: TeacherOutputs, schedule: StepValues, with_diagnostics: bool
    ) -> StepTargets:
        targets: deque[MicroBatchTargets[Tensor]] = deque()
        for _, outputs in teacher_outputs:
            patches = outputs.patches.bottleneck if outputs.patches else None
            targets.append(MicroBatchTargets(outputs.cls.bottleneck, patches, outputs.features.cls))
        return StepTargets(targets)
