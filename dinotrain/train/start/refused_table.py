"""A run whose `data.table` is refused when it resumes, as one of an older release may be."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from dinotrain.config.schema.data import DataConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.metadata.joining import DoubtfulJoin
from dinotrain.data.metadata.tensors import wants_metadata
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.opening import open_data
from dinotrain.data.sources.with_metadata import UnusableTable
from dinotrain.errors import warning


def open_despite_table(config: Config, stored: Config, is_known: Callable[[Source], bool]) -> Source:
    """The run goes on, without its k-NN, if it can draw the same images and no loss is given the table's columns."""
    try:
        return open_data(config, is_known=is_known, resumes=True)
    except UnusableTable as error:
        if wants_metadata(config) or _columns(config) != _columns(stored):
            raise
        for data in _ways_around(config.data, error):
            with suppress(UnusableTable):
                source = open_data(replace(config, data=data), is_known=is_known, resumes=True)
                if not data.balance or is_known(source):
                    return _without_labels(source, str(error))
        raise


def _ways_around(data: DataConfig, error: UnusableTable) -> list[DataConfig]:
    """A balanced run needs its table, and the order of its images shows by which column that was joined."""
    if not data.balance:
        return [replace(data, table=None, table_key=None, label=None, group=None)]
    columns = error.__cause__.columns if isinstance(error.__cause__, DoubtfulJoin) else ()
    return [replace(data, table_key=column) for column in columns]


def _without_labels(source: Source, problem: str) -> Source:
    for part in parts_of(source):
        part.source.label_doubt = problem
    source.notices = [*source.notices, warning(f"the run goes on, but its table cannot be trusted: {problem}")]
    return source


def _columns(config: Config) -> tuple[object, ...]:
    """A column that is named anew must exist."""
    return bool(config.data.table), config.data.table_key, config.data.label, config.data.group
