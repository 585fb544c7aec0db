"""What differs between a run's stored settings and those it is resumed with."""

from pathlib import Path

from dinotrain.config.fields import as_typed, leaves, walk
from dinotrain.config.schedule import Schedule
from dinotrain.config.schema import Config
from dinotrain.config.stored import FOR_ONE_START

_NUMERICS = "the precision in use"


def result_changes(stored: Config, config: Config, steps_done: int = 1) -> dict[str, str]:
    """The changes that would alter the result, by key. Both configs are settled."""
    has_anchored = stored.has_gram_teacher(steps_done) or config.has_gram_teacher(steps_done)
    unused = () if has_anchored else ("gram.", "schedule.gram_weight.")
    values = {key: value for key, value, rule in leaves(config) if rule.shapes_result}
    return {
        key: what
        for key, what in all_changes(stored, config).items()
        if key in values and not key.startswith(unused) and not _is_harmless(key, config, values[key])
    }


def all_changes(stored: Config, config: Config) -> dict[str, str]:
    """Also those that need no consent, as of precision or of what is kept."""
    before, changes = {key: value for key, value, _ in leaves(stored)}, {}
    for key, value, rule in leaves(config):
        # Settled lengths are compared in steps.
        other_unit = key.startswith(("run.", "schedule.")) and key.endswith((".epochs", ".share", ".most_steps"))
        if other_unit or key.startswith((*FOR_ONE_START, "run.from", "run.needs", "cluster.", "record.")):
            continue
        if value != before[key] and not (rule.is_path and is_same_path(before[key], value, stored.record.cwd)):
            changes[key] = f"{key} was {as_typed(before[key])} and is now {as_typed(value)}"
    if stored.run.recipe is None:
        changes.pop("run.recipe", None)
    if (then := stored.record.numerics) and (now := config.record.numerics) and then != now:
        changes["record.numerics"] = f"{_NUMERICS} was {then} and is now {now}"
    return changes


def is_same_path(then: str | None, now: str | None, cwd_then: str | None) -> bool:
    """A relative path is made absolute when a run is resumed from another folder, or has moved along with its data."""
    if then is None or now is None or Path(then) == Path(now):
        return (then is None) == (now is None)
    if cwd_then and (old := Path(cwd_then) / then).exists():
        return old.resolve() == Path(now).resolve()
    return not Path(then).is_absolute() and Path(now).parts[-len(Path(then).parts) :] == Path(then).parts


def changes_batches(what: str) -> bool:
    """Whether a recorded change may have altered which images a step gets, or its views."""
    harmless = [f"{key} was " for key, _, rule in leaves(Config()) if not rule.shapes_result]
    return not what.startswith((*harmless, _NUMERICS))


def _is_harmless(key: str, config: Config, value: object) -> bool:
    if key == "run.steps":
        schedules = (schedule for _, schedule, _ in walk(config) if isinstance(schedule, Schedule))
        return all(schedule.end in (None, schedule.peak) or schedule.decay.steps is not None for schedule in schedules)
    # A resume needs its starting weights no more.
    return (
        key in ("init.weights", "init.network", "gram.weights", "gram.network") and not getattr(config, key[:4]).weights
    )
