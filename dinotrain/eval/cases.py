"""What a probe on frozen features learns from and is scored on: images, or the pools of a slide or a patient."""

import re
from typing import NamedTuple

import numpy as np

from dinotrain.config.inference import EvalSettings
from dinotrain.data.sources.base import UNLABELLED, Column, Source
from dinotrain.errors import UserError
from dinotrain.eval.inference import Inference
from dinotrain.eval.labelled import LabelledImages
from dinotrain.eval.probes.neighbours import all_features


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
    numbers = {name: column.numbers() for name, column in columns.items()}
    (first, *others) = columns.values()
    is_list = numbers[settings.targets[0]] is None or (names is not None and names != settings.targets)
    if settings.task == "multilabel" and not others and is_list:
        lists = [{one.strip() for one in re.split("[|;]", value)} - {""} for value in first.values]
        names = names or sorted(set().union(*lists))
        rows = [[float(name in own) for name in names] for own in lists]
        return _of_described(source, np.array([*rows, [0] * len(names)])[first.codes]), names
    for name, values in numbers.items():
        if values is None:
            odd = next(one for one in columns[name].values if Column([one], np.zeros(1, int)).numbers() is None)
            raise UserError(f"the column {name!r} must hold numbers, and holds {odd!r}")
        if settings.task == "multilabel" and (odd_values := set(np.unique(values[~np.isnan(values)])) - {0, 1}):
            raise UserError(f"the column {name!r} must hold 0 or 1, and holds {min(odd_values):g}")
    targets = np.stack([values for values in numbers.values() if values is not None], axis=1)
    if settings.task == "multilabel":  # such tables leave a finding blank where it was not mentioned
        targets = _of_described(source, np.nan_to_num(targets))
    return targets, settings.targets


def _of_described(source: Source, targets: np.ndarray) -> np.ndarray:
    return np.where(source.undescribed()[:, None], np.nan, targets)
