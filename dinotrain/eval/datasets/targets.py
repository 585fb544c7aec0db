"""What a probe on frozen features learns from and is scored on: images, or the pools of a slide or a patient."""

import re
from typing import NamedTuple

import numpy as np

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.sources.base import UNLABELLED, Column, Source
from dinotrain.data.sources.cells import check_classes, numbers_of, required_numbers, value_of
from dinotrain.errors import UserError
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.probes.neighbours import all_features
from dinotrain.inference.features import Inference


class Cases(NamedTuple):
    features: np.ndarray  # float64 [cases, D]
    targets: np.ndarray  # a class each, or [cases, targets]
    groups: np.ndarray


def cases_of(run: Inference, settings: EvalSettings, images: LabelledImages, what: str) -> Cases:
    features, places = all_features(run, images, what)
    images = images[places.numpy()]
    cases = Cases(features.double().numpy(), images.labels, images.group_codes(settings.pool))
    if not settings.pool:
        return cases
    column = pool_column(images.source, settings.pool, images.indices)
    pools, firsts, owners = np.unique(column.codes, return_index=True, return_inverse=True)
    differs = (cases.targets != cases.targets[firsts][owners]).reshape(len(owners), -1).any(1)
    if differs.any():
        name = column.values[pools[owners[differs.argmax()]]]
        raise UserError(f"pool={settings.pool} joins images with different labels, as in {name!r}")
    sums = np.zeros((len(pools), features.shape[1]))
    np.add.at(sums, owners, cases.features)
    return Cases(sums / np.bincount(owners)[:, None], cases.targets[firsts], cases.groups[firsts])


def pool_column(source: Source, name: str, indices: np.ndarray) -> Column:
    column = source.column(name)
    if (missing := indices[column.codes[indices] == UNLABELLED]).size:
        raise UserError(f"pool={name} has no value for {source.locate(int(missing[0]))}")
    return column._replace(codes=column.codes[indices])


def targets_of(source: Source, settings: EvalSettings, names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    """[images, targets], with NaN where an image has none, and their names. `names` are those that train has."""
    columns = {name: source.column(name) for name in settings.targets}
    (first_name, first), *others = columns.items()
    if settings.task == "multilabel" and not others and _holds_lists(first, first_name, names):
        lists = [{value_of(one) for one in re.split("[|;]", value)} - {""} for value in first.values]
        findings = sorted(set().union(*lists))
        _check_findings(findings, first_name)
        names = names or findings
        rows = [[float(name in own) for name in names] for own in lists]
        return _of_described(source, np.array([*rows, [0] * len(names)])[first.codes]), names
    numbers = {name: required_numbers(column, name) for name, column in columns.items()}
    for name, values in numbers.items():
        if settings.task == "multilabel" and (odd_values := set(np.unique(values[~np.isnan(values)])) - {0, 1}):
            raise UserError(f"the column {name!r} must hold 0 or 1, and holds {min(odd_values):g}")
    targets = np.stack(list(numbers.values()), axis=1)
    if settings.task == "multilabel":  # such tables leave a finding blank where it was not mentioned
        targets = _of_described(source, np.nan_to_num(targets))
    return targets, settings.targets


def _holds_lists(column: Column, name: str, names: list[str] | None) -> bool:
    """Of findings, like `effusion|nodule`. A column of 0 and 1 stays one finding, whatever odd cell it has."""
    if names is not None:
        return names != [name]
    if any(re.search(r"\w\s*[|;]\s*\w", value) for value in column.values):
        return True
    return numbers_of(column, name) is None


def _check_findings(findings: list[str], column: str) -> None:
    check_classes(findings, f"the column {column!r}")
    known = set(findings)
    for name in findings:
        parts = [part.strip() for part in name.split(",")]
        if name.startswith("[") or (len(parts) > 1 and known.intersection(parts)):
            raise UserError(f"the column {column!r} holds {name!r}; write several findings as a|b")


def _of_described(source: Source, targets: np.ndarray) -> np.ndarray:
    return np.where(source.undescribed()[:, None], np.nan, targets)
