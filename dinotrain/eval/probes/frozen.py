"""Probes that are solved on frozen CLS features, with no learning rate to choose."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval import metrics
from dinotrain.eval.cases import Cases, cases_of
from dinotrain.eval.labelled import LabelledImages
from dinotrain.inference.features import Inference

_EPISODES, _MOST_ITERATIONS = 20, 1000


def frozen_probe(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> dict[str, Any]:
    learnt, scored = cases_of(run, settings, train, "train"), cases_of(run, settings, val, "val")
    solve = _few_shot if settings.task == "fewshot" else _solved
    return on_main_rank_patiently(lambda: solve(settings, learnt, scored, run.device)) | {"scored": len(scored.targets)}


def logistic_logits(
    x: np.ndarray, targets: np.ndarray, others: np.ndarray, l2: float, device: torch.device
) -> np.ndarray:
    """Of `others`. `targets` are classes from 0, or [cases, labels] of 0 and 1. `l2` is scikit-learn's 1 / C."""
    inputs, truth = torch.from_numpy(x).to(device), torch.from_numpy(targets).to(device)
    outputs = targets.shape[1] if targets.ndim == 2 else int(targets.max()) + 1
    weight, bias = (inputs.new_zeros(shape, requires_grad=True) for shape in ((outputs, x.shape[1]), outputs))
    optimizer = torch.optim.LBFGS(
        [weight, bias], 1, _MOST_ITERATIONS, None, 1e-8, 1e-13, history_size=20, line_search_fn="strong_wolfe"
    )
    error = F.binary_cross_entropy_with_logits if targets.ndim == 2 else F.cross_entropy

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = (error(F.linear(inputs, weight, bias), truth, reduction="sum") + l2 / 2 * weight.square().sum()) / len(x)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return others @ weight.numpy(force=True).T + bias.numpy(force=True)


def _solved(settings: EvalSettings, train: Cases, val: Cases, device: torch.device) -> dict[str, Any]:
    mean, deviation = train.features.mean(0), train.features.std(0)
    x, others = ((cases.features - mean) / np.where(deviation > 0, deviation, 1) for cases in (train, val))
    if settings.task == "regression":
        offset = train.targets.mean(0)
        weight = np.linalg.solve(x.T @ x + settings.l2 * np.eye(x.shape[1]), x.T @ (train.targets - offset))
        score = metrics.of_numbers(val.targets, others @ weight + offset)
    elif settings.task == "multilabel":
        logits = logistic_logits(x, train.targets, others, settings.l2, device)
        score = metrics.of_labels(val.targets > 0, torch.from_numpy(logits).sigmoid().numpy())
    else:
        classes, numbers = _classes(train)
        is_binary = len(classes) == 2  # one logit, as in scikit-learn
        logits = logistic_logits(x, numbers[:, None] * 1.0 if is_binary else numbers, others, settings.l2, device)
        chances = np.zeros((len(others), classes[-1] + 1))
        chances[:, classes] = F.pad(torch.from_numpy(logits), (int(is_binary), 0)).softmax(1).numpy()
        ranks = chances.shape[1] <= metrics.MOST_CLASSES_RANKED
        score = metrics.of_classes(val.targets, chances.argmax(1), chances if ranks else None)
    return metrics.with_intervals(score, val.groups, settings.bootstrap, settings.seed)


def _few_shot(settings: EvalSettings, train: Cases, val: Cases, device: torch.device) -> dict[str, Any]:
    """The nearest class mean, among features that are centred on train and of length 1."""
    (classes, numbers), mean = _classes(train), train.features.mean(0)
    x, others = (F.normalize(torch.from_numpy(cases.features - mean)).numpy() for cases in (train, val))
    members = [np.flatnonzero(numbers == number) for number in range(len(classes))]
    if max(settings.shots) > (fewest := min(map(len, members))):
        raise UserError(f"a class of train has only {fewest} cases; give shots=[...] of at most that")
    found: dict[str, Any] = {"balanced_accuracy": {}, "deviation": {}, "episodes": _EPISODES}
    for shots in settings.shots:
        rng, scores = np.random.default_rng([settings.seed, shots]), []
        for _ in range(_EPISODES):
            means = np.stack([x[rng.choice(own, shots, replace=False)].mean(0) for own in members])
            predicted = classes[(2 * others @ means.T - (means**2).sum(1)).argmax(1)]
            scores.append(metrics.of_classes(val.targets, predicted)(np.ones(len(others)))["balanced_accuracy"])
        found["balanced_accuracy"][str(shots)], found["deviation"][str(shots)] = np.mean(scores), np.std(scores)
    return found


def _classes(train: Cases) -> tuple[np.ndarray, np.ndarray]:
    classes, numbers = np.unique(train.targets, return_inverse=True)
    if len(classes) < 2:
        raise UserError("the images to learn from are all of one class; hold fewer out, or give more")
    return classes, numbers
