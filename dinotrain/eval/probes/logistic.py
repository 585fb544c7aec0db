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
_CERTAIN_LOGIT = 100


class LinearModel(NamedTuple):
    weight: Tensor  # float64 [outputs, D], on the CPU
    bias: Tensor


def fit_classes(train: np.ndarray, labels: np.ndarray, l2: float, device: torch.device) -> LinearModel:
    """Fits the features `train` to `labels`, which number two or more classes from 0. Each class gets a logit."""
    if device.type == "cpu":
        return _with_first_class(_fit_with_sklearn(train, labels, l2))
    return _fit_classes_with_lbfgs(train, labels, l2, device, _EXACT)


def fit_labels(train: np.ndarray, labels: np.ndarray, l2: float, device: torch.device) -> LinearModel:
    """Fits the features `train` to each column of `labels`, which hold 0 and 1."""
    if device.type != "cpu":
        return _fit_with_lbfgs(train, labels, l2, device, _EXACT)
    weight = torch.zeros(labels.shape[1], train.shape[1], dtype=torch.float64)
    bias = torch.zeros(labels.shape[1], dtype=torch.float64)
    for number, column in enumerate(labels.T):
        if column.min() == column.max():  # scikit-learn refuses a single class.
            bias[number] = _CERTAIN_LOGIT if column[0] else -_CERTAIN_LOGIT
        else:
            weight[number], bias[number] = _fit_with_sklearn(train, column, l2)
    return LinearModel(weight, bias)


def _fit_with_sklearn(train: np.ndarray, labels: np.ndarray, l2: float) -> LinearModel:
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
    return LinearModel(torch.from_numpy(model.coef_).contiguous(), torch.from_numpy(model.intercept_).contiguous())


def lbfgs_class_probabilities(
    train: np.ndarray, labels: np.ndarray, val: np.ndarray, l2: float, device: torch.device, stopping: Stopping = _EXACT
) -> np.ndarray:
    """Fits as `fit_classes` does, but with PyTorch on any device. Returns the probabilities [val, classes]."""
    model = _fit_classes_with_lbfgs(train, labels, l2, device, stopping)
    return F.linear(torch.from_numpy(val), *model).softmax(1).numpy()


def _fit_classes_with_lbfgs(
    train: np.ndarray, labels: np.ndarray, l2: float, device: torch.device, stopping: Stopping
) -> LinearModel:
    targets = labels if labels.max() > 1 else labels[:, None].astype(float)
    return _with_first_class(_fit_with_lbfgs(train, targets, l2, device, stopping))


def _with_first_class(model: LinearModel) -> LinearModel:
    """Two classes share one logit, as in scikit-learn. This gives the first class the logit 0."""
    if len(model.bias) > 1:
        return model
    return LinearModel(F.pad(model.weight, (0, 0, 1, 0)), F.pad(model.bias, (1, 0)))


def _fit_with_lbfgs(
    train: np.ndarray, labels: np.ndarray, l2: float, device: torch.device, stopping: Stopping
) -> LinearModel:
    """`labels` are class numbers, or [samples, labels] of 0 and 1."""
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
    return LinearModel(weight.detach().cpu(), bias.detach().cpu())
