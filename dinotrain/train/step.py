"""One step of DINO, iBOT, DINOv2 or DINOv3. It never waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dinotrain.data.batches import MicroBatch
from dinotrain.kernels.prototypes import Targets
from dinotrain.models.network import Outputs
from dinotrain.objectives.targets import TeacherRows, centering_bias, moved_centre, sinkhorn_bias, teacher_rows
from dinotrain.objectives.terms import dino_loss, gram_loss, ibot_loss, koleo_loss
from dinotrain.optim.ema import copy_weights, update_average
from dinotrain.optim.schedules import StepValues
from dinotrain.train.learner import Learner
from dinotrain.train.sharding import prepare_micro_batch, release

Scalars = dict[str, Tensor]  # on the device
TargetsByHead = dict[str, Targets]


def train_step(learner: Learner, batches: Sequence[MicroBatch], now: StepValues) -> Scalars:
    """Returns the loss terms, averaged over this rank's micro-batches, and the gradient norms."""
    targets = teacher_targets(learner, batches, now)
    terms = accumulate_gradients(learner, batches, targets, now)
    return terms | apply_gradients(learner, now)


@torch.no_grad()
def teacher_targets(learner: Learner, batches: Sequence[MicroBatch], now: StepValues) -> list[TargetsByHead]:
    """Each micro-batch's targets, balanced over the whole batch of all ranks. Moves the centres."""
    loss = learner.config.loss
    prototypes: dict[str, Tensor] = {}
    passes = [_teacher_pass(learner, batch, prototypes) for batch in batches]
    release(learner.teacher)
    targets: list[TargetsByHead] = [{} for _ in batches]
    for head in prototypes:
        rows = [one[head] for one in passes]
        temperature = rows[0].mean_code.new_full((), now.temperature if head == "cls" else now.patch_temperature)
        if loss.targets == "sinkhorn":
            bias = sinkhorn_bias(rows, temperature, loss.sinkhorn_rounds, learner.compute.chunking)
        else:
            centre = learner.centres[head]
            bias = centering_bias(centre, temperature)
            centre.copy_(moved_centre(centre, rows, loss.centre_momentum))
        for own, part in zip(targets, rows, strict=True):
            own[head] = Targets(part.logits, temperature, bias)
    return targets


def accumulate_gradients(
    learner: Learner, batches: Sequence[MicroBatch], targets: list[TargetsByHead], now: StepValues
) -> Scalars:
    """Empties `targets` as it goes, so that kept teacher logits are freed before each backward pass."""
    means: Scalars = {}
    for batch in batches:
        prepare_micro_batch(learner.student, learner.keeps_weights, is_last=len(targets) == 1)
        terms = student_terms(learner, batch, targets.pop(0), now)
        (terms["loss"] / len(batches)).backward()
        means = {name: means.get(name, 0) + term.detach() / len(batches) for name, term in terms.items()}
    if learner.gram_teacher and now.gram_weight:
        release(learner.gram_teacher)
    return means


def student_terms(learner: Learner, batch: MicroBatch, targets: TargetsByHead, now: StepValues) -> Scalars:
    """The unweighted terms of one micro-batch, and `loss`, their weighted sum."""
    config, chunking, masks = learner.config.loss, learner.compute.chunking, batch.masks
    picks = masks.picks if masks else None
    hidden = masks.hidden if masks and not learner.distils else None  # in distillation masks only choose positions
    gram_teacher = learner.gram_teacher if now.gram_weight else None
    student: Outputs = learner.student(
        batch.global_crops, picks, batch.local_crops, hidden, batch.noise, all_patches=gram_teacher is not None
    )

    terms = dino_loss(*student.cls, targets["cls"], config.student_temperature, now.local_weight, chunking)
    loss = config.dino_weight * terms["dino"]
    if masks and student.patches:
        terms["ibot"] = ibot_loss(
            *student.patches, targets["patch"], config.student_temperature, masks.weights, chunking
        )
        loss = loss + config.ibot_weight * terms["ibot"]
    if config.koleo_weight:
        terms["koleo"] = koleo_loss(student.features.cls[: len(batch.global_crops)].unflatten(0, (2, -1)))
        loss = loss + 2 * config.koleo_weight * terms["koleo"]  # the weight is for each of the two views
    if gram_teacher:
        assert batch.gram_crops is not None
        with torch.no_grad():
            anchor = gram_teacher.features(batch.gram_crops).patches
        terms["gram"] = gram_loss(student.features.patches, anchor)
        loss = loss + now.gram_weight * terms["gram"]
    return {"loss": loss, **terms}


def apply_gradients(learner: Learner, now: StepValues) -> Scalars:
    norms = learner.optimizer.step(now)
    update_average(learner.ema, learner.student, now.momentum)
    if learner.gram_teacher and now.refreshes_gram:
        copy_weights(learner.gram_teacher.backbone, learner.ema.backbone)
    return {f"grad_norm_{module}": norm for module, norm in norms.items()}


def _teacher_pass(learner: Learner, batch: MicroBatch, prototypes: dict[str, Tensor]) -> dict[str, TeacherRows]:
    """Keeps only the bottleneck vectors. The first pass fills `prototypes`, which all micro-batches then share."""
    loss, masks = learner.config.loss, batch.masks
    picks = masks.picks if masks else None
    centre_follows_all = loss.targets == "centering" and loss.centre_patches == "all"
    if masks and centre_follows_all:
        picks = torch.arange(masks.hidden.numel(), device=masks.picks.device)
    teacher: Outputs = learner.teacher(batch.global_crops, picks)

    views = teacher.cls.codes.unflatten(0, (2, -1))
    rows = {"cls": teacher_rows(views, prototypes.setdefault("cls", teacher.cls.prototypes))}
    if masks and teacher.patches:
        codes, shared = teacher.patches.codes, prototypes.setdefault("patch", teacher.patches.prototypes)
        masked, followed = (codes[masks.picks], codes) if centre_follows_all else (codes, None)
        rows["patch"] = teacher_rows(masked[None], shared, masks.weights > 0, followed)
    return rows
