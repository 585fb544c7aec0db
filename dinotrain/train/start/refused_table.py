"""A run whose `data.table` is refused when it resumes, as one of an older release may be."""

from collections.abc import Callable
from dataclasses import replace

from dinotrain.config.plugins import active
from dinotrain.config.schema import Config
from dinotrain.data.sources import open_data
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.described import UnusableTable
from dinotrain.data.sources.mixture import parts_of
from dinotrain.errors import warning
from dinotrain.extensions import Loss, inputs_of


def open_despite_table(config: Config, stored: Config, is_known: Callable[[Source], bool]) -> Source:
    """If only its scores use the table, the run goes on without both."""
    try:
        return open_data(config, is_known=is_known)
    except UnusableTable as error:
        if _trains_on_table(config) or _columns(config) != _columns(stored):
            raise
        problem = str(error)
    plain = replace(config.data, table=None, table_key=None, label=None, group=None)
    source = open_data(replace(config, data=plain), is_known=is_known)
    for part in parts_of(source):
        part.source.label_doubt = problem
    source.notices = [
        *source.notices,
        warning(f"the run goes on without its table, which it does not learn from: {problem}"),
    ]
    return source


def _trains_on_table(config: Config) -> bool:
    return bool(config.data.balance) or any("meta" in inputs_of(plugin.cls) for plugin in active(config, Loss))


def _columns(config: Config) -> tuple[object, ...]:
    """A column that is named anew must exist."""
    return bool(config.data.table), config.data.table_key, config.data.label, config.data.group
