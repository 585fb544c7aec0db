"""k-NN classification and retrieval."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.collectives import all_gather_rows, all_reduce_sum
from dinotrain.errors import UserError
from dinotrain.eval import metrics
from dinotrain.eval.knn import VOTE_TEMPERATURE, keep_best, nearest, vote
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.unreadable import require_readable
from dinotrain.inference.features import Inference, say

_SIMILARITIES_AT_ONCE, _MERGED_AT_ONCE = 1 << 24, 1024


def search(run: Inference, places: Tensor, bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Every rank has all `queries`, and its own part of the bank, whose rows are called `places`."""
    similarities, rows = (part.cpu() for part in nearest(bank, queries.to(run.device), k))
    merged = []
    for own in zip(similarities.split(_MERGED_AT_ONCE), places[rows].split(_MERGED_AT_ONCE), strict=True):
        near, found = (all_gather_rows(part.T.contiguous()).T for part in own)
        if not found.numel():
            raise UserError("none of the images to search could be read")
        merged.append([part.clone() for part in keep_best(near, found, k)])
    return torch.cat([near for near, _ in merged]), torch.cat([found for _, found in merged])


def all_features(run: Inference, images: LabelledImages, what: str, extract: Any = None) -> tuple[Tensor, Tensor]:
    """Features and places in `images`, in their order and the same on every rank."""
    own, features = run.features(images.source, images.indices, what, extract)
    places = all_gather_rows(own).sort().values
    require_readable(images, places.numpy(), what)
    if run.world.size == 1:
        return features, places
    whole = torch.zeros(len(places), int(all_gather_rows(torch.tensor([features.shape[1]])).max()))
    if len(own):
        whole[torch.searchsorted(places, own)] = features
    for part in whole.split(_MERGED_AT_ONCE):  # in place, so that no rank holds a second copy
        all_reduce_sum(part)
    return whole, places


def knn(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> dict[str, Any]:
    ks = settings.k or [10, 20, 100, 200]
    queries, scored = all_features(run, val, "val")
    own, bank = run.features(train.source, train.indices, "train")
    require_readable(train, all_gather_rows(own).numpy(), "train")
    similarities, places = search(run, own, bank, queries, max(ks))
    ks = _at_most(ks, places.shape[1], "vote")
    voters, truth = torch.from_numpy(train.labels)[places], torch.from_numpy(val.labels)[scored]
    hits = {str(k): vote(similarities[:, :k], voters[:, :k], 5) == truth[:, None] for k in ks}
    shares = {f"top{top}": {k: percent(hit[:, :top].any(1)) for k, hit in hits.items()} for top in (1, 5)}
    k, classes = 20 if 20 in ks else ks[0], len(train.source.classes)
    votes = None
    if classes <= metrics.MOST_CLASSES_RANKED:
        weights = (similarities[:, :k].double() / VOTE_TEMPERATURE).softmax(1)
        votes = weights.new_zeros(len(truth), classes).scatter_add_(1, voters[:, :k], weights).numpy()
    score = metrics.of_classes(truth.numpy(), vote(similarities[:, :k], voters[:, :k], 1)[:, 0].numpy(), votes)
    figures = metrics.with_intervals(score, val[scored.numpy()].group_codes(), settings.bootstrap, settings.seed)
    return shares | figures | {"k": k, "scored": len(truth)}


def retrieval(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> dict[str, Any]:
    """An image is relevant to a query if it has its class.

    Where both sets are one, a query does not find itself, its copies or the other images of its group.
    """
    ks, is_one_set = settings.k or [1, 5, 10], train is val
    queries, scored = all_features(run, val, "val")
    gallery, places = (queries, scored) if is_one_set else all_features(run, train, "train")
    gallery, labels = F.normalize(gallery, dim=1).to(run.device), torch.from_numpy(train.labels)[places].to(run.device)
    ks = _at_most(ks, max(len(gallery) - is_one_set, 1), "be found")
    truth, totals = torch.from_numpy(val.labels)[scored].to(run.device), torch.zeros(2 + len(ks), dtype=torch.float64)
    groups = torch.from_numpy(val.group_codes())[scored].to(run.device)
    for own in torch.arange(len(queries)).split(max(_SIMILARITIES_AT_ONCE // len(gallery), 1))[
        run.world.rank :: run.world.size
    ]:
        similarities, relevant = queries[own].to(run.device) @ gallery.T, truth[own, None] == labels
        if is_one_set:
            is_related = groups[own, None] == groups
            similarities.masked_fill_(is_related, -torch.inf)
            relevant &= ~is_related
        ranked = relevant.gather(1, similarities.argsort(dim=1, descending=True, stable=True))[relevant.any(1)]
        precisions = ranked.cumsum(1).double() / torch.arange(1, len(gallery) + 1, device=run.device)
        average = (precisions * ranked).sum(1) / ranked.sum(1)
        totals += totals.new_tensor([len(ranked), average.sum(), *(ranked[:, :k].any(1).sum() for k in ks)])
    count, precision, *recalled = all_reduce_sum(totals).tolist()
    if not count:
        remedy = (
            "; its own group is left out, unless data.group=image" if is_one_set and val.source.group_column else ""
        )
        raise UserError(f"no query has another image of its class to find{remedy}")
    recall = {str(k): 100 * found / count for k, found in zip(ks, recalled, strict=True)}
    return {"mAP": 100 * precision / count, "recall": recall, "scored": int(count)}


def _at_most(ks: list[int], images: int, role: str) -> list[int]:
    """A score is reported under the k that it was computed with."""
    if above := [str(k) for k in ks if k > images]:
        say(f"warning: only {images} images can {role}, so k={images} takes the place of k={', '.join(above)}")
    return list(dict.fromkeys(min(k, images) for k in ks))


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)
