"""Scores and pictures during a training run. They use small sets of images, which the ranks share."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.data.loader import Workers
from dinotrain.data.sources.base import Source
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import World, is_main
from dinotrain.errors import warning
from dinotrain.eval.datasets.labelled import LabelledImages, fixed_shuffle
from dinotrain.eval.datasets.unreadable import TooManyUnreadable, require_readable
from dinotrain.eval.knn import knn_predict
from dinotrain.eval.probes.online_segmentation import OnlineSegmentation
from dinotrain.eval.verdict.scores import MAX_IMAGES, Embedded, ImageScores, cross_validate, score_images
from dinotrain.inference.in_run import SharedReading
from dinotrain.inference.inside import cls_attention
from dinotrain.inference.views import Viewing
from dinotrain.models.backbone import Features
from dinotrain.models.network import Network
from dinotrain.report.pictures.drawing import visible
from dinotrain.report.pictures.features import (
    ImageFeatures,
    training_pictures,
)

_DIAGNOSED_IMAGES = 128
_PICTURED_IMAGES = 4
_DIAGNOSTICS = ("cls_patch_similarity", "patch_locality")


class Findings(NamedTuple):
    """The results of one evaluation during a run."""

    scores: dict[str, float]
    pictures: dict[str, Image.Image]  # Only the main rank has them.
    warnings: list[str]
    image_scores: list[ImageScores]  # With labels: at the run's size, and then perhaps at that of its starting weights.
    choice: ImageScores | None  # of the bank's images, which choose the best step


@dataclass(frozen=True)
class OnlineKnn:
    """k-NN classification of the `queries` by the labels of the `bank`."""

    config: Config
    bank: LabelledImages
    queries: LabelledImages

    def embed(
        self, encode: Callable[[Tensor], Tensor], viewing: Viewing, world: World, device: torch.device, workers: Workers
    ) -> tuple[Embedded, Embedded]:
        """Returns the bank and the queries. `encode` maps normalised images to [N, D]. All ranks must call this."""
        reading = SharedReading(viewing, 2 * self.config.batch.micro, world, device, workers)

        def embed_set(images: LabelledImages, set_name: str) -> Embedded:
            features, is_readable = reading.embed(encode, images.source, images.indices)
            positions = is_readable.nonzero()[:, 0].numpy(force=True)
            require_readable(images, positions, set_name)
            return Embedded(images, features).select(positions)

        return embed_set(self.bank, "the voters"), embed_set(self.queries, "the scored set")

    def accuracy(self, bank: Embedded, queries: Embedded) -> float:
        """Returns the top-1 accuracy on the features as they are, in percent."""
        labels = torch.from_numpy(bank.images.labels).to(bank.features.device).long()
        predicted = knn_predict(bank.features, labels, queries.features, self.config.eval.k)
        is_right = predicted.numpy(force=True) == queries.images.labels
        return 100 * int(is_right.sum()) / len(is_right)


@dataclass(frozen=True)
class OnlineEvaluation:
    config: Config
    data: Source  # The diagnostics and the pictures use these training images.
    knn: OnlineKnn | None
    dense: OnlineSegmentation | None
    notices: list[str] = field(default_factory=list)
    folds: tuple[LabelledImages, LabelledImages] | None = None  # the halves of the bank that choose the best step
    why_no_choice: str | None = None

    @torch.no_grad()
    def look(
        self, network: Network, world: World, device: torch.device, workers: Workers, source_size: int | None = None
    ) -> Findings:
        """Scores `network`, also at any `source_size`, and draws its features. Every rank must call this."""
        scores = {}
        warnings = []
        image_scores = []
        choice = None
        if self.knn:
            knn = replace(self.knn, config=self.config)  # Several students share the images, but not their settings.
            viewing = Viewing.of_run(self.config)
            try:
                bank, queries = knn.embed(lambda views: network.features(views).cls, viewing, world, device, workers)
            except TooManyUnreadable as error:  # Every rank raises it.
                warnings.append(warning(f"no k-NN: {error}"))
            else:
                image_scores.append(_score_on_main_rank(bank, queries, viewing.size, device))
                scores = _metrics(image_scores[0]) | {"knn": knn.accuracy(bank, queries)}
                choice = self._cross_validate(bank, viewing.size, device)
        if image_scores and source_size:
            try:
                image_scores.append(self._score_at(source_size, network, world, device, workers))
            except TooManyUnreadable as error:
                warnings.append(warning(f"no score at {source_size} px: {error}"))
        if self.dense:
            scores["dense_miou"] = self.dense.score(self.config, network, world, device, workers)

        diagnostics, examples = self._diagnose(network, world, device, workers)
        can_draw = is_main() and examples and all(example.patches.isfinite().all() for example in examples)
        pictures = training_pictures(examples) if can_draw else {}
        return Findings(scores | diagnostics, pictures, warnings, image_scores, choice)

    def _cross_validate(self, bank: Embedded, size: int, device: torch.device) -> ImageScores | None:
        if self.folds is None or not self.config.init.weights:
            return None
        halves = []
        for fold in self.folds:
            # The folds know their detected groups, and the bank knows which images were readable.
            _, in_fold, in_bank = np.intersect1d(fold.indices, bank.images.indices, return_indices=True)
            halves.append(Embedded(fold[in_fold], bank.features[in_bank]))
        first, second = halves
        if not (len(first.images) and len(second.images)):
            return None
        return on_main_rank_patiently(lambda: cross_validate(first, second, size, device))

    def _score_at(
        self, size: int, network: Network, world: World, device: torch.device, workers: Workers
    ) -> ImageScores:
        """Scores a few of the images at another size, which is not worth compiling for."""
        assert self.knn
        count = self.config.eval.source_size_images
        knn = OnlineKnn(self.config, self.knn.bank[:count], self.knn.queries[:count])
        viewing = replace(Viewing.of_run(self.config), size=size)
        with self._eager_mode(device):
            bank, queries = knn.embed(lambda views: network.features(views).cls, viewing, world, device, workers)
        return _score_on_main_rank(bank, queries, size, device)

    def _diagnose(
        self, network: Network, world: World, device: torch.device, workers: Workers
    ) -> tuple[dict[str, float], list[ImageFeatures]]:
        """Returns the means of `dense_diagnostics`, and the features of this rank's first few images."""
        config = self.config
        indices = fixed_shuffle(len(self.data), _DIAGNOSED_IMAGES)
        totals = torch.zeros(1 + len(_DIAGNOSTICS), device=device)  # The first entry counts the images.
        examples: list[ImageFeatures] = []
        reading = SharedReading(Viewing.of_run(config), 2 * config.batch.micro, world, device, workers)
        for views, readable in reading.batches(self.data, indices):
            features, attention = self._features_and_attention(network, views)
            rows = torch.cat([readable[:, None], dense_diagnostics(features)], 1)
            totals += rows[readable].sum(0)

            side = math.isqrt(features.patches.shape[1])
            for row in readable.nonzero()[: _PICTURED_IMAGES - len(examples), 0].tolist():
                rgb = visible(views[row].cpu(), config.data.mean, config.data.std)
                image_attention = None if attention is None else attention[row]
                examples.append(ImageFeatures.from_tokens(rgb, features.patches[row], image_attention, (side, side)))

        count, *sums = all_reduce_sum(totals).tolist()
        means = {}
        for name, total in zip(_DIAGNOSTICS, sums, strict=True):
            if count and math.isfinite(total):
                means[name] = total / count
        return means, examples

    def _features_and_attention(self, network: Network, views: Tensor) -> tuple[Features, Tensor | None]:
        # A hook records the attention, so this pass bypasses the compiled blocks.
        has_attention = self.config.model.has_attention
        with self._eager_mode(views.device), cls_attention(network.backbone, has_attention) as attention_maps:
            cls, patches = network.features(views)
        attention = attention_maps[0] if attention_maps else None
        return Features(cls.float(), patches.float()), attention

    def _eager_mode(self, device: torch.device) -> AbstractContextManager:
        is_compiled = self.config.compute.wants_compiling(device.type == "cuda")
        return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()


