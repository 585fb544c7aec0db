"""One step of DINO, iBOT, DINOv2 or DINOv3. It never waits for the device.

DINO: on every crop, the student's CLS token predicts the teacher's centred targets for the other global crops.
iBOT: its masked patches also predict the teacher's targets for those patches, which the teacher sees unmasked.
DINOv2: Sinkhorn-Knopp may replace centering, and KoLeo spreads the CLS tokens out.
DINOv3: the Gram term holds the similarities between patches to those of an earlier teacher.
Feature matching: in place of DINO and iBOT, linear maps of the student's tokens predict a frozen teacher's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import Masks
from dinotrain.data.batches import MicroBatch
from dinotrain.distributed.collectives import all_reduce_sum, group_world_size
from dinotrain.kernels.prototypes import Targets
from dinotrain.models.network import Outputs
from dinotrain.objectives.diagnostics import feature_rank, target_diagnostics
from dinotrain.objectives.losses import dino_loss, gram_loss, ibot_loss, matching_loss
from dinotrain.objectives.targets import TeacherRows, centering_bias, moved_centre, sinkhorn_bias, teacher_rows
from dinotrain.optim.ema import update_ema
from dinotrain.optim.schedules import StepValues
from dinotrain.train.feature_losses import LossInputs, loss_inputs
from dinotrain.train.infra.parallelize import prepare_micro_batch, reshard
from dinotrain.train.state import TrainState

Scalars = dict[str, Tensor]  # on the device
TargetsByHead = dict[str, Targets]


class TeacherTargets(NamedTuple):
    """What the teacher makes of a step's batch."""

    targets: list[TargetsByHead | Outputs]  # for each micro-batch; the latter where features are matched
    centres: dict[str, Tensor]  # where they will move to
    diagnostics: Scalars
    cls: list[Tensor]  # its features of each micro-batch


def train_step(
    state: TrainState,
    batches: Sequence[MicroBatch],
    now: StepValues,
    with_diagnostics: bool = False,
    shared: Sequence[Outputs] = (),
    after: Callable[[str], None] = lambda phase: None,
) -> Scalars:
    """Returns the loss terms, the gradient norms and `skipped`, all the same on every rank.

    `shared` are the teacher's outputs, where it has made one pass for several students. `after` lets benchmarks
    and tests look in between the phases.
    """
    state.freeze_statistics(now.backbone_frozen)
    teacher = teach(state, batches, now, with_diagnostics, shared)
    after("teacher")
    terms = accumulate_gradients(state, batches, teacher, now)
    after("student")
    return terms | apply_gradients(state, terms["loss"], teacher.centres, now) | teacher.diagnostics


@torch.no_grad()
def teach(
    state: TrainState,
    batches: Sequence[MicroBatch],
    now: StepValues,
    with_diagnostics: bool = False,
    shared: Sequence[Outputs] = (),
) -> TeacherTargets:
    """Each micro-batch's targets, balanced over the whole batch of all ranks."""
    loss, chunking = state.config.loss, state.runtime.chunking
    prototypes: dict[str, Tensor] = {}
    passes, features, matched = [], [], []
    for number, batch in enumerate(batches):
        outputs = (
            shared[number] if shared else state.teacher(batch.global_crops, teacher_patch_indices(state.config, batch))
        )
        if state.config.distill.loss == "features":
            matched.append(outputs)
        else:
            passes.append(_rows_by_head(state.config, batch, outputs, prototypes))
        features.append(outputs.features.cls)
        del outputs  # with its copy of the prototypes
    reshard(state.teacher)
    targets: list[TargetsByHead] = [{} for _ in passes]
    teacher = TeacherTargets([*targets, *matched], {}, {}, features)
    for head in prototypes:
        rows = [one[head] for one in passes]
        temperature = rows[0].mean_bottleneck.new_full((), now.temperature if head == "cls" else now.patch_temperature)
        if loss.targets == "sinkhorn":
            bias = sinkhorn_bias(rows, temperature, loss.sinkhorn_rounds, chunking)
        else:
            bias = centering_bias(state.centres[head], temperature)
            teacher.centres[head] = moved_centre(state.centres[head], rows, loss.centre_momentum)
        for own, part in zip(targets, rows, strict=True):
            own[head] = Targets(part.logits, temperature, bias)
        if with_diagnostics:
            diagnostics = target_diagnostics(rows, temperature, bias, chunking)
            teacher.diagnostics.update({f"{name}_{head}": value for name, value in diagnostics.items()})
    if with_diagnostics:
        teacher.diagnostics["feature_rank"] = feature_rank(*features)
    return teacher


def accumulate_gradients(
    state: TrainState, batches: Sequence[MicroBatch], teacher: TeacherTargets, now: StepValues
) -> Scalars:
    """Returns the terms' means over all ranks. Uses up the targets, to free kept teacher logits early."""
    targets, means, together = teacher.targets, dict[str, Tensor](), state.config.passes_together(len(batches))
    for first in range(0, len(batches), together):
        prepare_micro_batch(state.student, state.keeps_weights, is_last=len(targets) == together)
        numbers = range(first, first + together)
        passes = [student_terms(state, batches[one], targets.pop(0), teacher.cls[one], now) for one in numbers]
        terms = {name: torch.stack([own[name] for own, _ in passes]).mean() for name in passes[0][0]}
        for loss in state.feature_losses:  # KoLeo, and users' own
            terms[loss.metric] = loss.mean_over([inputs for _, inputs in passes], state.student)
            terms["loss"] = terms["loss"] + loss.weight(now) * terms[loss.metric]
        groups = len(batches) // together
        (terms["loss"] / groups).backward()
        means = {name: means.get(name, 0) + term.detach() / groups for name, term in terms.items()}
    if state.gram_teacher and now.gram_weight:
        reshard(state.gram_teacher)
    return dict(zip(means, all_reduce_sum(torch.stack(list(means.values()))) / group_world_size(), strict=True))


