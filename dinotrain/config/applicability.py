"""Checks the `applies_when` conditions of the fields, so that no setting is silently ignored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from dinotrain.config.fields import Condition, Flag, Subject, differing, parts_of_section, walk
from dinotrain.config.overrides import is_open_entry
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError


@dataclass(frozen=True)
class _BoundCondition:
    """A condition, with the section whose field carries it."""

    condition: Condition
    section: Any
    section_key: str

    def why_not(self, key: str, settings: object) -> str | None:
        return self.condition.why_not(Subject(key, settings, self.section, self.section_key))


def no_effect(keys: Sequence[str], cause: str) -> str:
    """The sentence that says that these settings do nothing. `cause` is like "without size="."""
    verb = "has" if len(keys) == 1 else "have"
    return f"{', '.join(keys)} {verb} no effect {cause}"


def refuse_inapplicable(settings: object) -> None:
    """Refuses a setting that is not at its default although a condition with `refuses=True` fails."""
    changed = differing(settings, type(settings)())
    for key, conditions in _conditions_by_key(settings):
        if key not in changed:
            continue
        refusing = [bound for bound in conditions if bound.condition.refuses]
        cause = _first_cause(key, refusing, settings)
        if cause:
            raise UserError(f"{no_effect([key], cause)}; leave it out")


def inapplicable_notices(config: Config, overridden: Sequence[str]) -> list[str]:
    """A notice for each cause that leaves some of the overridden keys without effect."""
    conditions = dict(_conditions_by_key(config))
    for name, weight in config.loss_weights.items():
        conditions.update(_conditions_by_key(weight, f"ext.{name}.weight"))
    # With several students, each has its own value of these, and the common settings do not tell which apply.
    per_student = {key for key, _, info in walk(config) if config.students and Flag.PER_STUDENT in info.flags}

    keys_by_cause = defaultdict(list)
    for key in overridden:
        if key in per_student:
            continue
        field_key = key.rpartition(".")[0] if is_open_entry(key) else key
        notice_only = [bound for bound in conditions.get(field_key, []) if not bound.condition.refuses]
        cause = _first_cause(key, notice_only, config)
        if cause:
            keys_by_cause[cause].append(key)
    return [no_effect(keys, cause) for cause, keys in keys_by_cause.items()]


def _conditions_by_key(
    section: object, section_key: str = "", inherited: Sequence[_BoundCondition] = ()
) -> Iterator[tuple[str, list[_BoundCondition]]]:
    """Each key below `section`, with the conditions of its enclosing sections and then those of its field."""
    for name, value, info in parts_of_section(section):
        key = f"{section_key}.{name}" if section_key else name
        conditions = list(inherited)
        conditions += [_BoundCondition(condition, section, section_key) for condition in info.applies_when]
        yield key, conditions
        if is_dataclass(value):
            yield from _conditions_by_key(value, key, conditions)


def _first_cause(key: str, conditions: Sequence[_BoundCondition], settings: object) -> str | None:
    for condition in conditions:
        if cause := condition.why_not(key, settings):
            return cause
    return None
