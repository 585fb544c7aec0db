"""One training step of DINO, iBOT, DINOv2 or DINOv3.

The teacher sees two large ("global") crops of each image and turns them into targets. The student sees the same two
crops with some patches masked, and some small ("local") crops, and learns to predict those targets.

The student and the teacher are each a backbone (a ViT, ConvNeXt or ResNet) with heads. The backbone gives one feature
for the whole crop (the CLS token) and one for each patch. One head scores the CLS feature against K learned vectors,
the prototypes. The patches go through the same head or through a second one, as the run's settings say. A softmax turns
the scores into a distribution.

`state` holds the optimizer, the objective and these networks:
- The student, the only network that gets gradients.
- The EMA, an exponential moving average of the student's weights. It is the model that the run delivers.
- The teacher. Usually this is the EMA itself. When a pretrained model is distilled, it is that model, which is frozen.
- The Gram teacher, a copy of the EMA's backbone from an earlier step. It exists only for DINOv3's Gram loss, which is
  turned on late in training to keep the patch features from degrading.

`state.objective` makes the targets and computes each loss term. `TrainState.__init__` chose it from three classes,
which define what the student predicts:
- `SelfDistillation`, as in the papers: the teacher's distributions over prototypes. The teacher is the EMA or frozen.
- `FeatureMatching`: the features of a frozen teacher.
- `WithoutHeads`: only an image's neighbours. No teacher runs.

`batches` is this rank's share of the batch, as micro-batches that fit in memory. A rank is one process with one GPU.
`schedule` holds the values that change from step to step, such as the learning rate, the teacher's softmax temperature,
the loss weights, and whether the backbone is frozen so that only the heads learn.

Shapes: B images in a micro-batch, L local crops of each image, M masked patches in a micro-batch, D feature width.

Every result stays a tensor on the GPU, so the CPU can queue the next step without waiting for this one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dinotrain.data.batches import MicroBatch
from dinotrain.distributed.collectives import mean_over_ranks
from dinotrain.objectives.base import StepTargets
from dinotrain.objectives.terms import LossTerms, average
from dinotrain.optim.schedules import StepValues
from dinotrain.train.state import TrainState

Metrics = dict[str, Tensor]  # scalars by name


def train_step(
    state: TrainState, batches: Sequence[MicroBatch], schedule: StepValues, with_diagnostics: bool = False
) -> Metrics:
    """Train on one batch, and return the losses and gradient norms, which are the same on every rank.

    `with_diagnostics` adds metrics that show a collapse, in which the teacher gives all images the same target.
    """
    state.set_batch_norm_mode(schedule)  # eval mode if the backbone is frozen, else train mode; only ResNets need it
    targets = compute_targets(state, batches, schedule, with_diagnostics)
    losses = accumulate_gradients(state, batches, targets, schedule)
    update_metrics = apply_gradients(state, losses["loss"], targets, schedule)
    return losses | update_metrics | targets.diagnostics


def compute_loss(
    state: TrainState, group: Sequence[MicroBatch], targets: StepTargets, schedule: StepValues
) -> LossTerms:
    """DINO + iBOT + Gram + KoLeo, for a group of micro-batches that share one backward pass.

    `group` is usually one micro-batch; `accumulate_gradients` says when it is more.

    Each term is a `LossTerms`: a collection of named scalar losses, each with its weight. A term that the settings
    turn off is an empty collection. `a + b` merges two collections, and `average` takes each loss's mean over several.
    `total()` is the weighted sum, for the backward pass. `unweighted` has each loss without its weight, for the log.

    The comments below describe `SelfDistillation`, whose `dino` and `ibot` are cross-entropies. With `FeatureMatching`,
    the targets are the teacher's features, the student's heads predict those, and both terms are mean squared errors.
    """
    objective = state.objective
    micro_batch_losses = []
    group_features = []
    for batch in group:
        # The teacher's logits for each global crop's CLS token [2, B, K] and each masked patch [M, K], with the
        # CLS bias [K] and the patch bias [K] from `compute_targets`. A target is softmax(logits / temperature + bias).
        # The queue is in the order of the micro-batches, and popping lets each entry be freed after its use.
        batch_targets = targets.per_micro_batch.popleft()
        # The features and the logits of every crop's CLS token ((2 + L) * B rows) and of the masked patches (M rows).
        # While the Gram term is on, it also has the features of all patches of the global crops.
        outputs = objective.run_student(state.student, batch, schedule)

        # DINO: a local crop's CLS token predicts the targets of both global crops of its image. A global crop's CLS
        # token predicts the target of the other global crop.
        dino = objective.cls_loss(outputs, batch_targets, schedule)
        # iBOT: each masked patch predicts the target of the same patch, which the teacher saw unmasked.
        ibot = objective.patch_loss(outputs, batch_targets, batch)
        # Gram: the cosine similarities between a crop's patches (their Gram matrix) stay close to those of the Gram
        # teacher, which this call runs.
        gram = objective.gram_loss(outputs, batch, schedule)
        # Neighbours, a term that the papers lack: each crop's CLS feature picks its image's nearest neighbours from a
        # memory of stored features. It adapts pretrained weights while new heads have nothing to teach.
        neighbours = objective.neighbour_loss(outputs, batch)
        micro_batch_losses.append(dino + ibot + gram + neighbours)

        # The terms below the loop compare images across the group. Keep only what they read: the student's CLS
        # features of the two global crops [2, B, D], and whatever else a user's own loss has asked for.
        group_features.append(objective.features_for_group_losses(outputs, batch_targets, batch))
        del outputs, batch_targets  # frees the teacher's logits before the next forward pass

    # KoLeo: each image's CLS feature is pushed away from that of its nearest neighbour.
    koleo = objective.koleo_loss(group_features, schedule)
    # Optional terms that the papers lack: users' own losses, and two built-in alternatives to KoLeo, one based on
    # kernel density estimation and one that draws the features towards a Gaussian distribution.
    extra = objective.extra_losses(group_features, state.student, schedule)
    return average(micro_batch_losses) + koleo + extra


@torch.no_grad()
def compute_targets(
    state: TrainState, batches: Sequence[MicroBatch], schedule: StepValues, with_diagnostics: bool = False
) -> StepTargets:
    """Run the teacher on all micro-batches before the student sees any.

    To prevent a collapse, the targets are balanced so that all prototypes are used, and that takes the whole batch.
    The CLS tokens and the patches are balanced separately, even if they share a head. Each of the two gets a bias [K]
    that is added to its logits. The settings choose one of two ways to find it (`FeatureMatching` needs neither):
    - Sinkhorn-Knopp alternately normalises over the batch and over the prototypes, and keeps nothing between steps.
    - Centering subtracts a centre [K], which is a running mean of the logits. The updated centres are returned in
      `next_centres`, and `apply_gradients` stores them. With Sinkhorn-Knopp, `next_centres` is empty.
    """
    teacher_outputs = state.run_teacher(batches)
    return state.objective.make_targets(teacher_outputs, schedule, with_diagnostics)


def accumulate_gradients(
    state: TrainState, batches: Sequence[MicroBatch], targets: StepTargets, schedule: StepValues
) -> Metrics:
    """Run the student forward and backward on all micro-batches, and return each loss's mean over the whole batch."""
    # Usually KoLeo looks for neighbours within one micro-batch, and `group_size` is 1. If the user lets it search
    # among more images, all the micro-batches that hold those images must share one backward pass.
    group_size = state.config.micro_batches_per_backward(len(batches))
    groups = [batches[first : first + group_size] for first in range(0, len(batches), group_size)]

    mean_losses: Metrics = {}
    for number, group in enumerate(groups, start=1):
        state.prepare_backward(is_last=number == len(groups))  # the last backward pass all-reduces the gradients
        terms = compute_loss(state, group, targets, schedule)
        loss = terms.total()
        (loss / len(groups)).backward()
        for name, value in {"loss": loss, **terms.unweighted}.items():
            mean_losses[name] = mean_losses.get(name, 0) + value.detach() / len(groups)

    state.reshard_gram_teacher(schedule)  # if the Gram teacher ran, free the weights that FSDP all-gathered for it
    return mean_over_ranks(mean_losses)


def apply_gradients(state: TrainState, loss: Tensor, targets: StepTargets, schedule: StepValues) -> Metrics:
    """Update the student, its EMA, the centres, the neighbour term's memory and the Gram teacher.

    If the loss, a centre or a gradient is NaN or infinite, nothing changes on any rank. The flags that decide this
    are boolean tensors, because a Python `if` would wait for the GPU.
    """
    is_finite = torch.cat([loss[None], *targets.next_centres.values()]).isfinite().all()
    # This checks and clips the gradients, updates the student, and moves the EMA towards it.
    grad_norms, was_applied = state.optimizer.step(schedule, is_finite, state.ema)
    state.objective.update_centres(targets.next_centres, was_applied)
    state.objective.update_memory(was_applied)
    # On the few steps that the schedule names, the Gram teacher becomes a new copy of the EMA's backbone.
    state.refresh_gram_teacher(schedule, was_applied)

    metrics = {f"grad_norm_{module}": norm for module, norm in grad_norms.items()}  # of the backbone and each head
    metrics["skipped"] = (~was_applied).float()
    return metrics