def student_terms(
    state: TrainState, batch: MicroBatch, targets: TargetsByHead | Outputs, teacher_cls: Tensor, now: StepValues
) -> tuple[Scalars, LossInputs]:
    """One micro-batch's unweighted terms with `loss`, their weighted sum; and what the losses on features need."""
    wanted = {name for loss in state.feature_losses for name in loss.inputs}
    masks = batch.masks
    patch_indices = masks.patch_indices if masks else None
    hides = state.config.model.mask_token and not state.distils  # in distillation masks only choose positions
    mask = masks.mask if masks and hides else None
    gram_teacher = state.gram_teacher if now.gram_weight else None
    student: Outputs = state.student(
        batch.global_crops,
        patch_indices,
        batch.local_crops,
        masks=mask,
        noise=batch.noise,
        all_patches=gram_teacher is not None or "patches" in wanted,
        only_heads_learn=now.backbone_frozen and not state.config.adapt.patch_embed,
    )
    if isinstance(targets, Outputs):
        loss, terms = _matching_terms(state.config, student, targets, masks)
    else:
        loss, terms = _prototype_terms(state, student, targets, masks, now)
    if gram_teacher:
        assert batch.gram_crops is not None
        with torch.no_grad():
            anchor = gram_teacher.features(batch.gram_crops).patches
        terms["gram"] = gram_loss(student.features.patches, anchor, state.config.gram.reduction)
        loss = loss + now.gram_weight * terms["gram"]
    return {"loss": loss, **terms}, loss_inputs(wanted, batch, student, mask, teacher_cls, state.config)


def _prototype_terms(
    state: TrainState, student: Outputs, targets: TargetsByHead, masks: Masks | None, now: StepValues
) -> tuple[Tensor, Scalars]:
    config, chunking = state.config.loss, state.runtime.chunking
    terms = dino_loss(*student.cls[:2], targets["cls"], config.student_temperature, now.local_weight, chunking)
    loss = config.dino_weight * terms["dino"]
    if masks and student.patches:
        terms["ibot"] = ibot_loss(
            *student.patches[:2], targets["patch"], config.student_temperature, masks.weights, chunking
        )
        loss = loss + config.ibot_weight * terms["ibot"]
    return loss, terms


def _matching_terms(config: Config, student: Outputs, teacher: Outputs, masks: Masks | None) -> tuple[Tensor, Scalars]:
    terms = {"match_cls": matching_loss(student.cls.bottleneck, teacher.cls.bottleneck)}
    loss = config.loss.dino_weight * terms["match_cls"]
    if masks and student.patches and teacher.patches:
        terms["match_patches"] = matching_loss(student.patches.bottleneck, teacher.patches.bottleneck, masks.weights)
        loss = loss + config.loss.ibot_weight * terms["match_patches"]
    return loss, terms


def apply_gradients(state: TrainState, loss: Tensor, centres: dict[str, Tensor], now: StepValues) -> Scalars:
    """If the loss, a centre or a gradient is not finite, no weight, moment, teacher or centre changes on any rank."""
    is_finite = torch.cat([loss[None], *centres.values()]).isfinite().all()
    norms, updated = state.optimizer.step(now, is_finite, state.ema)
    for head, centre in centres.items():
        state.centres[head].copy_(centre.where(updated, state.centres[head]))
    if state.gram_teacher and now.refreshes_gram:
        update_ema(state.gram_teacher.backbone, state.ema.backbone, updated.float())
    return {f"grad_norm_{module}": norm for module, norm in norms.items()} | {"skipped": (~updated).float()}


def teacher_patch_indices(config: Config, batch: MicroBatch) -> Tensor | None:
    """The patches that the teacher projects."""
    if batch.masks and _centre_follows_all(config):
        return torch.arange(batch.masks.mask.numel(), device=batch.masks.patch_indices.device)
    return batch.masks.patch_indices if batch.masks else None


def _centre_follows_all(config: Config) -> bool:
    return config.loss.targets == "centering" and config.loss.centre_patches == "all"


def _rows_by_head(
    config: Config, batch: MicroBatch, teacher: Outputs, prototypes: dict[str, Tensor]
) -> dict[str, TeacherRows]:
    """Only bottleneck vectors are kept. The first pass fills `prototypes`, which all then share."""
    masks = batch.masks
    views = teacher.cls.bottleneck.unflatten(0, (2, -1))
    rows = {"cls": teacher_rows(views, prototypes.setdefault("cls", teacher.cls.prototypes))}
    if masks and teacher.patches:
        bottleneck, shared = teacher.patches.bottleneck, prototypes.setdefault("patch", teacher.patches.prototypes)
        masked, followed = (
            (bottleneck[masks.patch_indices], bottleneck) if _centre_follows_all(config) else (bottleneck, None)
        )
        rows["patch"] = teacher_rows(masked[None], shared, masks.weights > 0, followed)
    return rows
