"""Checks that trained networks get their images in the format of their training, and records a run's own format."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from dinotrain.config.fields import format_value
from dinotrain.config.reading import Reading
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.errors import UserError
from dinotrain.train.start.matching import refuse_misfit
from dinotrain.weights.stored_backbone import StoredBackbone


def check_input_format(
    config: Config,
    source: Source | None,
    starting_weights: StoredBackbone | None,
    teacher: StoredBackbone | None,
    anchor: StoredBackbone | None,
) -> None:
    """The starting weights go on learning, so the user may give them another format. Frozen networks cannot adapt."""
    reading = reading_of(source) if source else Reading()
    if starting_weights:
        _check_starting_weights(config, reading, starting_weights)
    if teacher:
        _check_frozen_network(config, reading, teacher, f"distill.teacher={config.distill.teacher}")
    if anchor and config.gram.weights not in (None, config.init.weights):
        _check_frozen_network(config, reading, anchor, f"gram.weights={config.gram.weights}")


def record_reading(config: Config, source: Source | None, earlier: Sequence[Reading]) -> None:
    """Sets `record.reading`. For the kinds of file that the run does not read, it keeps the `earlier` readings."""
    if source is None:
        return
    reading = reading_of(source)
    if config.data.scans.window:  # the user may have applied it to plain images beforehand
        reading = reading.or_else(Reading(windows=[config.data.scans.window]))
    for earlier_reading in earlier:
        reading = reading.or_else(earlier_reading)
    config.record = replace(config.record, reading=asdict(reading), crop_rounds_down=True)


def _check_starting_weights(config: Config, reading: Reading, weights: StoredBackbone) -> None:
    """Refuses another window or scale that the user did not ask for, such as one that a selection or a pack brings."""
    conflict = weights.reading.conflict(reading)
    if conflict and Reading.of_settings(config.data).conflict(reading):
        overrides = " ".join(reading.as_overrides()) or "that setting as null"
        raise UserError(f"init.weights={config.init.weights} {conflict}; to adapt it to them, give {overrides}")


def _check_frozen_network(config: Config, reading: Reading, frozen: StoredBackbone, given: str) -> None:
    if conflict := frozen.reading.conflict(reading):
        raise UserError(f"{given} {conflict}. It is frozen, so read them as its own were")
    if frozen.spec.channels != config.model.channels:  # its patch embedding is adapted to the other bands
        return
    needed: dict[str, object] = {}
    if frozen.has_unit_range != config.unit_range:
        needed["data.unit_range"] = frozen.has_unit_range
    if frozen.standardises != config.data.standardise:
        needed["data.standardise"] = frozen.standardises
    has_known_statistics = not frozen.standardises and "normalisation" not in frozen.assumed
    if has_known_statistics and (frozen.mean != config.data.mean or frozen.std != config.data.std):
        needed["data.mean"] = frozen.mean
        needed["data.std"] = frozen.std
    refuse_misfit(given, [f"{key}={format_value(value)}" for key, value in needed.items()])
