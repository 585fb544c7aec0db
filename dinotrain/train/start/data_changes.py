"""Finds out whether a run's data is still the same as at its checkpoint."""

from contextlib import suppress

from dinotrain.config.paths import is_same_path
from dinotrain.config.schema.training import Config
from dinotrain.data.identity.record import (
    OTHER_IMAGES,
    REPLACED,
    Identity,
    digest_columns,
    digest_labels,
    digest_values,
    identify,
)
from dinotrain.data.metadata.tensors import wants_metadata
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import parts_of
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.legacy import fingerprints as legacy
from dinotrain.runs.checkpoint import Checkpoint

MISREAD = "data.misread"  # the key under which `describe_misreading` enters a run's history


def run_identity(config: Config, source: Source) -> Identity:
    """The identity of the data that a checkpoint stores.

    Labels and table columns count only if a loss is given them. The column of `data.balance` always counts, through
    the order of the images.
    """
    identity = identify(source)
    if not wants_metadata(config):
        return identity
    columns = digest_labels(source)
    for part in parts_of(source):
        for name in _table_columns(part.source):
            with suppress(UserError):  # a column that cannot be read reaches no loss
                columns[name] = digest_values(columns.get(name), digest_columns(part.source, [name]))
    return identity.with_columns(columns)


def describe_data_change(config: Config, source: Source, saved: Checkpoint) -> str | None:
    """A clause for a message, or None if the data has not changed."""
    if not saved.data_fingerprint:  # an imported run has no record of its data
        return None
    if not saved.data_identity:
        return _describe_change_by_fingerprint(config, source, saved)
    for difference in run_identity(config, source).differences(Identity.from_json(saved.data_identity)):
        if difference.kind == "images":
            return f"{difference.text} {_image_counts(source, saved)}"
        if difference.kind != "reading":  # the reading is compared with the other settings
            return difference.text
    return None


def describe_misreading(source: Source, saved: Checkpoint) -> str | None:
    """A clause for a message, if the release that wrote the checkpoint read these files wrongly."""
    if saved.data_fingerprint and not saved.data_identity:
        return legacy.misread(source)
    return None


def _describe_change_by_fingerprint(config: Config, source: Source, saved: Checkpoint) -> str | None:
    """For the checkpoints of earlier releases, which have a fingerprint in place of an identity."""
    if legacy.has_fingerprint(source, saved.data_fingerprint, saved.config.data.balance):
        has_lost_images = source.corrections and len(source) != saved.images  # a selection that held masks
        if saved.data_contents and not has_lost_images and saved.data_contents != legacy.sampled_contents(source):
            return REPLACED
        return None
    if describe_misreading(source, saved) and _may_differ_only_by_corrections(config, source, saved):
        return None
    return f"{OTHER_IMAGES} {_image_counts(source, saved)}"


def _image_counts(source: Source, saved: Checkpoint) -> str:
    return f"({saved.images} then, {len(source)} now)"


def _may_differ_only_by_corrections(config: Config, source: Source, saved: Checkpoint) -> bool:
    """The old fingerprint of misread files cannot be computed, so their path or their number of images must agree."""
    stored = {position.fingerprint for position in saved.positions}
    for part in parts_of(source):
        can_be_compared = stored and not part.source.corrections
        if can_be_compared and legacy.fingerprint(part.source, saved.config.data.balance) not in stored:
            return False
    is_same_place = is_same_path(saved.config.data.path, config.data.path, saved.config.record.cwd)
    return is_same_place or saved.images == len(source)


def _table_columns(source: Source) -> list[str]:
    """The table's columns that are part of each image's metadata. The first readable image shows which."""
    names = [name for name in source.column_names() if name != "label"]
    for index in range(len(source)):
        with suppress(UnreadableImage):
            return [name for name in source.metadata(index) if name in names]
    return []
