"""What differs between a run's stored settings and those it is resumed with."""

from dinotrain.config.fields import as_typed, leaves, walk
from dinotrain.config.schedule import Curve
from dinotrain.config.schema import Config


def result_changes(stored: Config, config: Config, steps_done: int = 1) -> dict[str, str]:
    """The changes that would alter the result, by key. Both configs are settled."""
    before = {key: value for key, value, _ in leaves(stored)}
    has_anchored = stored.has_gram_teacher(steps_done) or config.has_gram_teacher(steps_done)
    unused = () if has_anchored else ("gram.", "schedule.gram_weight.")
    return {
        key: f"{key} was {as_typed(before[key])} and is now {as_typed(value)}"
        for key, value, rule in leaves(config)
        if value != before[key]
        and rule.shapes_result
        and not key.startswith(unused)
        and not _is_harmless(key, config, value)
    }


def _is_harmless(key: str, config: Config, value: object) -> bool:
    if key == "run.steps":
        curves = (curve for _, curve, _ in walk(config) if isinstance(curve, Curve))
        return all(curve.end in (None, curve.peak) or curve.decay.steps is not None for curve in curves)
    # Settled lengths are compared in steps, and a resume need not name its starting weights again.
    other_unit = key.startswith(("run.", "schedule.")) and key.endswith((".epochs", ".share", ".most_steps"))
    is_unnamed = key in ("init.network", "gram.network") and getattr(config, key[:4]).weights is None
    return other_unit or is_unnamed or (key in ("init.weights", "gram.weights") and value is None)
