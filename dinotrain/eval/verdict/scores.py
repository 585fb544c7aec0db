"""Scores each image with three classifiers, on features that are standardised dimension by dimension.

A shift or a scaling of the features, such as another gain and bias in the last LayerNorm, therefore changes nothing.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.data.identity.record import digest_values
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.knn import knn_predict
from dinotrain.eval.probes.logistic import Stopping, lbfgs_class_probabilities

MAX_IMAGES = 10_000  # to learn from, and as many to score
_NEIGHBOURS = 20
_LOGISTIC_C = 0.03
_LOGISTIC_STOPPING = Stopping(iterations=200, gradient=1e-5)
_SHOTS = 5
_DRAWS = 50
_CONSTANT_BELOW = 1e-6  # A dimension whose deviation is this share of its mean holds only rounding noise.
_SAMPLED_IMAGES = 32


class Embedded(NamedTuple):
    """Readable images with their CLS features."""

    images: LabelledImages
    features: Tensor  # [images, D]

    def select(self, part: slice | np.ndarray) -> "Embedded":
        return Embedded(self.images[part], self.features[part])

    def in_stored_order(self) -> "Embedded":
        return self.select(self.images.indices.argsort())


@dataclass(frozen=True)
class ImageScores:
    """All that a paired comparison needs to know of one model."""

    identity: str  # A digest of the images and labels. Only scores with the same identity can be paired.
    image_size: int
    bank_images: int
    groups: list[int]  # of the scored images
    correct: dict[str, list[float]]  # For each classifier, how often it is right about each image, from 0 to 1.
    similarities: list[float]  # The cosines between a few of the images, which show whether the features have changed.

    def per_image(self) -> dict[str, np.ndarray]:
        """Returns each classifier's results in percent, and their mean as `score`."""
        parts = {name: 100 * np.array(values) for name, values in self.correct.items()}
        return {"score": np.mean(list(parts.values()), axis=0), **parts}

    def means(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.per_image().items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ImageScores":
        return cls(**{name: value for name, value in stored.items() if name != "format"})


def score_images(bank: Embedded, scored: Embedded, image_size: int, device: torch.device) -> ImageScores:
    """Fits the classifiers to `bank`, and applies them to `scored`. The order of the images does not matter."""
    bank = bank.in_stored_order()
    scored = scored.in_stored_order()
    bank_features, features = _standardise(bank.features.to(device), scored.features.to(device))
    classes, labels = torch.from_numpy(bank.images.labels).long().to(device).unique(return_inverse=True)
    truth = torch.from_numpy(scored.images.labels).to(device)

    predictions = {  # each [draws, images]
        "knn": knn_predict(bank_features, labels, features, _NEIGHBOURS)[None],
        "logistic": _logistic_predictions(bank_features, labels, features)[None],
        "few_shot": _few_shot_predictions(bank_features, labels, features),
    }
    correct = {}
    for name, predicted in predictions.items():
        times_right = (classes[predicted] == truth).sum(0).cpu().numpy()
        correct[name] = (times_right / len(predicted)).tolist()
    return ImageScores(
        identity=digest_values(_identify(bank.images), _identify(scored.images)),
        image_size=image_size,
        bank_images=len(bank.images),
        groups=scored.images.group_codes().tolist(),
        correct=correct,
        similarities=_sample_similarities(features),
    )


def cross_validate(first: Embedded, second: Embedded, image_size: int, device: torch.device) -> ImageScores:
    """Scores each of two sets, which share no group, with classifiers that were fitted to the other."""
    one = score_images(second, first, image_size, device)
    other = score_images(first, second, image_size, device)
    offset = max(one.groups) + 1
    return ImageScores(
        identity=one.identity,
        image_size=image_size,
        bank_images=min(one.bank_images, other.bank_images),
        groups=one.groups + [offset + group for group in other.groups],
        correct={name: one.correct[name] + other.correct[name] for name in one.correct},
        similarities=one.similarities + other.similarities,
    )


def _standardise(bank: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Uses the statistics of the bank. Constant dimensions, and values that are not finite, become 0."""
    bank = bank.double()
    mean = bank.mean(0)
    deviation = bank.std(0, correction=0)
    varies = deviation > _CONSTANT_BELOW * mean.abs()

    def standardise(features: Tensor) -> Tensor:
        values = (features - mean) / deviation
        return values.where(varies & values.isfinite(), 0)

    return standardise(bank), standardise(scored)


def _logistic_predictions(bank: Tensor, labels: Tensor, scored: Tensor) -> Tensor:
    if not labels.any():  # The solver refuses a single class.
        return labels.new_zeros(len(scored))
    probabilities = lbfgs_class_probabilities(
        bank.numpy(force=True),
        labels.numpy(force=True),
        scored.numpy(force=True),
        1 / _LOGISTIC_C,
        bank.device,
        _LOGISTIC_STOPPING,
    )
    return torch.from_numpy(probabilities.argmax(1)).to(bank.device)


def _few_shot_predictions(bank: Tensor, labels: Tensor, scored: Tensor) -> Tensor:
    """Returns the class with the nearest mean, for each draw of a few examples. The draws depend only on the labels."""
    bank = F.normalize(bank.float())
    scored = scored.float()
    label_array = labels.numpy(force=True)
    class_members = [np.flatnonzero(label_array == label) for label in range(label_array.max() + 1)]
    rng = np.random.default_rng(0)
    predictions = []
    for _ in range(_DRAWS):
        chosen = np.concatenate([rng.permutation(members)[:_SHOTS] for members in class_members])
        membership = F.one_hot(labels[chosen]).float()  # [examples, classes]
        class_directions = F.normalize(membership.T @ bank[chosen])
        predictions.append((scored @ class_directions.T).argmax(1))
    return torch.stack(predictions)


def _sample_similarities(features: Tensor) -> list[float]:
    stride = max(len(features) // _SAMPLED_IMAGES, 1)
    sample = F.normalize(features[::stride][:_SAMPLED_IMAGES])
    return (sample @ sample.T).triu(1).flatten().round(decimals=5).tolist()


def _identify(images: LabelledImages) -> str:
    names = [images.source.key(index) for index in images.indices[:_SAMPLED_IMAGES].tolist()]
    return digest_values(names, images.indices.astype(np.int64), images.labels.astype(np.int64))
