"""One step of DINO, iBOT, DINOv2 or DINOv3. It never waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dinotrain.data.batches import MicroBatch
from dinotrain.kernels.prototypes import Targets
from dinotrain.objectives.targets import TeacherRows, centering_bias, moved_centre, sinkhorn_bias, teacher_rows
from dinotrain.objectives.terms import dino_loss, gram_loss, ibot_loss, koleo_loss
from dinotrain.optim.ema import copy_weights, update_average
from dinotrain.optim.schedules import StepValues
from dinotrain.train.learner import Learner
from dinotrain.train.sharding import reduce_across_replicas, release


def train_step(learner: Learner, batches: Sequence[MicroBatch], now: StepValues) -> dict[str, Tensor]:
    """Returns scalars on the device: the loss terms over this rank's micro-batches, and the gradient norms."""
    terms = accumulate_gradients(learner, batches, now)
    return terms | apply_gradients(learner, now)


def accumulate_gradients(learner: Learner, batches: Sequence[MicroBatch], now: StepValues) -> dict[str, Tensor]:
    targets = teacher_targets(learner, batches, now)
    means: dict[str, Tensor] = {}
    for number, batch in enumerate(batches, start=1):
        reduce_across_replicas(learner.student, now=number == len(batches))
        terms = student_terms(learner, batch, targets.pop(0), now)  # popped, so that kept logits go before backward
        (terms["loss"] / len(batches)).backward()
        means = {name: means.get(name, 0) + term.detach() / len(batches) for name, term in terms.items()}
    if learner.gram_teacher and now.gram_weight:
        release(learner.gram_teacher)
    return means


def apply_gradients(learner: Learner, now: StepValues) -> dict[str, Tensor]:
    norms = learner.optimizer.step(now)
    update_average(learner.ema, learner.student, now.momentum)
    if learner.gram_teacher and now.refreshes_gram:
        copy_weights(learner.gram_teacher.backbone, learner.ema.backbone)
    return {f"grad_norm_{module}": norm for module, norm in norms.items()}


@torch.no_grad()
def teacher_targets(learner: Learner, batches: Sequence[MicroBatch], now: StepValues) -> list[dict[str, Targets]]:
    """Each micro-batch's targets by head, balanced over the whole batch of all ranks. Moves the centres."""
    loss = learner.config.loss
    passes = [_teacher_pass(learner, batch) for batch in batches[:1]]
    passes += [_teacher_pass(learner, batch, passes[0]) for batch in batches[1:]]
    release(learner.teacher)
    targets: list[dict[str, Targets]] = [{} for _ in batches]
    for head in passes[0]:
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


def student_terms(
    learner: Learner, batch: MicroBatch, targets: dict[str, Targets], now: StepValues
) -> dict[str, Tensor]:
    """The unweighted terms of one micro-batch, and `loss`, their weighted sum."""
    config, chunking, masks = learner.config.loss, learner.compute.chunking, batch.masks
    picks = masks.picks if masks else None
    hidden = masks.hidden if masks and not learner.distils else None  # in distillation masks only choose positions
    student = learner.student(batch.global_crops, picks, batch.local_crops, hidden, batch.noise)

    terms = dino_loss(*student.cls, targets["cls"], config.student_temperature, now.local_weight, chunking)
    loss = config.dino_weight * terms["dino"]
    if masks:
        terms["ibot"] = ibot_loss(
            *student.patches, targets["patch"], config.student_temperature, masks.weights, chunking
        )
        loss = loss + config.ibot_weight * terms["ibot"]
    if config.koleo_weight:
        terms["koleo"] = koleo_loss(student.features.cls[: len(batch.global_crops)].unflatten(0, (2, -1)))
        loss = loss + 2 * config.koleo_weight * terms["koleo"]  # the weight is for each of the two views
    if learner.gram_teacher and now.gram_weight:
        assert batch.gram_crops is not None
        with torch.no_grad():
            anchor = learner.gram_teacher.features(batch.gram_crops).patches
        terms["gram"] = gram_loss(student.features.patches, anchor)
        loss = loss + now.gram_weight * terms["gram"]
    return {"loss": loss, **terms}


def _teacher_pass(
    learner: Learner, batch: MicroBatch, first: dict[str, TeacherRows] | None = None
) -> dict[str, TeacherRows]:
    """Keeps only bottleneck vectors. Later micro-batches share the prototypes of the `first`."""
    masks = batch.masks
    picks = masks.picks if masks else None
    follows_all = learner.config.loss.targets == "centering" and learner.config.loss.centre_patches == "all"
    if masks and follows_all:
        picks = torch.arange(masks.hidden.numel(), device=masks.picks.device)
    teacher = learner.teacher(batch.global_crops, picks)

    cls_prototypes = first["cls"].logits.prototypes if first else teacher.cls.prototypes
    rows = {"cls": teacher_rows(teacher.cls.codes.unflatten(0, (2, -1)), cls_prototypes)}
    if masks:
        codes, prototypes = (
            teacher.patches.codes,
            first["patch"].logits.prototypes if first else teacher.patches.prototypes,
        )
        masked = codes[masks.picks] if follows_all else codes
        rows["patch"] = teacher_rows(masked[None], prototypes, masks.weights > 0, codes if follows_all else None)
    return rows
