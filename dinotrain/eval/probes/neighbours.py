"""The tasks `knn` and `retrieval`, which compare CLS features by cosine similarity and train nothing."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.collectives import all_gather_rows, all_reduce_sum
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.knn import vote
from dinotrain.eval.metrics import MAX_CLASSES_FOR_AUROC, classification_scorer, with_intervals
from dinotrain.eval.probes.features import all_features, rank_features
from dinotrain.eval.probes.result import ImagePredictions, TaskResult
from dinotrain.inference.features import Inference, say
from dinotrain.inference.heads.image_level import NeighbourHead, vote_shares
from dinotrain.inference.search import nearest_across_ranks

_PREFERRED_K = 20
_SIMILARITIES_AT_ONCE = 1 << 24
_ROWS_GATHERED_AT_ONCE = 4096


def knn(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> TaskResult:
    """Returns top-1 and top-5 accuracy for each k, and further scores with intervals for one k."""
    ks = settings.k or [10, 20, 100, 200]
    val, queries = all_features(run, val, "val")
    bank_positions, bank = rank_features(run, train, "train")
    similarities, positions = nearest_across_ranks(bank, bank_positions, queries.to(run.device), max(ks))
    ks = _limit_ks(ks, positions.shape[1], "vote")
    neighbour_labels = torch.from_numpy(train.labels)[positions]
    truth = torch.from_numpy(val.labels)

    top1 = {}
    top5 = {}
    for k in ks:
        is_right = vote(similarities[:, :k], neighbour_labels[:, :k], 5) == truth[:, None]
        top1[str(k)] = _percent_true(is_right[:, 0])
        top5[str(k)] = _percent_true(is_right.any(1))

    k = _PREFERRED_K if _PREFERRED_K in ks else ks[0]
    similarities = similarities[:, :k]
    neighbour_labels = neighbour_labels[:, :k]
    predicted = vote(similarities, neighbour_labels, 1)[:, 0]
    classes = train.source.classes
    probabilities = None
    if len(classes) <= MAX_CLASSES_FOR_AUROC:
        probabilities = vote_shares(similarities.double(), neighbour_labels, len(classes)).numpy()
    scorer = classification_scorer(val.labels, predicted.numpy(), probabilities)
    scores = with_intervals(scorer, val.group_codes(), settings.bootstrap, settings.seed)
    scores = {"top1": top1, "top5": top5, **scores, "k": k, "scored": len(val)}
    if not settings.keep_head:
        return TaskResult(scores)

    votes_for_winner = (neighbour_labels == predicted[:, None]).long()
    winning_shares = vote_shares(similarities, votes_for_winner, 2)[:, 1]
    answers = np.column_stack([predicted, winning_shares]).astype(float)
    head = _gather_head(train, bank_positions, bank, k)
    return TaskResult(scores, head, ImagePredictions(val, answers))


def _gather_head(train: LabelledImages, positions: Tensor, features: Tensor, k: int) -> NeighbourHead | None:
    """Joins the ranks' parts of the bank, in the order of `train`. Only the main rank gets the head."""
    all_positions = all_gather_rows(positions).sort().values
    bank = None
    # No rank has more rows than this, and every rank must take part in each gathering.
    most_rows = int(all_gather_rows(torch.tensor([len(positions)])).max())
    for start in range(0, most_rows, _ROWS_GATHERED_AT_ONCE):
        part = slice(start, start + _ROWS_GATHERED_AT_ONCE)
        rows = torch.searchsorted(all_positions, all_gather_rows(positions[part]))
        gathered = all_gather_rows(features[part])
        if not is_main():
            continue
        if bank is None:
            bank = gathered.new_empty(len(all_positions), gathered.shape[1])
        bank[rows] = F.normalize(gathered, dim=1)
    if bank is None:
        return None
    return NeighbourHead(bank, torch.from_numpy(train.labels)[all_positions], train.source.classes, k)


def _percent_true(flags: Tensor) -> float:
    return 100 * int(flags.sum()) / len(flags)


def retrieval(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> TaskResult:
    """Returns mAP and recall at each k. An image of `train` is relevant to a query of `val` if it has the same class.

    If both are one set, a query does not find itself, its copies or the other images of its group.
    """
    is_one_set = train is val
    val, queries = all_features(run, val, "val")
    train, gallery = (val, queries) if is_one_set else all_features(run, train, "train")
    gallery = F.normalize(gallery, dim=1).to(run.device)
    gallery_labels = torch.from_numpy(train.labels).to(run.device)
    query_labels = torch.from_numpy(val.labels).to(run.device)
    groups = torch.from_numpy(val.group_codes()).to(run.device)
    candidates = len(gallery) - 1 if is_one_set else len(gallery)
    ks = _limit_ks(settings.k or [1, 5, 10], max(candidates, 1), "be found")

    batches = torch.arange(len(queries)).split(max(_SIMILARITIES_AT_ONCE // len(gallery), 1))
    totals = torch.zeros(2 + len(ks), dtype=torch.float64)
    for batch in batches[run.world.rank :: run.world.size]:
        similarities = queries[batch].to(run.device) @ gallery.T
        is_relevant = query_labels[batch, None] == gallery_labels
        if is_one_set:
            in_same_group = groups[batch, None] == groups
            similarities.masked_fill_(in_same_group, -torch.inf)
            is_relevant &= ~in_same_group
        totals += _retrieval_sums(similarities, is_relevant, ks)

    scored, precision_sum, *recalled = all_reduce_sum(totals).tolist()
    if not scored:
        message = "no query has another image of its class to find"
        if is_one_set and val.source.group_column:
            message += "; its own group is left out, unless data.group=image"
        raise UserError(message)
    recall = {str(k): 100 * count / scored for k, count in zip(ks, recalled, strict=True)}
    return TaskResult({"mAP": 100 * precision_sum / scored, "recall": recall, "scored": int(scored)})


def _retrieval_sums(similarities: Tensor, is_relevant: Tensor, ks: list[int]) -> Tensor:
    """Returns [queries with a relevant image, the sum of their average precisions, those with a hit within each k]."""
    order = similarities.argsort(dim=1, descending=True, stable=True)
    hits = is_relevant.gather(1, order)[is_relevant.any(1)]
    precisions = hits.cumsum(1).double() / torch.arange(1, hits.shape[1] + 1, device=hits.device)
    average_precisions = (precisions * hits).sum(1) / hits.sum(1)
    recalled = [hits[:, :k].any(1).sum() for k in ks]
    return torch.tensor([len(hits), average_precisions.sum(), *recalled], dtype=torch.float64)


def _limit_ks(ks: list[int], images: int, role: str) -> list[int]:
    """Caps each k at the number of images, so that a score is reported under the k that it was computed with."""
    too_large = [str(k) for k in ks if k > images]
    if too_large:
        say(f"warning: only {images} images can {role}, so k={images} takes the place of k={', '.join(too_large)}")
    return list(dict.fromkeys(min(k, images) for k in ks))
