"""Logistic regression with an L2 penalty, where `l2` is scikit-learn's 1 / C.

On a CPU, scikit-learn solves it. On a GPU, PyTorch's L-BFGS minimises the same objective, because scikit-learn's GPU
support is experimental and needs an environment variable that is set before SciPy is imported. The verdict
uses PyTorch on every device, so that a training run needs no scikit-learn.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Stopping(NamedTuple):
    """The solver stops after this many iterations, or when the gradient is this small."""

    iterations: int
    gradient: float


_EXACT = Stopping(1000, 1e-8)  # With a small `l2`, a looser tolerance stops early enough to change predictions.


def class_probabilities(
    train: np.ndarray, labels: np.ndarray, val: np.ndarray, l2: float, device: torch.device
) -> np.ndarray:
    """Fits the features `train` to `labels`, which number two or more classes from 0. Returns [val, classes]."""
    if device.type == "cpu":
        return _sklearn_probabilities(train, labels, val, l2)
    return lbfgs_class_probabilities(train, labels, val, l2, device)


def label_probabilities(
    train: np.ndarray, labels: np.ndarray, val: np.ndarray, l2: float, device: torch.device
) -> np.ndarray:
    """Fits the features `train` to each column of `labels`, which hold 0 and 1. Returns [val, labels]."""
    if device.type != "cpu":
        return _lbfgs_logits(train, labels, val, l2, device, _EXACT).sigmoid().numpy()
    probabilities = np.empty((len(val), labels.shape[1]))
    for number, column in enumerate(labels.T):
        if column.min() == column.max():  # scikit-learn refuses a single class.
            probabilities[:, number] = column[0]
        else:
            probabilities[:, number] = _sklearn_probabilities(train, column, val, l2)[:, 1]
    return probabilities


def _sklearn_probabilities(train: np.ndarray, labels: np.ndarray, val: np.ndarray, l2: float) -> np.ndarray:
    # Importing scikit-learn takes about a second, which the other tasks should not pay.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=1 / l2, tol=_EXACT.gradient, max_iter=_EXACT.iterations)
    with warnings.catch_warnings():
        # With few samples in each class, it suspects a regression problem.
        warnings.filterwarnings("ignore", "The number of unique classes")
        # The limit on iterations is part of the protocol, and users cannot follow the advice to raise it.
        warnings.filterwarnings("ignore", category=ConvergenceWarning)
        model.fit(train, labels)
    return model.predict_proba(val)


def lbfgs_class_probabilities(
    train: np.ndarray, labels: np.ndarray, val: np.ndarray, l2: float, device: torch.device, stopping: Stopping = _EXACT
) -> np.ndarray:
    """Like `class_probabilities`, but uses PyTorch on any device."""
    if labels.max() > 1:
        return _lbfgs_logits(train, labels, val, l2, device, stopping).softmax(1).numpy()
    # Two classes share one logit, as in scikit-learn. The first class's logit is 0.
    logits = _lbfgs_logits(train, labels[:, None].astype(float), val, l2, device, stopping)
    return F.pad(logits, (1, 0)).softmax(1).numpy()


def _lbfgs_logits(
    train: np.ndarray, labels: np.ndarray, val: np.ndarray, l2: float, device: torch.device, stopping: Stopping
) -> Tensor:
    """Returns the logits of `val`, on the CPU. `labels` are class numbers, or [samples, labels] of 0 and 1."""
    is_multilabel = labels.ndim == 2
    outputs = labels.shape[1] if is_multilabel else int(labels.max()) + 1
    loss_function = F.binary_cross_entropy_with_logits if is_multilabel else F.cross_entropy
    inputs = torch.from_numpy(train).to(device)
    truth = torch.from_numpy(labels).to(device)
    weight = inputs.new_zeros(outputs, train.shape[1], requires_grad=True)
    bias = inputs.new_zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=stopping.iterations,
        tolerance_grad=stopping.gradient,
        tolerance_change=1e-13,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        error = loss_function(F.linear(inputs, weight, bias), truth, reduction="sum")
        loss = (error + l2 / 2 * weight.square().sum()) / len(train)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return F.linear(torch.from_numpy(val), weight.detach().cpu(), bias.detach().cpu())
