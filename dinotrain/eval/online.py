"""Scores and pictures during a training run. They use small sets of images, which the ranks share."""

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
from dinotrain.data.device_transfer import to_device
from dinotrain.data.folders.splits import refuse_splits_as_classes, splits_as_classes
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.loader_failures import read_together
from dinotrain.data.metadata.cells import DoubtfulCell
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.data.sources.with_metadata import UnusableTable, refuse_shared_rows
from dinotrain.distributed.collectives import all_gather, all_reduce_sum
from dinotrain.distributed.ranks import World, is_main
from dinotrain.errors import UserError, warning
from dinotrain.eval.datasets.labelled import CannotHoldOut, LabelledImages, fixed_shuffle, held_out_count
from dinotrain.eval.datasets.leakage import find_overlap
from dinotrain.eval.datasets.masks import AmbiguousMaskValue
from dinotrain.eval.datasets.unreadable import TooManyUnreadable, require_readable, require_readable_labels
from dinotrain.eval.knn import knn_predict
from dinotrain.eval.probes.online_segmentation import OnlineSegmentation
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


@dataclass(frozen=True)
class OnlineKnn:
    """k-NN classification of the `queries` by the labels of the `bank`."""

    config: Config
    bank: LabelledImages
    queries: LabelledImages

    def score(self, embed: Callable[[Tensor], Tensor], world: World, device: torch.device, workers: Workers) -> float:
        """Returns the top-1 accuracy in percent. `embed` maps normalised images to [N, D]. All ranks must call this."""
        config = self.config

        def features_and_labels(images: LabelledImages, set_name: str) -> tuple[Tensor, Tensor]:
            rank_features = []
            rank_readable = []
            for views, readable in _padded_batches(config, images.source, images.indices, world, device, workers):
                rank_features.append(embed(views).float())
                rank_readable.append(readable)
            features = all_gather(torch.cat(rank_features))
            positions = all_gather(torch.cat(rank_readable)).nonzero()[:, 0]
            require_readable(images, positions.numpy(force=True), set_name)
            labels = torch.from_numpy(images.labels).to(device).long()
            return features[positions], labels[positions]

        bank, bank_labels = features_and_labels(self.bank, "the voters")
        queries, truth = features_and_labels(self.queries, "the scored set")
        predicted = knn_predict(bank, bank_labels, queries, config.eval.k)
        return 100 * int((predicted == truth).sum()) / len(truth)


@dataclass(frozen=True)
class OnlineEvaluation:
    config: Config
    data: Source  # The diagnostics and the pictures use these training images.
    knn: OnlineKnn | None
    dense: OnlineSegmentation | None
    notices: list[str] = field(default_factory=list)

    @torch.no_grad()
    def look(self, network: Network, world: World, device: torch.device, workers: Workers) -> Findings:
        """Scores `network`, and draws its features. Every rank must call this."""
        scores = {}
        warnings = []
        if self.knn:
            knn = replace(self.knn, config=self.config)  # Several students share the images, but not their settings.
            try:
                scores["knn"] = knn.score(lambda images: network.features(images).cls, world, device, workers)
            except TooManyUnreadable as error:  # Every rank raises it.
                warnings.append(warning(f"no k-NN: {error}"))
        if self.dense:
            scores["dense_miou"] = self.dense.score(self.config, network, world, device, workers)

        diagnostics, examples = self._diagnose(network, world, device, workers)
        can_draw = is_main() and examples and all(example.patches.isfinite().all() for example in examples)
        pictures = training_pictures(examples) if can_draw else {}
        return Findings(scores | diagnostics, pictures, warnings)

    def _diagnose(
        self, network: Network, world: World, device: torch.device, workers: Workers
    ) -> tuple[dict[str, float], list[ImageFeatures]]:
        """Returns the means of `dense_diagnostics`, and the features of this rank's first few images."""
        config = self.config
        indices = fixed_shuffle(len(self.data), _DIAGNOSED_IMAGES)
        totals = torch.zeros(1 + len(_DIAGNOSTICS), device=device)  # The first entry counts the images.
        examples: list[ImageFeatures] = []
        for views, readable in _padded_batches(config, self.data, indices, world, device, workers):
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
        is_compiled = self.config.compute.wants_compiling(views.is_cuda)
        eager_mode = torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
        with eager_mode, cls_attention(network.backbone, self.config.model.has_attention) as attention_maps:
            cls, patches = network.features(views)
        attention = attention_maps[0] if attention_maps else None
        return Features(cls.float(), patches.float()), attention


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


