"""The objective of DINO, iBOT, DINOv2 and DINOv3: the student predicts the teacher's distribution over prototypes."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch
from dinotrain.kernels.prototypes import Chunking, Targets
from dinotrain.models.network import Outputs
from dinotrain.objectives.base import MicroBatchTargets, Objective, StepTargets, TeacherOutputs
from dinotrain.objectives.diagnostics import target_diagnostics
from dinotrain.objectives.losses import dino_loss, ibot_loss
from dinotrain.objectives.targets import TeacherRows, centering_bias, next_centre, sinkhorn_bias, teacher_rows
from dinotrain.objectives.terms import LossTerms
from dinotrain.optim.schedules import StepValues


class SelfDistillation(Objective[Targets]):
    """The teacher is the EMA or a frozen network. Dictionaries by head have the keys "cls" and "patch"."""

    def __init__(self, config: Config, has_frozen_teacher: bool, chunking: Chunking, device: torch.device) -> None:
        super().__init__(config, has_frozen_teacher)
        self.chunking = chunking
        self._uses_centering = config.loss.targets == "centering"
        self._centres_on_all_patches = self._uses_centering and config.loss.centre_patches == "all"
        if self._uses_centering:
            self.centres["cls"] = torch.zeros(config.heads.cls.prototypes, device=device)
            if config.heads.for_patches:
                self.centres["patch"] = torch.zeros(config.heads.for_patches.prototypes, device=device)

    def teacher_patch_indices(self, batch: MicroBatch) -> Tensor | None:
        if batch.masks and self._centres_on_all_patches:
            return torch.arange(batch.masks.mask.numel(), device=batch.masks.patch_indices.device)
        return super().teacher_patch_indices(batch)

    def cls_loss(self, student: Outputs, targets: MicroBatchTargets[Targets], schedule: StepValues) -> LossTerms:
        settings = self.config.loss
        values = dino_loss(
            student.cls.bottleneck,
            student.cls.prototypes,
            targets.cls,
            settings.student_temperature,
            schedule.local_weight,
            self.chunking,
        )
        return LossTerms(weighted=(settings.dino_weight * values["dino"],), unweighted=values)

    def patch_loss(self, student: Outputs, targets: MicroBatchTargets[Targets], batch: MicroBatch) -> LossTerms:
        if batch.masks is None or student.patches is None:
            return LossTerms()
        assert targets.patches is not None
        settings = self.config.loss
        ibot = ibot_loss(
            student.patches.bottleneck,
            student.patches.prototypes,
            targets.patches,
            settings.student_temperature,
            batch.masks.weights,
            self.chunking,
        )
        return LossTerms.single("ibot", ibot, settings.ibot_weight)

    def _make_targets(
        self, teacher_outputs: TeacherOutputs, schedule: StepValues, with_diagnostics: bool
    ) -> StepTargets:
        rows_by_head: dict[str, list[TeacherRows]] = {}
        cls_features = []
        for batch, outputs in teacher_outputs:
            self._append_rows(rows_by_head, batch, outputs)
            cls_features.append(outputs.features.cls)
            del outputs  # frees its copy of the prototypes before the next forward pass

        temperatures = {"cls": schedule.temperature, "patch": schedule.patch_temperature}
        targets_by_head = {}
        next_centres = {}
        diagnostics = {}
        for head, rows in rows_by_head.items():
            temperature = rows[0].is_real.new_full((), temperatures[head], dtype=torch.float32)
            if self._uses_centering:
                bias = centering_bias(self.centres[head], temperature)
                next_centres[head] = next_centre(self.centres[head], rows, self.config.loss.centre_momentum)
            else:
                bias = sinkhorn_bias(rows, temperature, self.config.loss.sinkhorn_rounds, self.chunking)
            targets_by_head[head] = [Targets(batch_rows.logits, temperature, bias) for batch_rows in rows]
            if with_diagnostics:
                for name, value in target_diagnostics(rows, temperature, bias, self.chunking).items():
                    diagnostics[f"{name}_{head}"] = value
        return StepTargets(_by_micro_batch(targets_by_head, cls_features), next_centres, diagnostics)

    def _append_rows(self, rows_by_head: dict[str, list[TeacherRows]], batch: MicroBatch, teacher: Outputs) -> None:
        """Keep only the bottleneck vectors of one teacher pass. All passes share the first pass's prototypes."""
        cls_rows = rows_by_head.setdefault("cls", [])
        prototypes = cls_rows[0].logits.prototypes if cls_rows else teacher.cls.prototypes
        cls_rows.append(teacher_rows(teacher.cls.bottleneck.unflatten(0, (2, -1)), prototypes))
        if batch.masks is None or teacher.patches is None:
            return

        patch_rows = rows_by_head.setdefault("patch", [])
        prototypes = patch_rows[0].logits.prototypes if patch_rows else teacher.patches.prototypes
        if self._centres_on_all_patches:
            all_patches = teacher.patches.bottleneck
            masked_patches = all_patches[batch.masks.patch_indices]
        else:
            all_patches = None
            masked_patches = teacher.patches.bottleneck
        is_real = batch.masks.weights > 0
        patch_rows.append(teacher_rows(masked_patches[None], prototypes, is_real, all_patches))


def _by_micro_batch(
    targets_by_head: dict[str, list[Targets]], cls_features: Sequence[Tensor]
) -> deque[MicroBatchTargets[Targets]]:
    targets: deque[MicroBatchTargets[Targets]] = deque()
    for index, features in enumerate(cls_features):
        patches = targets_by_head["patch"][index] if "patch" in targets_by_head else None
        targets.append(MicroBatchTargets(targets_by_head["cls"][index], patches, features))
    return targets
