"""What differs between a run's stored settings and those it is resumed with."""

from collections.abc import Iterator
from pathlib import Path

from dinotrain.config.fields import Flag, as_typed, flattened, leaves, walk
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config

_NUMERICS = "the precision in use"


def result_changes(stored: Config, config: Config, steps_done: int = 1) -> dict[str, str]:
    """The changes that would alter the result, by key. Both configs are settled."""
    has_anchored = stored.has_gram_teacher(steps_done) or config.has_gram_teacher(steps_done)
    unused = () if has_anchored else ("gram.", "schedule.gram_weight.")
    values = {key: value for key, value, rule in leaves(config) if rule.shapes_result}
    own = {
        key: what
        for key, what in all_changes(stored, config).items()
        if key in values and not key.startswith(unused) and not _is_harmless(key, config, values[key])
    }
    return own | {key: what for key, what, is_free in _plugin_changes(stored, config) if not is_free}


def all_changes(stored: Config, config: Config) -> dict[str, str]:
    """Also those that need no consent, as of precision or of what is kept."""
    before, changes = {key: value for key, value, _ in leaves(stored)}, {}
    for key, value, rule in leaves(config):
        # Settled lengths are compared in steps.
        other_unit = key.startswith(("run.", "schedule.")) and key.endswith((".epochs", ".share", ".most_steps"))
        if other_unit or key == "ext" or rule.flags & (Flag.ONE_START | Flag.UNRECORDED):
            continue
        if value != before[key] and not (rule.is_path and is_same_path(before[key], value, stored.record.cwd)):
            changes[key] = f"{key} was {as_typed(before[key])} and is now {as_typed(value)}"
    changes |= {key: what for key, what, _ in _plugin_changes(stored, config)}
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


def _plugin_changes(stored: Config, config: Config) -> Iterator[tuple[str, str, bool]]:
    """The key, what has changed, and whether the result stays the same."""
    for name in sorted({*stored.record.plugins, *config.record.plugins}):
        then, now, key = stored.record.plugins.get(name), config.record.plugins.get(name), f"ext.{name}"
        kind = (now or then or {})["kind"]
        if not (then and now):  # for a dataset, the images' fingerprint decides
            yield key, f"the plug-in {name!r} is {'new' if now else 'turned off'}", kind in ("Logger", "Dataset")
            continue
        if differing := [part for part, digest in then["sha256"].items() if now["sha256"].get(part, digest) != digest]:
            digest = now["sha256"][differing[-1]][:8]
            yield f"{key}.__code__", f"the code of the plug-in {name!r} has changed (now {digest})", kind == "Logger"
        before, after = (dict(flattened(one.ext.get(name, {}), f"{key}.")) for one in (stored, config))
        for part in sorted(part for part in {*before, *after} if before.get(part) != after.get(part)):
            what = f"{part} was {as_typed(before.get(part))} and is now {as_typed(after.get(part))}"
            yield part, what, kind == "Logger" or part.split(".")[2] in now["free"]


def _is_harmless(key: str, config: Config, value: object) -> bool:
    if key == "run.steps":
        schedules = (schedule for _, schedule, _ in walk(config) if isinstance(schedule, Schedule))
        every = *schedules, *config.loss_weights.values()
        return all(schedule.end in (None, schedule.peak) or schedule.decay.steps is not None for schedule in every)
    # A resume needs its starting weights no more.
    return (
        key in ("init.weights", "init.network", "gram.weights", "gram.network") and not getattr(config, key[:4]).weights
    )
