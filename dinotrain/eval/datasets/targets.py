"""Reads the targets of multi-label classification and of regression from a source's columns."""

import re

import numpy as np

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.metadata.cells import check_classes, numbers_of, required_numbers, value_of
from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError


def targets_of(source: Source, settings: EvalSettings, train_names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    """Returns the targets [images, targets], with NaN where an image has none, and their names.

    For a validation set, `train_names` are the names that the training set gave.
    """
    columns = {name: source.column(name) for name in settings.targets}
    if settings.task != "multilabel":
        numbers = [required_numbers(column, name) for name, column in columns.items()]
        return np.stack(numbers, axis=1), settings.targets

    first_name = settings.targets[0]
    if len(columns) == 1 and _holds_label_lists(columns[first_name], first_name, train_names):
        targets, names = _from_label_lists(columns[first_name], first_name, train_names)
    else:
        targets = _from_binary_columns(columns)
        names = settings.targets
    lacks_table_row = source.undescribed()
    return np.where(lacks_table_row[:, None], np.nan, targets), names


def _holds_label_lists(column: Column, name: str, train_names: list[str] | None) -> bool:
    """Whether the cells list labels, like `effusion|nodule`. One odd cell does not turn a 0/1 column into lists."""
    if train_names is not None:
        return train_names != [name]
    if any(re.search(r"\w\s*[|;]\s*\w", value) for value in column.values):
        return True
    return numbers_of(column, name) is None


def _from_label_lists(column: Column, name: str, train_names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    label_sets = [_split_labels(value) for value in column.values]
    labels = sorted(set().union(*label_sets))
    _check_labels(labels, name)
    names = train_names or labels

    # The last row stays zero. An empty cell has the code -1, and so selects it.
    rows = np.zeros((len(label_sets) + 1, len(names)))
    for row, label_set in enumerate(label_sets):
        rows[row] = [label in label_set for label in names]
    return rows[column.codes], names


def _split_labels(cell: str) -> set[str]:
    return {value_of(part) for part in re.split("[|;]", cell)} - {""}


def _check_labels(labels: list[str], column: str) -> None:
    """Refuses labels that are themselves lists in another notation, such as `[a, b]` or `a, b`."""
    check_classes(labels, f"the column {column!r}")
    known = set(labels)
    for label in labels:
        parts = [part.strip() for part in label.split(",")]
        if label.startswith("[") or (len(parts) > 1 and known.intersection(parts)):
            raise UserError(f"the column {column!r} holds {label!r}; write several findings as a|b")


def _from_binary_columns(columns: dict[str, Column]) -> np.ndarray:
    """An empty cell counts as 0, because such tables leave a label blank where it was not mentioned."""
    numbers = {name: required_numbers(column, name) for name, column in columns.items()}
    for name, values in numbers.items():
        invalid = set(np.unique(values[~np.isnan(values)])) - {0, 1}
        if invalid:
            raise UserError(f"the column {name!r} must hold 0 or 1, and holds {min(invalid):g}")
    return np.nan_to_num(np.stack(list(numbers.values()), axis=1))