def _padded_batches(
    config: Config, source: Source, indices: np.ndarray, world: World, device: torch.device, workers: Workers
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields this rank's normalised views, and which of them are readable images.

    The batches are padded, because sharded weights need the same number of forward passes on every rank, and
    compiled blocks need the same shape.
    """
    viewing = Viewing.of_run(config)
    batch_size = 2 * config.batch.micro
    images_per_rank = math.ceil(len(indices) / (batch_size * world.size)) * batch_size
    starts = range(world.rank * images_per_rank, (world.rank + 1) * images_per_rank, batch_size)
    batches = prefetch(
        lambda start: viewing.read(source, indices[start : start + batch_size].tolist(), batch_size), starts, workers
    )
    for views in read_together(batches):
        yield viewing.on_device(views.pixels, device), to_device(views.readable, device)


def build_evaluation(config: Config, data: Source, resumes: bool = False) -> OnlineEvaluation:
    """Finds the images for the scores that the `eval.*` settings ask for.

    A run that `resumes` may have begun before these checks existed. It continues without a score that would mislead,
    where a new run would be refused.
    """
    notices: list[str] = []
    dense = None
    if config.eval.dense:
        try:
            dense = OnlineSegmentation.of(config.eval.dense, config)
        except (AmbiguousMaskValue, CannotHoldOut) as error:
            if not resumes:
                raise
            notices.append(warning(f"no dense score: {error}"))
    knn = None
    try:
        knn = build_knn(config, data)
    except (TooManyUnreadable, CannotHoldOut) as error:
        notices.append(warning(f"no k-NN: {error}"))
    except (DoubtfulCell, UnusableTable) as error:
        if (config.eval.train or config.eval.val) and not resumes:
            raise
        notices.append(warning(f"no k-NN: {error}"))
    if knn and config.eval.val:
        knn, overlap_notices = _without_overlap(knn, config, resumes)
        notices += overlap_notices
    return OnlineEvaluation(config, data, knn, dense, notices)


def _without_overlap(knn: OnlineKnn, config: Config, resumes: bool) -> tuple[OnlineKnn | None, list[str]]:
    """Takes the queries' images and groups out of the bank. Returns what is left, and notices for the user."""
    overlap = find_overlap(knn.bank, knn.queries, config.data)
    if not overlap:
        return knn, []
    bank_key = "eval.train" if config.eval.train else "data.path"
    leaves_nothing = overlap.is_shared.all()
    if not resumes and (config.eval.overlap == "refuse" or leaves_nothing):
        raise overlap.refusal("eval.", bank_key)

    consequence = "there is no k-NN" if leaves_nothing else "those do not vote"
    notice = f"{overlap.describe(bank_key, 'eval.val')}; {consequence}"
    if config.eval.overlap != "drop":
        notice = warning(f"{notice}, and earlier scores were too high")
    remaining = None if leaves_nothing else replace(knn, bank=knn.bank[~overlap.is_shared])
    return remaining, [notice]


def build_knn(config: Config, data: Source) -> OnlineKnn | None:
    """Returns None if the settings ask for no score, or only for a hold-out of training images without classes."""
    settings = config.eval
    bank_path = settings.train or config.data.path
    val = settings.val
    if not val and bank_path == SAMPLE_TRAIN:
        val = SAMPLE_TEST
    if not val and not settings.holdout:
        if settings.train:
            raise UserError("eval.train needs eval.val=FOLDER or eval.holdout=SHARE to say what is scored")
        return None

    source = _open_like_training_data(settings.train, "eval.train", config, data) if settings.train else data
    _require_certain_labels(source)
    if not val and not settings.train and (len(source.classes) < 2 or splits_as_classes(source)):
        return None
    bank = _choose_bank(config, source, str(bank_path))
    if val:
        val_source = _open_like_training_data(val, "eval.val", config, data)
        queries = _choose_queries(config, val_source, val, source)
    else:
        bank, queries = _hold_out_queries(config, bank)
    if not len(bank) or not len(queries):
        raise UserError("too few of the images for k-NN have labels; give labelled ones as eval.train and eval.val")
    return OnlineKnn(config, bank[: settings.max_train], queries)


def _open_like_training_data(path: str, key: str, config: Config, data: Source) -> Source:
    # A selection or a pack stores its window and scale, which `config.data` then lacks.
    reader_settings = reading_of(data).applied_to(config.data)
    return open_source(path, key, reader_settings, plugins=config)


def _choose_bank(config: Config, source: Source, path: str) -> LabelledImages:
    """Takes enough images for the queries too, because those may be held out from them."""
    refuse_splits_as_classes(source, path, "eval.train", "eval.val")
    if len(source.classes) < 2:
        raise UserError(f"k-NN needs voters in two or more class folders, which {path} lacks; give eval.train=FOLDER")
    bank = LabelledImages.some_of(source, config.eval.max_train + config.eval.max_val)
    require_readable_labels(bank, "the voters")
    return bank


def _choose_queries(config: Config, source: Source, path: str, bank_source: Source) -> LabelledImages:
    _require_certain_labels(source)
    if not set(source.classes) & set(bank_source.classes):
        raise UserError(f"eval.val={path} has none of the voters' class folders, such as {bank_source.classes[0]}")
    if path != (config.eval.train or config.data.path):
        refuse_shared_rows(bank_source, source)
    queries = LabelledImages.some_of(source, config.eval.max_val)
    require_readable_labels(queries, "eval.val")
    return queries.in_classes_of(bank_source)


def _hold_out_queries(config: Config, images: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
    if len(images) < 2:
        return images, images[:0]
    settings = config.eval
    count = min(held_out_count(settings.holdout, len(images)), settings.max_val)
    return images.hold_out(count, config.data, settings.max_train, settings.max_val)


def _require_certain_labels(source: Source) -> None:
    for part in parts_of(source):
        if part.source.label_doubt:
            raise DoubtfulCell(part.source.label_doubt)
