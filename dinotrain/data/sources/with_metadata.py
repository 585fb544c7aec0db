"""Adds to a source the labels, groups and sampling that `data.table`, `.label`, `.group` and `.balance` ask for."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.schema.data import DataConfig, SourceConfig
from dinotrain.data.errors import MissingData
from dinotrain.data.identity.files import Digest
from dinotrain.data.metadata.cells import check_classes, check_ids, numbers_of
from dinotrain.data.metadata.columns import LABEL_COLUMNS, UNLABELLED, Column, UnusableColumn
from dinotrain.data.metadata.csv_files import NAME_THE_SEPARATOR
from dinotrain.data.metadata.patients import merge_groups, names_patients, patient_columns
from dinotrain.data.metadata.table import Table
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError


class UnusableTable(UserError):
    """`data.table` cannot be read without doubt, or does not fit the images."""


def add_metadata(source: Source, settings: SourceConfig, given: str, is_main_input: bool) -> Source:
    """Applies the metadata settings to `source`. Returns `source` itself if there is nothing to add.

    Images that are not the main input are only scored. They may lie outside the table, and then keep their classes.
    """
    try:
        return _add_metadata(source, settings, given, is_main_input)
    except UserError as error:
        if not settings.table or isinstance(error, MissingData):
            raise
        raise UnusableTable(str(error)) from error


def _add_metadata(source: Source, settings: SourceConfig, given: str, is_main_input: bool) -> Source:
    balance = settings.balance if isinstance(settings, DataConfig) and is_main_input else None
    table = Table(Path(settings.table).expanduser(), settings.table_key, source) if settings.table else None
    if table and (table.rows == UNLABELLED).all():
        if is_main_input:
            raise UserError(
                f"no column of data.table={table.file} names images of {given}, such as {source.key(0)}. "
                f"Its columns are {list(table.cells)}; if they are split wrongly, {NAME_THE_SEPARATOR}"
            )
        without_table = SourceConfig(group="image" if settings.group == "image" else None)
        return _add_metadata(source, without_table, given, is_main_input)
    has_patients = any(name != source.group_column for name in patient_columns(source.column_names()))
    is_plain = not (table or settings.label or settings.group or balance or has_patients)
    return source if is_plain else SourceWithMetadata(source, table, settings, balance)


def refuse_shared_rows(train: Source, val: Source) -> None:
    """Refuses a row that fits an image in each set. Files in two folders often share a name, but not a label."""
    train_table = _table_of_files(train)
    val_table = _table_of_files(val)
    if train_table is None or val_table is None:
        return
    shared = np.flatnonzero(np.isin(val_table.rows, train_table.rows) & (val_table.rows != UNLABELLED))
    if len(shared):
        raise UserError(
            f"a row of {train_table.file} fits both {val.locate(int(shared[0]))} and an image to learn from; "
            "name each file there with its folder"
        )


def _table_of_files(source: Source) -> Table | None:
    if isinstance(source, SourceWithMetadata) and source.table and source.table.names_files:
        return source.table
    return None


class SourceWithMetadata(Source):
    """The images of `inner`, with a table's columns, other labels or groups, or balanced sampling."""

    def __init__(self, inner: Source, table: Table | None, settings: SourceConfig, balance: str | None) -> None:
        self.inner = inner
        self.table = table
        self._table_columns = list(table.cells) if table else []

        self.fingerprint = inner.fingerprint
        self.has_files = inner.has_files
        self.is_serial = inner.is_serial
        self.shard_starts = inner.shard_starts
        self.plugin_names = inner.plugin_names
        self.gaps = inner.gaps
        self.by_first_rules = inner.by_first_rules
        self.corrections = inner.corrections
        self.label_doubt = inner.label_doubt
        self.notices = [*inner.notices, *self._table_notices()]

        self.classes = inner.classes
        self._labels: np.ndarray | None = None  # None while the labels are those of `inner`
        self.has_chosen_label = settings.label is not None
        self._label_column = settings.label or self._default_label_column()
        if self._label_column:
            self.classes, self._labels = self.column(self._label_column)
            check_classes(self.classes, f"the column {self._label_column!r}")
        if balance and self.label_doubt:
            raise UserError(self.label_doubt)

        self._chosen_group = settings.group
        if settings.group and settings.group != "image":
            self.column(settings.group)  # refuses a wrong name at once
        self._patients = self._find_patient_columns()
        self.group_column = settings.group or next(iter(self._patients), inner.group_column)

        self._strata: list[np.ndarray] = []  # the images that have each value of the column `balance`
        if balance:
            self._balance_by(balance)

    def _table_notices(self) -> list[str]:
        if not self.table:
            return []
        notices = [f"{self.table.file}: its column {self.table.key!r} names the images"]
        without_row = np.flatnonzero(self.table.rows == UNLABELLED)
        if len(without_row):
            example = self.inner.key(without_row[0])
            notices.append(f"{self.table.file} has no row for {len(without_row):,} images, such as {example}")
        return notices

    def _default_label_column(self) -> str | None:
        """The table's column `label`, or else its first that is called like one."""
        candidates = [name for name in self._table_columns if name.lower() in LABEL_COLUMNS]
        return min(candidates, key=lambda name: name.lower() != "label", default=None)

    def _find_patient_columns(self) -> dict[str, Column]:
        """Leaves out the label: where the people are the classes, each must be on both sides of a holdout."""
        columns = {}
        for name in patient_columns(self.column_names()):
            if name in self._table_columns or name != self.inner.group_column:
                column = self.column(name)
                if names_patients(name, column) and not self._is_label(column):
                    columns[name] = column
        return columns

    def _is_label(self, column: Column) -> bool:
        return column.values == self.classes and bool((column.codes == self.column("label").codes).all())

    def _balance_by(self, name: str) -> None:
        codes = self.column(name).codes  # images without a value are a stratum too
        order = codes.argsort(kind="stable")
        self._strata = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        self.fingerprint = hashlib.sha256(self.inner.fingerprint.encode() + codes.tobytes()).hexdigest()
        if name == "label" and self._label_column:
            name = self._label_column
        if self.table and self.table.has_variant_spellings(name):
            correction = "its table's missing values were a value, or one was two, such as 1 and 1.0"
            self.corrections = [*self.corrections, correction]

    def column_names(self) -> list[str]:
        return [*self._table_columns, *self.inner.column_names()]

    def column(self, name: str) -> Column:
        if name == "label" and self._labels is not None:
            return Column(self.classes, self._labels)
        matches = [candidate for candidate in self._table_columns if candidate.lower() == name.lower()]
        if self.table and matches:
            return self.table.column(name if name in matches else matches[0])
        try:
            return self.inner.column(name)
        except UserError:
            if name in self.inner.column_names():
                raise
            return super().column(name)  # this error lists the table's columns too

    def groups(self) -> Column | None:
        """The values of `data.group`. Images that have none, or all without that setting, get the default groups."""
        if self._chosen_group == "image":
            return None
        default = self._default_groups()
        if not self._chosen_group:
            return default
        chosen = self.column(self._chosen_group)
        if default is None:
            return chosen
        values = [*chosen.values, *(f"({value})" for value in default.values)]
        default_codes = np.where(default.codes == UNLABELLED, UNLABELLED, len(chosen.values) + default.codes)
        return Column(values, np.where(chosen.codes == UNLABELLED, default_codes, chosen.codes))

    def _default_groups(self) -> Column | None:
        """Keeps both the patients and the groups of `inner` whole."""
        for name, column in self._patients.items():
            check_ids(column.values, f"the column {name!r}")
        columns = list(self._patients.values())
        if inner_groups := self.inner.groups():
            columns.append(inner_groups)
        return merge_groups(columns) if columns else None

    def undescribed(self) -> np.ndarray:
        return self.table.rows == UNLABELLED if self.table else self.inner.undescribed()

    def stream(self, seed: int, first: int, count: int) -> np.ndarray:
        """With `data.balance`, each round takes one image from every stratum, in a new order."""
        if not self._strata:
            return self.inner.stream(seed, first, count)
        strata = stream_indices(seed, len(self._strata), first, count)
        rounds = np.arange(first, first + count) // len(self._strata)
        indices = np.empty(count, np.int64)
        for stratum in np.unique(strata).tolist():
            in_stratum = strata == stratum
            members = self._strata[stratum]
            stratum_seed = int(generator(seed, Purpose.STRATA, stratum).integers(2**63))
            first_round = int(rounds[in_stratum][0])
            indices[in_stratum] = members[
                stream_indices(stratum_seed, len(members), first_round, int(in_stratum.sum()))
            ]
        return indices

    def label(self, index: int) -> int:
        return int(self.labels([index])[0])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        if self._labels is None:
            return self.inner.labels(indices)
        return self._labels[np.fromiter(indices, np.int64)].astype(np.int64)

    def labelling(self) -> str:
        if self._labels is None:
            return self.inner.labelling()
        return hashlib.sha256(super().labelling().encode() + self._labels.tobytes()).hexdigest()

    def metadata(self, index: int) -> dict[str, Any]:
        from_table = {name: values[index] for name, values in self._table_numbers.items()}
        return self.inner.metadata(index) | from_table | {"label": self.label(index)}

    @cached_property
    def _table_numbers(self) -> dict[str, np.ndarray]:
        """Each column of the table as numbers. A column of names gives their positions in sorted order."""
        columns: dict[str, np.ndarray] = {}
        for name in self._table_columns:
            try:
                column = self.column(name)
                numbers = numbers_of(column, name)
                columns[name] = column.codes if numbers is None else numbers
            except UserError as error:  # this matters only if a loss asks for the column
                columns[UnusableColumn.because(name, error)] = np.full(len(self), np.nan)
        return columns

    def folders(self) -> list[Path]:
        table_folders = [self.table.file.parent] if self.table else []
        return [*self.inner.folders(), *table_folders]

    # The rest only forwards to `inner`.

    def __len__(self) -> int:
        return len(self.inner)

    def fetch(self, index: int) -> bytes:
        return self.inner.fetch(index)

    def key(self, index: int) -> str:
        return self.inner.key(index)

    def keys(self) -> Iterator[str]:
        return self.inner.keys()

    def locate(self, index: int) -> str:
        return self.inner.locate(index)

    def file(self, index: int) -> str | None:
        return self.inner.file(index)

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        return self.inner.digests(indices)

    def stamp(self, index: int) -> int:
        return self.inner.stamp(index)
