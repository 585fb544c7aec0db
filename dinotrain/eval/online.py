"""Scores and pictures during a run, from bounded sets of images that all ranks share out."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.cells import DoubtfulCell
from dinotrain.data.sources.described import UnusableTable, refuse_shared_rows
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.readings import reading_of
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN
from dinotrain.data.sources.splits import refuse_splits_as_classes, splits_as_classes
from dinotrain.data.together import read_together
from dinotrain.data.transfer import to_device
from dinotrain.distributed.collectives import World, all_gather, all_reduce_sum, is_main
from dinotrain.errors import UserError, warning
from dinotrain.eval.knn import knn_predict
from dinotrain.eval.labelled import LabelledImages, OneGroup, held_out_count
from dinotrain.eval.overlap import find_overlap
from dinotrain.eval.probes.mask_values import DoubtfulValue
from dinotrain.eval.probes.quick import QuickProbe
from dinotrain.eval.unreadable import TooManyUnreadable, require_readable, require_readable_labels
from dinotrain.inference.inside import cls_attention
from dinotrain.inference.views import Viewing
from dinotrain.models.backbone import Features
from dinotrain.models.network import Network
from dinotrain.report.pictures.drawing import visible
from dinotrain.report.pictures.features import Seen, attention_picture, pca_picture, similarity_picture

Embed = Callable[[Tensor], Tensor]  # normalised images to [N, D]
_DIAGNOSED_IMAGES, _PICTURED_IMAGES = 128, 4


@dataclass(frozen=True)
class OnlineKnn:
    config: Config
    bank: LabelledImages
    queries: LabelledImages

    def score(self, embed: Embed, world: World, device: torch.device, workers: Workers) -> float:
        """Top-1 accuracy in percent. Every rank must call it."""
        bank, bank_labels = self._features(self.bank, "the voters", embed, world, device, workers)
        queries, truth = self._features(self.queries, "the scored set", embed, world, device, workers)
        return 100 * int((knn_predict(bank, bank_labels, queries, self.config.eval.k) == truth).sum()) / len(truth)

    def _features(
        self, images: LabelledImages, what: str, embed: Embed, world: World, device: torch.device, workers: Workers
    ) -> tuple[Tensor, Tensor]:
        batches = _padded_batches(self.config, images.source, images.indices, world, device, workers)
        found = [(embed(views).float(), readable) for views, readable in batches]
        features, readable = (all_gather(torch.cat(parts)) for parts in zip(*found, strict=True))
        require_readable(images, readable.nonzero()[:, 0].numpy(force=True), what)
        return features[readable], torch.from_numpy(images.labels).to(device)[readable[: len(images)]].long()


class Findings(NamedTuple):
    scores: dict[str, float]
    pictures: dict[str, Image.Image]  # on the main rank
    warnings: list[str]


@dataclass(frozen=True)
class OnlineEvaluation:
    config: Config
    data: Source
    knn: OnlineKnn | None
    dense: QuickProbe | None
    notices: list[str] = field(default_factory=list)

    @torch.no_grad()
    def look(self, network: Network, world: World, device: torch.device, workers: Workers) -> Findings:
        """Every rank must call it."""
        scores, warnings = {}, []
        if self.knn:
            knn = OnlineKnn(self.config, self.knn.bank, self.knn.queries)
            try:
                scores["knn"] = knn.score(lambda images: network.features(images).cls, world, device, workers)
            except TooManyUnreadable as error:  # on every rank
                warnings.append(warning(f"no k-NN: {error}"))
        if self.dense:
            scores["dense_miou"] = self.dense.score(self.config, network, world, device, workers)
        indices = stream_indices(0, len(self.data), 0, min(_DIAGNOSED_IMAGES, len(self.data)))
        totals, seen, viewing = torch.zeros(3, device=device), list[Seen](), Viewing.of_run(self.config)
        for views, readable in _padded_batches(self.config, self.data, indices, world, device, workers):
            eagerly = (
                torch.compiler.set_stance("force_eager")
                if self.config.compute.wants_compiling(device.type == "cuda")
                else nullcontext()
            )
            with eagerly, cls_attention(network.backbone, self.config.model.has_attention) as maps:
                cls, patches = (part.float() for part in network.features(views))
            totals += torch.cat([readable[:, None], dense_diagnostics(Features(cls, patches))], 1)[readable].sum(0)
            grid = [math.isqrt(patches.shape[1])] * 2
            for row in readable.nonzero()[: _PICTURED_IMAGES - len(seen), 0].tolist():
                attention = maps[0][row].unflatten(1, grid).cpu() if maps else None
                seen.append(
                    Seen(
                        visible(views[row].cpu(), viewing.mean, viewing.std),
                        patches[row].unflatten(0, grid).cpu(),
                        attention,
                    )
                )
        count, *sums = all_reduce_sum(totals).tolist()
        diagnostics = zip(("cls_patch_similarity", "patch_locality"), sums, strict=True)
        scores |= {name: total / count for name, total in diagnostics if count and math.isfinite(total)}
        is_drawable = is_main() and seen and all(one.patches.isfinite().all() for one in seen)
        return Findings(scores, _pictures(seen) if is_drawable else {}, warnings)


def dense_diagnostics(features: Features) -> Tensor:
    """[images, 2]: the patches' mean cosine with CLS, which rises as dense features decay; and how much more alike
    neighbouring patches are than those half the image apart, which falls."""
    patches, side = F.normalize(features.patches, dim=-1), math.isqrt(features.patches.shape[1])
    grid = patches.unflatten(1, (side, side))

    def alike(gap: int) -> Tensor:
        return sum((one[:, gap:] * one[:, :-gap]).sum(-1).mean((1, 2)) for one in (grid, grid.transpose(1, 2))) / 2  # type: ignore[return-value]

    to_cls = (patches @ F.normalize(features.cls, dim=-1)[..., None]).mean((1, 2))
    return torch.stack([to_cls, alike(1) - alike(max(side // 2, 2))], 1)


def _pictures(seen: list[Seen]) -> dict[str, Image.Image]:
    pictures = {"pca": pca_picture(seen), "similarity": similarity_picture({"similarity": seen})}
    return pictures | ({"attention": attention_picture(seen[:2])} if seen[0].attention is not None else {})


def _padded_batches(
    config: Config, source: Source, indices: np.ndarray, world: World, device: torch.device, workers: Workers
) -> Iterator[tuple[Tensor, Tensor]]:
    """Sharded weights need as many passes on every rank, and compiled ones the same shape."""
    size, viewing = 2 * config.batch.micro, Viewing.of_run(config)
    each = -(-len(indices) // (size * world.size))
    starts = range(world.rank * each * size, (world.rank + 1) * each * size, size)
    batches = prefetch(
        lambda start: viewing.read(source, indices[start : start + size].tolist(), size), starts, workers
    )
    for pixels, readable, *_ in read_together(batches):
        yield viewing.on_device(pixels, device), to_device(readable, device)


def build_evaluation(config: Config, data: Source, resumes: bool = False) -> OnlineEvaluation:
    """A run that `resumes` may have begun before these checks. It goes on without the scores that would mislead."""
    notices: list[str] = []
    dense = None
    if config.eval.dense:
        try:
            dense = QuickProbe.of(config.eval.dense, config)
        except (DoubtfulValue, OneGroup) as error:
            if not resumes:
                raise
            notices.append(warning(f"no dense score: {error}"))
    knn = None
    try:
        knn = build_knn(config, data)
    except (TooManyUnreadable, OneGroup) as error:
        notices.append(warning(f"no k-NN: {error}"))
    except (DoubtfulCell, UnusableTable) as error:
        if (config.eval.train or config.eval.val) and not resumes:
            raise
        notices.append(warning(f"no k-NN: {error}"))
    if knn and config.eval.val and (overlap := find_overlap(knn.bank, knn.queries, config.data)):
        voters = "eval.train" if config.eval.train else "data.path"
        if not resumes and (config.eval.overlap == "refuse" or overlap.is_shared.all()):
            raise overlap.refusal("eval.", voters)
        knn = None if overlap.is_shared.all() else replace(knn, bank=knn.bank[~overlap.is_shared])
        line = f"{overlap.describe(voters, 'eval.val')}; {'those do not vote' if knn else 'there is no k-NN'}"
        notices.append(line if config.eval.overlap == "drop" else warning(f"{line}, and earlier scores were too high"))
    return OnlineEvaluation(config, data, knn, dense, notices)


def build_knn(config: Config, data: Source) -> OnlineKnn | None:
    """None where the settings ask for no score, or only for a hold-out of images that have no classes."""
    settings = config.eval
    val = settings.val or (SAMPLE_TEST if (settings.train or config.data.path) == SAMPLE_TRAIN else None)
    if not val and not settings.holdout:
        if settings.train:
            raise UserError("eval.train needs eval.val=FOLDER or eval.holdout=SHARE to say what is scored")
        return None
    as_trained = reading_of(data).applied_to(config.data)  # a selection or a pack brings its own window and scale
    voters = open_source(settings.train, "eval.train", as_trained, plugins=config) if settings.train else data
    _require_sure_labels(voters)
    if not val and not settings.train and (len(voters.classes) < 2 or splits_as_classes(voters)):
        return None
    path = settings.train or config.data.path
    refuse_splits_as_classes(voters, str(path), "eval.train", "eval.val")
    if len(voters.classes) < 2:
        raise UserError(f"k-NN needs voters in two or more class folders, which {path} lacks; give eval.train=FOLDER")
    bank = LabelledImages.some_of(voters, settings.max_train + settings.max_val)
    require_readable_labels(bank, "the voters")
    if val:
        scored = open_source(val, "eval.val", as_trained, plugins=config)
        _require_sure_labels(scored)
        if not set(scored.classes) & set(voters.classes):
            raise UserError(f"eval.val={val} has none of the voters' class folders, such as {voters.classes[0]}")
        if val != (settings.train or config.data.path):
            refuse_shared_rows(voters, scored)
        queries = LabelledImages.some_of(scored, settings.max_val)
        require_readable_labels(queries, "eval.val")
        queries = queries.in_classes_of(voters)
    elif len(bank) < 2:
        queries = bank[:0]
    else:
        held_out = min(held_out_count(settings.holdout, len(bank)), settings.max_val)
        bank, queries = bank.hold_out(held_out, config.data, settings.max_train, settings.max_val)
    if not len(bank) or not len(queries):
        raise UserError("too few of the images for k-NN have labels; give labelled ones as eval.train and eval.val")
    return OnlineKnn(config, bank[: settings.max_train], queries)


def _require_sure_labels(source: Source) -> None:
    for part in parts_of(source):
        if part.source.label_doubt:
            raise DoubtfulCell(part.source.label_doubt)
