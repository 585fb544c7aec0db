"""One step of DINO, iBOT, DINOv2 or DINOv3. It never waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.data.batches import MicroBatch
from dinotrain.distributed import rank_count, sum_over_ranks
from dinotrain.kernels.prototypes import Targets
from dinotrain.models.network import Outputs
from dinotrain.objectives.signs import feature_rank, target_signs
from dinotrain.objectives.targets import TeacherRows, centering_bias, moved_centre, sinkhorn_bias, teacher_rows
from dinotrain.objectives.terms import dino_loss, gram_loss, ibot_loss, koleo_loss
from dinotrain.optim.ema import update_average
from dinotrain.optim.schedules import StepValues
from dinotrain.train.learner import Learner
from dinotrain.train.sharding import prepare_micro_batch, release

Scalars = dict[str, Tensor]  # on the device
TargetsByHead = dict[str, Targets]


class Lesson(NamedTuple):
    """What the teacher makes of a step's batch."""

    targets: list[TargetsByHead]  # for each micro-batch
    centres: dict[str, Tensor]  # where they will move to
    signs: Scalars


def train_step(learner: Learner, batches: Sequence[MicroBatch], now: StepValues, with_signs: bool = False) -> Scalars:
    """Returns the loss terms, the gradient norms and `skipped`, all the same on every rank."""
    lesson = teach(learner, batches, now, with_signs)
    terms = accumulate_gradients(learner, batches, lesson.targets, now)
    return terms | apply_gradients(learner, terms["loss"], lesson.centres, now) | lesson.signs


@torch.no_grad()
def teach(learner: Learner, batches: Sequence[MicroBatch], now: StepValues, with_signs: bool = False) -> Lesson:
    """Each micro-batch's targets, balanced over the whole batch of all ranks."""
    loss, chunking = learner.config.loss, learner.compute.chunking
    prototypes: dict[str, Tensor] = {}
    passes, features = zip(*(_teacher_pass(learner, batch, prototypes) for batch in batches), strict=True)
    release(learner.teacher)
    lesson = Lesson([{} for _ in batches], {}, {})
    for head in prototypes:
        rows = [one[head] for one in passes]
        temperature = rows[0].mean_code.new_full((), now.temperature if head == "cls" else now.patch_temperature)
        if loss.targets == "sinkhorn":
            bias = sinkhorn_bias(rows, temperature, loss.sinkhorn_rounds, chunking)
        else:
            bias = centering_bias(learner.centres[head], temperature)
            lesson.centres[head] = moved_centre(learner.centres[head], rows, loss.centre_momentum)
        for own, part in zip(lesson.targets, rows, strict=True):
            own[head] = Targets(part.logits, temperature, bias)
        if with_signs:
            signs = target_signs(rows, temperature, bias, chunking)
            lesson.signs.update({f"{name}_{head}": sign for name, sign in signs.items()})
    if with_signs:
        lesson.signs["feature_rank"] = feature_rank(torch.cat(features))
    return lesson


def accumulate_gradients(
    learner: Learner, batches: Sequence[MicroBatch], targets: list[TargetsByHead], now: StepValues
) -> Scalars:
    """Returns the terms' means over all ranks. Empties `targets` as it goes, to free kept teacher logits early."""
    means: Scalars = {}
    for batch in batches:
        prepare_micro_batch(learner.student, learner.keeps_weights, is_last=len(targets) == 1)
        terms = student_terms(learner, batch, targets.pop(0), now)
        (terms["loss"] / len(batches)).backward()
        means = {name: means.get(name, 0) + term.detach() / len(batches) for name, term in terms.items()}
    if learner.gram_teacher and now.gram_weight:
        release(learner.gram_teacher)
    return dict(zip(means, sum_over_ranks(torch.stack(list(means.values()))) / rank_count(), strict=True))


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


def apply_gradients(learner: Learner, loss: Tensor, centres: dict[str, Tensor], now: StepValues) -> Scalars:
    """If the loss, a centre or a gradient is not finite, no weight, moment, teacher or centre changes on any rank."""
    is_sound = torch.cat([loss[None], *centres.values()]).isfinite().all()
    norms, updated = learner.optimizer.step(now, is_sound)
    update_average(learner.ema, learner.student, updated * (1.0 - now.momentum))
    for head, centre in centres.items():
        learner.centres[head].copy_(centre.where(updated, learner.centres[head]))
    if learner.gram_teacher and now.refreshes_gram:
        update_average(learner.gram_teacher.backbone, learner.ema.backbone, updated.float())
    return {f"grad_norm_{module}": norm for module, norm in norms.items()} | {"skipped": (~updated).float()}


def _teacher_pass(
    learner: Learner, batch: MicroBatch, prototypes: dict[str, Tensor]
) -> tuple[dict[str, TeacherRows], Tensor]:
    """Keeps only bottleneck vectors and CLS tokens. The first pass fills `prototypes`, which all then share."""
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
    return rows, teacher.features.cls
