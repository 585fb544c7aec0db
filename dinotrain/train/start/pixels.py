"""A run records how it reads scans and slides, and refuses to give its trained networks other pixels than theirs."""

from dataclasses import asdict, replace

from dinotrain.config.fields import as_typed
from dinotrain.config.reading import Reading
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.errors import UserError
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.weights.pixels import reading_of_run
from dinotrain.weights.stored_backbone import StoredBackbone


def record_going_on(config: Config, source: Source | None, saved: Checkpoint) -> None:
    """For a resume or a fork."""
    _record(config, source, [reading_of_run(saved.config, run_of(saved.path).path)])


def record_new_run(
    config: Config,
    source: Source | None,
    start: StoredBackbone | None,
    teacher: StoredBackbone | None,
    anchor: StoredBackbone | None,
) -> None:
    """The `start` goes on learning, so other settings than its own are obeyed. The frozen networks cannot adapt."""
    reading = reading_of(source) if source else Reading()
    if start and (conflict := start.reading.conflict(reading)):
        is_unasked = Reading.of_settings(config.data).conflict(reading)
        if is_unasked:  # a selection or a pack has brought its own
            words = " ".join(reading.words()) or "that setting as null"
            raise UserError(f"init.weights={config.init.weights} {conflict}; to adapt it to them, give {words}")
    if teacher:
        _require_its_pixels(config, reading, teacher, f"distill.teacher={config.distill.teacher}")
    if anchor and config.gram.weights not in (None, config.init.weights):
        _require_its_pixels(config, reading, anchor, f"gram.weights={config.gram.weights}")
    _record(config, source, [one.reading for one in (start, teacher) if one])


def _require_its_pixels(config: Config, reading: Reading, frozen: StoredBackbone, given: str) -> None:
    if conflict := frozen.reading.conflict(reading):
        raise UserError(f"{given} {conflict}. It is frozen, so read them as its own were")
    if frozen.spec.channels != config.model.channels:  # its patch embedding is made to fit other bands
        return
    needs: dict[str, object] = {}
    if frozen.has_unit_range != config.unit_range:
        needs["data.unit_range"] = frozen.has_unit_range
    if frozen.standardises != config.data.standardise:
        needs["data.standardise"] = frozen.standardises
    has_statistics = not frozen.standardises and "normalisation" not in frozen.assumed
    if has_statistics and (frozen.mean, frozen.std) != (config.data.mean, config.data.std):
        needs |= {"data.mean": frozen.mean, "data.std": frozen.std}
    if needs:
        words = " ".join(f"{key}={as_typed(value)}" for key, value in needs.items())
        raise UserError(f"{given} does not fit these settings; it needs {words}")


def _record(config: Config, source: Source | None, earlier: list[Reading]) -> None:
    """Of the kinds of file that the run does not read, it keeps what its networks saw `earlier`."""
    if source is None:
        return
    reading = reading_of(source)
    if config.data.scans.window:  # the user may have applied it to plain images beforehand
        reading = reading.or_else(Reading(windows=[config.data.scans.window]))
    for other in earlier:
        reading = reading.or_else(other)
    config.record = replace(config.record, reading=asdict(reading), crop_rounds_down=True)
