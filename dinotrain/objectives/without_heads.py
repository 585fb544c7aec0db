"""The objective of `heads.cls.last_layer=none`: there is no head and no teacher, so the neighbour loss teaches."""

from collections import deque

from dinotrain.data.batches import MicroBatch
from dinotrain.models.network import Outputs
from dinotrain.objectives.base import MicroBatchTargets, Objective, StepTargets, TeacherOutputs
from dinotrain.objectives.terms import LossTerms
from dinotrain.optim.schedules import StepValues


class WithoutHeads(Objective[None]):
    def cls_loss(self, student: Outputs, targets: MicroBatchTargets[None], schedule: StepValues) -> LossTerms:
        return LossTerms()

    def patch_loss(self, student: Outputs, targets: MicroBatchTargets[None], batch: MicroBatch) -> LossTerms:
        return LossTerms()

    def _make_targets(
        self, teacher_outputs: TeacherOutputs, schedule: StepValues, with_diagnostics: bool
    ) -> StepTargets:
        return StepTargets(deque(MicroBatchTargets(None, None, outputs.features.cls) for _, outputs in teacher_outputs))
