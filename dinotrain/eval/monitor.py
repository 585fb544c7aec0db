"""k-NN accuracy during a run, on a bounded set of labelled images that all ranks share out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema import Config
from dinotrain.data.colour import finish_crops
from dinotrain.data.colour_draws import ColourDraws
from dinotrain.data.crops import as_tensor, centre_view, stack_crops
from dinotrain.data.decode import Decoding
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.order import stream_indices
from dinotrain.data.reading import ReadAhead
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import UNLABELLED, Source, match_classes
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN
from dinotrain.distributed import World, barrier, concatenate_ranks
from dinotrain.errors import UserError
from dinotrain.eval.knn import knn_predict

Embed = Callable[[Tensor], Tensor]  # normalised images to [N, D]
_LEAST_TRIED = 100_000  # in a source of which only a part has labels


@dataclass(frozen=True)
class LabelledImages:
    source: Source
    indices: np.ndarray
    labels: np.ndarray

    def __getitem__(self, part: slice) -> "LabelledImages":
        return LabelledImages(self.source, self.indices[part], self.labels[part])


@dataclass(frozen=True)
class KnnMonitor:
    config: Config
    bank: LabelledImages
    queries: LabelledImages

    def score(self, embed: Embed, world: World, device: torch.device, workers: Workers) -> float:
        """Top-1 accuracy in percent. Every rank must call it."""
        (bank, bank_labels), (queries, truth) = (
            self._features(images, embed, world, device, workers) for images in (self.bank, self.queries)
        )
        return 100 * int((knn_predict(bank, bank_labels, queries, self.config.eval.k) == truth).sum()) / len(truth)

    def _features(
        self, images: LabelledImages, embed: Embed, world: World, device: torch.device, workers: Workers
    ) -> tuple[Tensor, Tensor]:
        # Batches are padded: sharded weights need as many passes on every rank, and compiled ones the same shape.
        size = 2 * self.config.batch.micro
        each = -(-len(images.indices) // (size * world.size))
        read = partial(_read_views, self.config, images, size)
        features, labels = [], []
        for pixels, batch_labels in prefetch(read, range(world.rank * each, (world.rank + 1) * each), workers):
            stats = self.config.data.mean, self.config.data.std
            views = finish_crops(
                pixels.to(device), None, ColourDraws(), *stats, torch.float32, unit_range=self.config.unit_range
            )
            features.append(embed(views).float())
            labels.append(batch_labels.to(device))
            barrier()  # a sign of life for the watchdog, which unsharded weights would not give
        all_features, all_labels = concatenate_ranks(torch.cat(features)), concatenate_ranks(torch.cat(labels))
        real = all_labels != UNLABELLED
        if not real.any():
            raise UserError("none of the images for k-NN could be read; check eval.train and eval.val")
        return all_features[real], all_labels[real]


def build_monitor(config: Config, data: Source) -> KnnMonitor | None:
    """None where the settings ask for no score, or only for a hold-out of images that have no classes."""
    settings = config.eval
    val = settings.val or (SAMPLE_TEST if (settings.train or config.data.path) == SAMPLE_TRAIN else None)
    if not val and not settings.holdout:
        if settings.train:
            raise UserError("eval.train needs eval.val=FOLDER or eval.holdout=SHARE to say what is scored")
        return None
    voters = open_source(settings.train, "eval.train", config.data) if settings.train else data
    if len(voters.classes) < 2:
        if not val and not settings.train:
            return None
        path = settings.train or config.data.path
        raise UserError(f"k-NN needs voters in two or more class folders, which {path} lacks; give eval.train=FOLDER")
    bank = _some_labelled(voters, settings.max_train + settings.max_val)
    if val:
        scored = open_source(val, "eval.val", config.data)
        if not set(scored.classes) & set(voters.classes):
            raise UserError(f"eval.val={val} has none of the voters' class folders, such as {voters.classes[0]}")
        queries = _some_labelled(scored, settings.max_val)
        # Classes are matched by name. One that no voter has gets a number that is never predicted.
        renumbered = match_classes(scored.classes, voters.classes, absent=len(voters.classes))
        queries = replace(queries, labels=renumbered[queries.labels])
    else:
        held_out = min(max(int(settings.holdout * len(bank.indices)), 1), settings.max_val)
        queries, bank = bank[:held_out], bank[held_out:]
    if not len(bank.indices) or not len(queries.indices):
        raise UserError("too few of the images for k-NN have labels; give labelled ones as eval.train and eval.val")
    return KnnMonitor(config, bank[: settings.max_train], queries)


def _some_labelled(source: Source, wanted: int) -> LabelledImages:
    """Not by the run's seed, so that runs are scored on the same images."""
    indices = stream_indices(0, len(source), 0, min(max(wanted, _LEAST_TRIED), len(source)))
    labels = source.labels(indices)
    return LabelledImages(source, indices[labels != UNLABELLED], labels[labels != UNLABELLED])[:wanted]


def _read_views(config: Config, images: LabelledImages, size: int, batch: int) -> tuple[Tensor, Tensor]:
    side, channels, share = config.crops.global_size, config.model.channels, config.eval.crop_share
    decoding = Decoding(channels, config.data.max_pixels, 1, math.ceil(2 * side / share), config.unit_range)
    views, labels = [torch.zeros(channels, side, side, dtype=torch.uint8)] * size, torch.full([size], UNLABELLED)
    part = images[batch * size : (batch + 1) * size]
    for row, pixels in enumerate(ReadAhead(images.source).images(part.indices.tolist(), decoding)):
        if not isinstance(pixels, UnreadableImage):
            views[row], labels[row] = centre_view(as_tensor(pixels), side, share), int(part.labels[row])
    return stack_crops(views), labels
