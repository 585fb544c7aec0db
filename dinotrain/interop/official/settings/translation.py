"""`Translation` records what becomes of each official setting, so that none is dropped without notice."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from dinotrain.config.fields import format_value
from dinotrain.config.hints import suggestion
from dinotrain.errors import UserError


class OutcomeKind(StrEnum):
    """The values are the headings of the report."""

    CARRIED = "carried over"
    UNUSED = "has no effect there"
    UNSUPPORTED = "not supported here"


@dataclass(frozen=True)
class SettingOutcome:
    kind: OutcomeKind
    note: str
    changes_result: bool = False


class Translation:
    """Indexing gives an official setting's value, or its default. All keys are dotted."""

    def __init__(self, trainer: str, base_recipe: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.trainer = trainer
        self.base_recipe = base_recipe
        self.given = given  # the official settings that the file states
        self.defaults = defaults  # the official trainer's
        self.ours: dict[str, Any] = {}  # the result, which applies on top of `base_recipe`
        self.outcomes: dict[str, SettingOutcome] = {}  # by official key
        self._last_read_key = ""

    def __getitem__(self, key: str) -> Any:
        self._last_read_key = key
        default = self.defaults.get(key)
        value = self.given.get(key, default)
        if isinstance(value, str) and isinstance(default, bool | int | float):
            raise TypeError(f"{key} must not be a string")
        return value

    def carry(self, keys: str | Sequence[str], ours: Mapping[str, Any]) -> None:
        """Records that one or more official settings become the settings `ours`."""
        self.ours |= ours
        note = " ".join(f"{key}={format_value(value)}" for key, value in ours.items())
        official_keys = [keys] if isinstance(keys, str) else keys
        for key in official_keys:
            self.outcomes[key] = SettingOutcome(OutcomeKind.CARRIED, note)

    def copy(self, our_keys: Mapping[str, str]) -> None:
        """Carries values over unchanged. `our_keys` gives our key for each official key."""
        for theirs, ours in our_keys.items():
            self.carry(theirs, {ours: self[theirs]})

    def expect(self, values: Mapping[str, Any]) -> None:
        """For settings that we lack. We always behave as with `values`, so any other value is unsupported."""
        for key, value in values.items():
            if self[key] == value:
                self.outcomes[key] = SettingOutcome(OutcomeKind.CARRIED, "it is always so here")
            else:
                self.mark_unsupported(key, f"here it is always {format_value(value)}")

    def mark_unsupported(self, key: str, instead: str) -> None:
        """The setting changes the result, so the user must accept its loss. `instead` says what happens here."""
        self.outcomes[key] = SettingOutcome(OutcomeKind.UNSUPPORTED, instead, changes_result=True)

    def mark_harmless(self, *keys: str, why: str) -> None:
        """We do not support these settings, but they do not change the result."""
        self._mark_remaining(keys, SettingOutcome(OutcomeKind.UNSUPPORTED, f"the result is the same; {why}"))

    def mark_unused(self, *keys: str, why: str = "") -> None:
        """These settings have no effect in the official trainer either."""
        self._mark_remaining(keys, SettingOutcome(OutcomeKind.UNUSED, why))

    def _mark_remaining(self, keys: Sequence[str], outcome: SettingOutcome) -> None:
        """A key that has an outcome keeps it. A key that ends in a dot stands for its whole section."""
        for key in keys:
            members = [key]
            if key.endswith("."):
                members = [member for member in (*self.defaults, *self.given) if member.startswith(key)]
            for member in members:
                self.outcomes.setdefault(member, outcome)

    def set_note(self, key: str, note: str) -> None:
        self.outcomes[key] = replace(self.outcomes[key], note=note)

    @contextmanager
    def translating(self, source: str) -> Iterator[None]:
        """Surrounds the translation. It blames an error on the last key read, and finally marks the unknown keys."""
        try:
            yield
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
            key = self._last_read_key
            if key in self.given:
                raise UserError(f"{source} has an odd value of {key}, {self.given[key]!r:.60}") from error
            raise UserError(f"{source} lacks {key}") from error
        for key in self.given:
            if key not in self.outcomes:
                self.mark_unsupported(key, "it is unknown to dinotrain")

    def keys_that_change_result(self) -> list[str]:
        return [key for key, outcome in self.outcomes.items() if outcome.changes_result]

    def require_consent(self, accepted: list[str], source: str) -> None:
        """`accepted` must name exactly the unsupported settings that change the result."""
        needed = self.keys_that_change_result()
        for key in accepted:
            if key not in needed:
                raise UserError(f"accept names {key}, which needs no consent{suggestion(key, needed)}")
        missing = [key for key in needed if key not in accepted]
        if missing:
            details = "; ".join(f"{key}={format_value(self[key])} ({self.outcomes[key].note})" for key in missing)
            raise UserError(
                f"{source} has settings that are not supported here and may change the result: {details}. "
                f"To go on without them, add accept=[{','.join(needed)}]"
            )

    def report(self) -> list[str]:
        """Lists the outcome of each setting that the file states, and of each default that needed consent."""
        keys = sorted(key for key, outcome in self.outcomes.items() if key in self.given or outcome.changes_result)
        lines = []
        for kind in OutcomeKind:
            rows = [self._report_row(key) for key in keys if self.outcomes[key].kind == kind]
            if rows:
                lines += [f"{kind}:", *rows]
        return lines

    def _report_row(self, key: str) -> str:
        outcome = self.outcomes[key]
        setting = f"{key}={format_value(self.given.get(key, self.defaults.get(key)))}"
        note = f"accepted: {outcome.note}" if outcome.changes_result else outcome.note
        return f"  {setting:<58} {note}".rstrip()


def nest_by_dots(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return tree
