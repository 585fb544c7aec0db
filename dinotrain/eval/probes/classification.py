"""What the tasks `linear` and `finetune` share: their training batches, and their top-1 and top-5 hits."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.data.augment.crops import as_tensor, random_region, resize_crop, stack_crops
from dinotrain.data.device_transfer import to_device
from dinotrain.data.read_ahead import ReadAhead
from dinotrain.distributed.collectives import all_gather_rows, all_reduce_sum
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UnreadableImage
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.unreadable import require_readable
from dinotrain.eval.probes.features import Extractor, rank_features
from dinotrain.eval.probes.result import ImagePredictions
from dinotrain.eval.probes.training import DrawnImage, ProbeSchedule
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.image_level import best_classes
from dinotrain.inference.views import Viewing
from dinotrain.utils.terminal import progress

# One step's features and labels on this rank, with an entry for each forward pass of the backbone.
MicroBatches = Iterable[tuple[Tensor, Tensor]]
_CROP_AREA = (0.08, 1.0)


class _StepViews(NamedTuple):
    pixels: Tensor  # the views of the readable images
    readable: list[int]  # their positions in the training set
    tried: list[int]
    read_errors: list[str]


class Hits(NamedTuple):
    """The results of one or more classifiers on the readable validation images of all ranks."""

    positions: np.ndarray  # [images], in the validation set
    top1: np.ndarray  # bool [images, classifiers]
    top5: np.ndarray  # bool [images, classifiers]
    answers: np.ndarray  # [images, classifiers, 2]: the predicted class, and its probability

    def predictions(self, val: LabelledImages, classifier: int) -> ImagePredictions:
        order = self.positions.argsort()
        return ImagePredictions(val[self.positions[order]], self.answers[order, classifier].astype(float))


def batches_from_features(
    run: Inference, schedule: ProbeSchedule, train: LabelledImages, features: Tensor, steps: range
) -> Iterator[MicroBatches]:
    """Yields each step's rows of `features`, which were computed beforehand for all of `train`."""
    labels = torch.from_numpy(train.labels)
    for step in progress(steps, "training", " steps", show=is_main()):
        rows = [image.position for image in schedule.rank_images(step)]
        if rows:
            yield [(features[rows].to(run.device), labels[rows].to(run.device))]
        else:
            yield []


def batches_from_images(
    run: Inference, schedule: ProbeSchedule, train: LabelledImages, extract: Extractor, augment: bool, steps: range
) -> Iterator[MicroBatches]:
    """Reads each step's images. The backbone encodes them as the caller goes through the micro-batches."""
    labels = torch.from_numpy(train.labels)
    micro_batch_size = run.settings.batch

    def read_step(step: int) -> _StepViews:
        return _read_views(run.viewing, train, schedule.rank_images(step), augment)

    def encode(views: _StepViews) -> MicroBatches:
        for start in range(0, len(views.readable), micro_batch_size):
            rows = slice(start, start + micro_batch_size)
            yield run.encode(extract, views.pixels[rows]), to_device(labels[views.readable[rows]], run.device)

    images_per_rank = math.ceil(schedule.batch_size / run.world.size)
    run.compile_if_worthwhile(schedule.steps * schedule.batch_size, min(micro_batch_size, images_per_rank))
    was_tried = np.zeros(len(train), bool)
    was_read = np.zeros(len(train), bool)
    end_of_first_epoch = steps.start + len(train) // schedule.batch_size
    for step, views in enumerate(run.load_each(read_step, steps, "training", " steps"), steps.start):
        run.read_errors.update(views.read_errors)
        was_tried[views.tried] = True
        was_read[views.readable] = True
        if step in (end_of_first_epoch, schedule.steps - 1):
            require_readable(train, _set_on_any_rank(was_read), "train", _set_on_any_rank(was_tried))
        yield encode(views)


def _read_views(viewing: Viewing, train: LabelledImages, drawn: list[DrawnImage], augment: bool) -> _StepViews:
    tried = [image.position for image in drawn]
    images = ReadAhead(train.source).images(train.indices[tried].tolist(), viewing.decoding(zoom=2))
    views = []
    readable = []
    read_errors = []
    for (position, rng), pixels in zip(drawn, images, strict=True):
        if isinstance(pixels, UnreadableImage):
            read_errors.append(str(pixels))
            continue
        image = as_tensor(pixels)
        views.append(_random_crop_and_flip(image, viewing.size, rng) if augment else viewing.view(image))
        readable.append(position)
    stacked = stack_crops(views) if views else torch.empty(0)
    return _StepViews(stacked, readable, tried, read_errors)


def _random_crop_and_flip(image: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    view = resize_crop(random_region(image, _CROP_AREA, rng), size)
    return view.flip(-1) if rng.random() < 0.5 else view


def _set_on_any_rank(flags: np.ndarray) -> np.ndarray:
    """Returns the positions at which any rank has its flag set."""
    return all_reduce_sum(torch.from_numpy(flags).int()).nonzero()[:, 0].numpy()


@torch.no_grad()
def validation_hits(
    run: Inference, val: LabelledImages, extract: Extractor, classify: Callable[[Tensor], Tensor], classifiers: int
) -> Hits:
    """`classify` maps features to logits [images, classifiers, classes]. Every rank must call this."""
    positions, features = rank_features(run, val, "val", extract)
    truth = torch.from_numpy(val.labels)[positions]
    top1 = torch.zeros(len(positions), classifiers, dtype=torch.uint8)
    top5 = torch.zeros_like(top1)
    answers = torch.zeros(len(positions), classifiers, 2)
    for start in range(0, len(positions), run.settings.batch):
        rows = slice(start, start + run.settings.batch)
        logits = classify(features[rows].to(run.device))
        top_classes = logits.topk(min(5, logits.shape[2])).indices.cpu()
        is_right = top_classes == truth[rows, None, None]
        top1[rows] = is_right[..., 0]
        top5[rows] = is_right.any(2)
        answers[rows] = best_classes(logits.softmax(2)).cpu()
    return Hits(
        positions=all_gather_rows(positions).numpy(),
        top1=all_gather_rows(top1).bool().numpy(),
        top5=all_gather_rows(top5).bool().numpy(),
        answers=all_gather_rows(answers).numpy(),
    )


def percent_right(hits: np.ndarray) -> float:
    return 100 * int(hits.sum()) / len(hits)
