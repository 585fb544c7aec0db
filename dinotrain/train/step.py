"""One step of DINO, iBOT, DINOv2 or DINOv3. It never waits for the device.

DINO: on every crop, the student's CLS token predicts the teacher's centred targets for the other global crops.
iBOT: its masked patches also predict the teacher's targets for those patches, which the teacher sees unmasked.
DINOv2: Sinkhorn-Knopp may replace centering, and KoLeo spreads the CLS tokens out.
DINOv3: the Gram term holds the similarities between patches to those of an earlier teacher.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.config.schema import Config
from dinotrain.data.batches import MicroBatch
from dinotrain.distributed import rank_count, sum_over_ranks
from dinotrain.kernels.prototypes import Targets
from dinotrain.models.network import Outputs
from dinotrain.objectives.signs import feature_rank, target_signs
from dinotrain.objectives.targets import TeacherRows, centering_bias, moved_centre, sinkhorn_bias, teacher_rows
from dinotrain.objectives.terms import dino_loss, gram_loss, grouped_koleo_loss, ibot_loss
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


def train_step(
    learner: Learner,
    batches: Sequence[MicroBatch],
    now: StepValues,
    with_signs: bool = False,
    shared: Sequence[Outputs] = (),
) -> Scalars:
    """Returns the loss terms, the gradient norms and `skipped`, all the same on every rank.

    `shared` are the teacher's outputs, where it has made one pass for several students.
    """
    learner.freeze_statistics(now.backbone_frozen)
    lesson = teach(learner, batches, now, with_signs, shared)
    terms = accumulate_gradients(learner, batches, lesson.targets, now)
    return terms | apply_gradients(learner, terms["loss"], lesson.centres, now) | lesson.signs


@torch.no_grad()
def teach(
    learner: Learner,
    batches: Sequence[MicroBatch],
    now: StepValues,
    with_signs: bool = False,
    shared: Sequence[Outputs] = (),
) -> Lesson:
    """Each micro-batch's targets, balanced over the whole batch of all ranks."""
    loss, chunking = learner.config.loss, learner.compute.chunking
    prototypes: dict[str, Tensor] = {}
    passes, features = [], []
    for number, batch in enumerate(batches):
        outputs = (
            shared[number] if shared else learner.teacher(batch.global_crops, teacher_picks(learner.config, batch))
        )
        passes.append(_rows_by_head(learner.config, batch, outputs, prototypes))
        features.append(outputs.features.cls)
        del outputs  # with its copy of the prototypes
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
    config, means = learner.config, dict[str, Tensor]()
    together = min(config.koleo_micro_batches, len(batches))  # a group's passes come before its one backward pass
    for first in range(0, len(batches), together):
        prepare_micro_batch(learner.student, learner.keeps_weights, is_last=len(targets) == together)
        passes = [student_terms(learner, batch, targets.pop(0), now) for batch in batches[first : first + together]]
        terms = {name: torch.stack([own[name] for own, _ in passes]).mean() for name in passes[0][0]}
        if config.loss.koleo_weight:
            cls = torch.cat([cls for _, cls in passes], dim=1)
            terms["koleo"] = grouped_koleo_loss(cls, ranks=config.koleo_micro_batches // together)
            terms["loss"] = terms["loss"] + 2 * config.loss.koleo_weight * terms["koleo"]  # for each of the two views
        groups = len(batches) // together
        (terms["loss"] / groups).backward()
        means = {name: means.get(name, 0) + term.detach() / groups for name, term in terms.items()}
    if learner.gram_teacher and now.gram_weight:
        release(learner.gram_teacher)
    return dict(zip(means, sum_over_ranks(torch.stack(list(means.values()))) / rank_count(), strict=True))


def student_terms(
    learner: Learner, batch: MicroBatch, targets: TargetsByHead, now: StepValues
) -> tuple[Scalars, Tensor]:
    """One micro-batch's unweighted terms with `loss`, their weighted sum; and for KoLeo its CLS tokens [2, B, D]."""
    config, chunking, masks = learner.config.loss, learner.compute.chunking, batch.masks
    picks = masks.picks if masks else None
    hides = learner.config.model.mask_token and not learner.distils  # in distillation masks only choose positions
    hidden = masks.hidden if masks and hides else None
    gram_teacher = learner.gram_teacher if now.gram_weight else None
    student: Outputs = learner.student(
        batch.global_crops,
        picks,
        batch.local_crops,
        masks=hidden,
        noise=batch.noise,
        all_patches=gram_teacher is not None,
        only_heads_learn=now.backbone_frozen,
    )

    terms = dino_loss(*student.cls, targets["cls"], config.student_temperature, now.local_weight, chunking)
    loss = config.dino_weight * terms["dino"]
    if masks and student.patches:
        terms["ibot"] = ibot_loss(
            *student.patches, targets["patch"], config.student_temperature, masks.weights, chunking
        )
        loss = loss + config.ibot_weight * terms["ibot"]
    if gram_teacher:
        assert batch.gram_crops is not None
        with torch.no_grad():
            anchor = gram_teacher.features(batch.gram_crops).patches
        terms["gram"] = gram_loss(student.features.patches, anchor, learner.config.gram.reduction)
        loss = loss + now.gram_weight * terms["gram"]
    return {"loss": loss, **terms}, student.features.cls[: len(batch.global_crops)].unflatten(0, (2, -1))


def apply_gradients(learner: Learner, loss: Tensor, centres: dict[str, Tensor], now: StepValues) -> Scalars:
    """If the loss, a centre or a gradient is not finite, no weight, moment, teacher or centre changes on any rank."""
    is_sound = torch.cat([loss[None], *centres.values()]).isfinite().all()
    norms, updated = learner.optimizer.step(now, is_sound, learner.ema)
    for head, centre in centres.items():
        learner.centres[head].copy_(centre.where(updated, learner.centres[head]))
    if learner.gram_teacher and now.refreshes_gram:
        update_average(learner.gram_teacher.backbone, learner.ema.backbone, updated.float())
    return {f"grad_norm_{module}": norm for module, norm in norms.items()} | {"skipped": (~updated).float()}


def teacher_picks(config: Config, batch: MicroBatch) -> Tensor | None:
    """The patches that the teacher projects."""
    if batch.masks and _centre_follows_all(config):
        return torch.arange(batch.masks.hidden.numel(), device=batch.masks.picks.device)
    return batch.masks.picks if batch.masks else None


def _centre_follows_all(config: Config) -> bool:
    return config.loss.targets == "centering" and config.loss.centre_patches == "all"


def _rows_by_head(
    config: Config, batch: MicroBatch, teacher: Outputs, prototypes: dict[str, Tensor]
) -> dict[str, TeacherRows]:
    """Only bottleneck vectors are kept. The first pass fills `prototypes`, which all then share."""
    masks = batch.masks
    views = teacher.cls.codes.unflatten(0, (2, -1))
    rows = {"cls": teacher_rows(views, prototypes.setdefault("cls", teacher.cls.prototypes))}
    if masks and teacher.patches:
        codes, shared = teacher.patches.codes, prototypes.setdefault("patch", teacher.patches.prototypes)
        masked, followed = (codes[masks.picks], codes) if _centre_follows_all(config) else (codes, None)
        rows["patch"] = teacher_rows(masked[None], shared, masks.weights > 0, followed)
    return rows
