"""Scores a backbone at 112 px. This shares no scoring code with the comparison that a run reports."""

from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import dinotrain
from benchmarks.quality.adapting.baseline import SIZE
from dinotrain.eval.knn import knn_predict
from dinotrain.models.backbone import Backbone

_NEIGHBOURS = 20
_LOGISTIC_C = 0.03
_SHOTS = 5
_DRAWS = 50


def score_model(model: str, train: Path, scored: Path) -> dict[str, float]:
    backbone = dinotrain.load_backbone(model).bfloat16()
    return score_features(*embed(backbone, train), *embed(backbone, scored))


@torch.no_grad()
def embed(backbone: Backbone, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the CLS features and the labels of the images in class folders."""
    dataset = ImageFolder(folder, dinotrain.preprocessing(backbone, SIZE))
    no_patches = torch.empty(0, dtype=torch.long)
    features = [backbone(images, patch_indices=no_patches).cls for images, _ in DataLoader(dataset, 32)]
    return torch.cat(features).float().numpy(), np.array(dataset.targets)


def score_features(train: np.ndarray, labels: np.ndarray, scored: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Return three accuracies in percent, and their mean as `score`."""
    scaler = StandardScaler().fit(train)
    probe = LogisticRegression(C=_LOGISTIC_C, max_iter=1000).fit(scaler.transform(train), labels)
    bank = normalize(train - train.mean(0))
    queries = normalize(scored - train.mean(0))
    voted = knn_predict(torch.from_numpy(bank), torch.from_numpy(labels), torch.from_numpy(queries), _NEIGHBOURS)
    accuracies = {
        "knn": np.mean(voted.numpy() == truth),
        "logistic": probe.score(scaler.transform(scored), truth),
        "few_shot": _few_shot(bank, labels, queries, truth),
    }
    accuracies["score"] = np.mean(list(accuracies.values()))
    return {name: 100 * float(accuracy) for name, accuracy in accuracies.items()}


def _few_shot(bank: np.ndarray, labels: np.ndarray, queries: np.ndarray, truth: np.ndarray) -> float:
    """The accuracy of the nearest class mean, over draws of a few images of each class."""
    generator = np.random.default_rng(0)
    rows_by_class = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    accuracies = []
    for _ in range(_DRAWS):
        means = [bank[generator.choice(rows, _SHOTS, replace=False)].mean(0) for rows in rows_by_class]
        predicted = (queries @ normalize(means).T).argmax(1)
        accuracies.append(np.mean(predicted == truth))
    return float(np.mean(accuracies))
