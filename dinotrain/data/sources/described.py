"""A source with what `data.table`, `data.label`, `data.group` and `data.balance` say about it."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.schema.data import DataConfig, SourceConfig
from dinotrain.data.file_types import MissingData
from dinotrain.data.identity.files import Digest
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sources.base import LABEL_COLUMNS, UNLABELLED, Column, Source, UnusableColumn
from dinotrain.data.sources.cells import check_classes, check_ids, numbers_of
from dinotrain.data.sources.delimited import NAME_THE_SEPARATOR
from dinotrain.data.sources.patients import joined_groups, names_patients, patient_columns
from dinotrain.data.sources.table import Table
from dinotrain.errors import UserError


class UnusableTable(UserError):
    """`data.table` cannot be read for sure, or does not fit the images."""


def described(source: Source, settings: SourceConfig, given: str, is_main_input: bool) -> Source:
    """Images that are only scored may have classes of their own, and lie outside the table."""
    try:
        return _described(source, settings, given, is_main_input)
    except UserError as error:
        if not settings.table or isinstance(error, MissingData):
            raise
        raise UnusableTable(str(error)) from error


def _described(source: Source, settings: SourceConfig, given: str, is_main_input: bool) -> Source:
    balance = settings.balance if isinstance(settings, DataConfig) and is_main_input else None
    table = Table(Path(settings.table).expanduser(), settings.table_key, source) if settings.table else None
    if table and (table.rows == UNLABELLED).all():
        if is_main_input:
            raise UserError(
                f"no column of data.table={table.file} names images of {given}, such as {source.key(0)}. "
                f"Its columns are {list(table.cells)}; if they are split wrongly, {NAME_THE_SEPARATOR}"
            )
        without_table = SourceConfig(group="image" if settings.group == "image" else None)
        return described(source, without_table, given, is_main_input)
    has_patients = any(name != source.group_column for name in patient_columns(source.column_names()))
    is_plain = not (table or settings.label or settings.group or balance or has_patients)
    return source if is_plain else Described(source, table, settings, balance)


def refuse_shared_rows(train: Source, val: Source) -> None:
    """Images of two folders often have the same names, and would get each other's labels."""
    own, theirs = (source.table if isinstance(source, Described) else None for source in (train, val))
    if own and theirs and own.names_files and theirs.names_files:
        for index in np.flatnonzero(np.isin(theirs.rows, own.rows) & (theirs.rows != UNLABELLED))[:1].tolist():
            raise UserError(
                f"a row of {own.file} fits both {val.locate(index)} and an image to learn from; "
                "name each file there with its folder"
            )


