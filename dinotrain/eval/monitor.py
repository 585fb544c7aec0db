"""k-NN accuracy during a run, on a bounded set of labelled images that all ranks share out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema import Config
from dinotrain.data.colour import finish_crops
from dinotrain.data.colour_draws import ColourDraws
from dinotrain.data.crops import centre_view
from dinotrain.data.decode import UnreadableImage
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.sources import SAMPLE_TEST, SAMPLE_TRAIN, UNLABELLED, Source, open_source
from dinotrain.distributed import World, barrier, concatenate_ranks
from dinotrain.errors import UserError
from dinotrain.eval.knn import knn_predict

Embed = Callable[[Tensor], Tensor]  # normalised images to [N, D]


@dataclass(frozen=True)
class LabelledImages:
    source: Source
    indices: np.ndarray
    labels: np.ndarray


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
            features.append(embed(finish_crops(pixels.to(device), None, ColourDraws(), *stats, torch.float32)).float())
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
    voters = open_source(settings.train, "eval.train") if settings.train else data
    if len(voters.classes) < 2:
        if not val and not settings.train:
            return None
        path = settings.train or config.data.path
        raise UserError(f"k-NN needs voters in two or more class folders, which {path} lacks; give eval.train=FOLDER")
    bank = _shuffled_labelled(voters)
    if val:
        scored = open_source(val, "eval.val")
        if not set(scored.classes) & set(voters.classes):
            raise UserError(f"eval.val={val} has none of the voters' class folders, such as {voters.classes[0]}")
        queries = _shuffled_labelled(scored)[: settings.max_val]
    else:
        held_out = min(max(int(settings.holdout * len(bank)), 1), settings.max_val)
        scored, queries, bank = voters, bank[:held_out], bank[held_out:]
    bank = bank[: settings.max_train]
    # Classes are matched by name. One that no voter has gets a number that is never predicted.
    numbers = {name: number for number, name in enumerate(voters.classes)}
    renumbered = np.array([numbers.get(name, len(numbers)) for name in scored.classes])
    return KnnMonitor(
        config,
        LabelledImages(voters, bank, voters.labels[bank]),
        LabelledImages(scored, queries, renumbered[scored.labels[queries]]),
    )


def _shuffled_labelled(source: Source) -> np.ndarray:
    # Not the run's seed, so that runs are scored on the same images.
    return np.random.default_rng(0).permutation(np.flatnonzero(source.labels != UNLABELLED))


def _read_views(config: Config, images: LabelledImages, size: int, batch: int) -> tuple[Tensor, Tensor]:
    side, channels = config.crops.global_size, config.model.channels
    pixels, labels = torch.zeros(size, channels, side, side, dtype=torch.uint8), torch.full([size], UNLABELLED)
    part = slice(batch * size, (batch + 1) * size)
    for row, (index, label) in enumerate(zip(images.indices[part], images.labels[part], strict=True)):
        try:
            pixels[row] = centre_view(images.source.read(int(index), channels), side, config.eval.crop_share)
        except UnreadableImage:
            continue
        labels[row] = int(label)
    return pixels, labels