def _score_on_main_rank(bank: Embedded, scored: Embedded, size: int, device: torch.device) -> ImageScores:
    """The sets are in a random order, so their first images are a fair sample."""
    first = slice(MAX_IMAGES)
    return on_main_rank_patiently(lambda: score_images(bank.select(first), scored.select(first), size, device))


def _metrics(image_scores: ImageScores) -> dict[str, float]:
    means = image_scores.means()
    return {"score": means.pop("score")} | {f"score_{name}": mean for name, mean in means.items()}


def dense_diagnostics(features: Features) -> Tensor:
    """Returns [images, 2] with two signs of decaying patch features.

    The first is the patches' mean cosine with CLS, which rises as they decay. The second is how much more similar
    neighbouring patches are than patches half the image apart, which falls.
    """
    patches = F.normalize(features.patches, dim=-1)
    side = math.isqrt(patches.shape[1])
    grid = patches.unflatten(1, (side, side))

    def similarity_at(distance: int) -> Tensor:
        vertical = (grid[:, distance:] * grid[:, :-distance]).sum(-1).mean((1, 2))
        horizontal = (grid[:, :, distance:] * grid[:, :, :-distance]).sum(-1).mean((1, 2))
        return (vertical + horizontal) / 2

    cls_similarity = (patches @ F.normalize(features.cls, dim=-1)[..., None]).mean((1, 2))
    locality = similarity_at(1) - similarity_at(max(side // 2, 2))
    return torch.stack([cls_similarity, locality], 1)