class Described(Source):
    def __init__(self, inner: Source, table: Table | None, settings: SourceConfig, balance: str | None) -> None:
        self.inner, self.table, self.fingerprint, self.notices = inner, table, inner.fingerprint, list(inner.notices)
        self.has_files, self.gaps, self.plugin_names = inner.has_files, inner.gaps, inner.plugin_names
        self.shard_starts, self.by_first_rules = inner.shard_starts, inner.by_first_rules
        self.is_serial = inner.is_serial
        self.classes, self._labels, self._strata = inner.classes, None, list[np.ndarray]()
        self.corrections = list(inner.corrections)
        self.has_chosen_label = settings.label is not None
        if label := settings.label or self._usual_label():
            self.classes, self._labels = self.column(label)
            check_classes(self.classes, f"the column {label!r}")
        self.label_doubt = inner.label_doubt
        if balance and self.label_doubt:
            raise UserError(self.label_doubt)
        self._group = settings.group
        if settings.group and settings.group != "image":
            self.column(settings.group)  # so that a wrong name shows at once
        self._patients = self._patient_columns()
        self.group_column = settings.group or next(iter(self._patients), inner.group_column)
        self.notices += [f"{table.file}: its column {table.key!r} names the images"] if table else []
        if table and (missing := np.flatnonzero(table.rows == UNLABELLED)).size:
            self.notices.append(f"{table.file} has no row for {len(missing):,} images, such as {inner.key(missing[0])}")
        if balance:
            codes = self.column(balance).codes  # images without a value are a stratum too
            order = codes.argsort(kind="stable")
            self._strata = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
            self.fingerprint = hashlib.sha256(inner.fingerprint.encode() + codes.tobytes()).hexdigest()
            if table and table.has_respelled(label if balance == "label" and label else balance):
                self.corrections.append("its table's missing values were a value, or one was two, such as 1 and 1.0")

    def _usual_label(self) -> str | None:
        named = [name for name in self.table.cells if name.lower() in LABEL_COLUMNS] if self.table else []
        return min(named, key=lambda name: name.lower() != "label", default=None)

    def _patient_columns(self) -> dict[str, Column]:
        """Where the people are themselves the classes, each must be on both sides of a holdout."""
        own = self.table.cells if self.table else {}
        found = {}
        for name in patient_columns(self.column_names()):
            if name in own or name != self.inner.group_column:
                column = self.column(name)
                if names_patients(name, column) and not self._is_label(column):
                    found[name] = column
        return found

    def _is_label(self, column: Column) -> bool:
        return column.values == self.classes and bool((column.codes == self.column("label").codes).all())

    def __len__(self) -> int:
        return len(self.inner)

    def column_names(self) -> list[str]:
        return [*(self.table.cells if self.table else ()), *self.inner.column_names()]

    def column(self, name: str) -> Column:
        own = [one for one in self.table.cells if one.lower() == name.lower()] if self.table else []
        if name == "label" and self._labels is not None:
            return Column(self.classes, self._labels)
        if self.table and own:
            return self.table.column(name if name in own else own[0])
        try:
            return self.inner.column(name)
        except UserError:
            if name in self.inner.column_names():
                raise
            return super().column(name)  # which names the table's columns too

    def groups(self) -> Column | None:
        """By default, both the patients and the source's own groups stay whole. With `data.group`, only the images
        without a value stay with those."""
        if self._group == "image":
            return None
        for name, column in self._patients.items():
            check_ids(column.values, f"the column {name!r}")
        columns = list(self._patients.values())
        if inner := self.inner.groups():
            columns.append(inner)
        usual = joined_groups(columns) if columns else None
        if not self._group:
            return usual
        own = self.column(self._group)
        if usual is None:
            return own
        others = np.where(usual.codes == UNLABELLED, UNLABELLED, len(own.values) + usual.codes)
        values = [*own.values, *(f"({value})" for value in usual.values)]
        return Column(values, np.where(own.codes == UNLABELLED, others, own.codes))

    def undescribed(self) -> np.ndarray:
        return self.table.rows == UNLABELLED if self.table else self.inner.undescribed()

    def stream(self, seed: int, first: int, count: int) -> np.ndarray:
        """With strata, each round takes one image from each, in a new order."""
        if not self._strata:
            return self.inner.stream(seed, first, count)
        owners = stream_indices(seed, len(self._strata), first, count)
        rounds, found = np.arange(first, first + count) // len(self._strata), np.empty(count, np.int64)
        for stratum in np.unique(owners).tolist():
            own, members = owners == stratum, self._strata[stratum]
            own_seed = int(generator(seed, Purpose.STRATA, stratum).integers(2**63))
            found[own] = members[stream_indices(own_seed, len(members), int(rounds[own][0]), int(own.sum()))]
        return found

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
        own = {name: values[index] for name, values in self._numbers.items()}
        return self.inner.metadata(index) | own | {"label": self.label(index)}

    @cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        """Each column of the table: its numbers, or else its values' positions in sorted order."""
        found: dict[str, np.ndarray] = {}
        if self.table is None:
            return found
        for name in self.table.cells:
            try:
                column = self.column(name)
                numbers = numbers_of(column, name)
                found[name] = column.codes if numbers is None else numbers
            except UserError as error:  # it matters only if a loss asks for this column
                found[UnusableColumn.because(name, error)] = np.full(len(self), np.nan)
        return found

    def key(self, index: int) -> str:
        return self.inner.key(index)

    def keys(self) -> Iterator[str]:
        return self.inner.keys()

    def locate(self, index: int) -> str:
        return self.inner.locate(index)

    def folders(self) -> list[Path]:
        return [*self.inner.folders(), *([self.table.file.parent] if self.table else [])]

    def file(self, index: int) -> str | None:
        return self.inner.file(index)

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        return self.inner.digests(indices)

    def stamp(self, index: int) -> int:
        return self.inner.stamp(index)

    def fetch(self, index: int) -> bytes:
        return self.inner.fetch(index)
