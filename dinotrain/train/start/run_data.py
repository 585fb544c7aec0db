"""Opens the data of a run. A resume or a fork gets the images that its checkpoint was trained on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from dinotrain.config.schema.data import DataConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.errors import MissingData
from dinotrain.data.identity.record import identify
from dinotrain.data.metadata.joining import DoubtfulJoin
from dinotrain.data.metadata.tensors import wants_metadata
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.opening import open_data
from dinotrain.data.sources.with_metadata import UnusableTable
from dinotrain.errors import warning
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy.first_release import as_known
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.train.start.data_changes import describe_misreading
from dinotrain.train.start.resume import fork_parent


def open_run_data(config: Config, newest: Checkpoint | None) -> Source:
    """`newest` is the run's newest checkpoint."""
    saved = newest or fork_parent(config)
    if saved is None or not saved.data_fingerprint:
        source = open_data(config)
    else:
        source = _open_as_saved(config, saved)
        has_lost_files = source.gaps and len(source) < saved.images
        if has_lost_files and newest and not config.run.accept_changes:
            raise MissingData(
                f"the images have changed ({saved.images} then, {len(source)} now), and {source.gaps[0]} is missing "
                "or empty. Restore it, or add run.accept_changes=true to go on without"
            )
    identify(source)  # the source keeps its digest, so that only one rank has to read the files for it
    return source


def open_despite_table(config: Config, stored: Config, is_known: Callable[[Source], bool]) -> Source:
    """Opens the data of a resume, even if its `data.table` is refused, as that of an older release may be.

    The run then goes on without its k-NN. That needs the same images in the same order, which `is_known` tells, and
    that no loss is given the table's columns.
    """
    try:
        return open_data(config, is_known=is_known, resumes=True)
    except UnusableTable as error:
        # A column that is named only now must exist.
        if wants_metadata(config) or _table_settings(config.data) != _table_settings(stored.data):
            raise
        for data in _fallback_settings(config.data, error):
            with suppress(UnusableTable):
                source = open_data(replace(config, data=data), is_known=is_known, resumes=True)
                if not data.balance or is_known(source):
                    _distrust_labels(source, str(error))
                    return source
        raise


def _open_as_saved(config: Config, saved: Checkpoint) -> Source:
    def has_saved_fingerprint(source: Source) -> bool:
        return legacy.has_fingerprint(source, saved.data_fingerprint, saved.config.data.balance)

    def is_known(source: Source) -> bool:
        # If an earlier release misread the files, their old fingerprint cannot be computed again.
        return has_saved_fingerprint(source) or (bool(source.corrections) and len(source) == saved.images)

    source = open_despite_table(config, saved.config, is_known)
    if describe_misreading(source, saved):
        return source
    return as_known(source, has_saved_fingerprint)


def _table_settings(data: DataConfig) -> tuple[object, ...]:
    return bool(data.table), data.table_key, data.label, data.group


def _fallback_settings(data: DataConfig, error: UnusableTable) -> list[DataConfig]:
    if not data.balance:
        return [replace(data, table=None, table_key=None, label=None, group=None)]
    # A balanced run needs its table. The order of its images shows which column the table was joined by.
    if isinstance(error.__cause__, DoubtfulJoin):
        return [replace(data, table_key=column) for column in error.__cause__.columns]
    return []


def _distrust_labels(source: Source, problem: str) -> None:
    for part in parts_of(source):
        part.source.label_doubt = problem
    source.notices = [*source.notices, warning(f"the run goes on, but its table cannot be trusted: {problem}")]
