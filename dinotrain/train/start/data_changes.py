"""Whether a run's data is the same as at its checkpoint."""

from contextlib import suppress

from dinotrain.config.changes import is_same_path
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

MISREAD = "data.misread"  # the key of that change


def run_identity(config: Config, source: Source) -> Identity:
    """The column of `data.balance` is part of the images' order. Others count only if a loss is given them."""
    identity = identify(source)
    if not wants_metadata(config):
        return identity
    columns = digest_labels(source)
    for part in parts_of(source):
        for name in _table_columns(part.source):
            with suppress(UserError):  # a column that cannot be read reaches no loss
                columns[name] = digest_values(columns.get(name), digest_columns(part.source, [name]))
    return identity.with_columns(columns)


def data_change(config: Config, source: Source, saved: Checkpoint) -> str | None:
    """A clause for a message, if the data has changed."""
    if not saved.data_fingerprint:
        return None
    counts = f"({saved.images} then, {len(source)} now)"
    if saved.data_identity:
        for difference in run_identity(config, source).differences(Identity.from_json(saved.data_identity)):
            if difference.kind != "reading":  # those are among the run's own settings
                return f"{difference.text} {counts}" if difference.kind == "images" else difference.text
        return None
    if legacy.has_fingerprint(source, saved.data_fingerprint, saved.config.data.balance):
        has_lost_images = source.corrections and len(source) != saved.images  # a selection that held masks
        if saved.data_contents and not has_lost_images and saved.data_contents != legacy.sampled_contents(source):
            return REPLACED
        return None
    if misreading(source, saved) and _may_differ_only_by_corrections(config, source, saved):
        return None
    return f"{OTHER_IMAGES} {counts}"


def misreading(source: Source, saved: Checkpoint) -> str | None:
    """A clause for a message, if the release that wrote the checkpoint read these files wrongly."""
    return legacy.misread(source) if saved.data_fingerprint and not saved.data_identity else None


def _may_differ_only_by_corrections(config: Config, source: Source, saved: Checkpoint) -> bool:
    """The old fingerprint of misread files cannot be computed, so their path or their number of images must agree."""
    stored = {position.fingerprint for position in saved.positions}
    read_rightly = [part.source for part in parts_of(source) if not part.source.corrections]
    if stored and any(legacy.fingerprint(one, saved.config.data.balance) not in stored for one in read_rightly):
        return False
    is_same_place = is_same_path(saved.config.data.path, config.data.path, saved.config.record.cwd)
    return is_same_place or saved.images == len(source)


def _table_columns(source: Source) -> list[str]:
    """Those that are part of each image's metadata."""
    names = [name for name in source.column_names() if name != "label"]
    for index in range(len(source)):
        with suppress(UnreadableImage):
            return [name for name in source.metadata(index) if name in names]
    return []
