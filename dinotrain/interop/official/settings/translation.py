"""Keeps account of another trainer's settings while they are translated, so that none is passed over in silence."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinotrain.config.fields import as_typed, flattened
from dinotrain.config.hints import suggestion
from dinotrain.config.yaml_limits import check_yaml
from dinotrain.errors import UserError

_MOST_BYTES = 1 << 20


class Fate(StrEnum):
    CARRIED = "carried over"
    IDLE = "has no effect there"
    UNSUPPORTED = "not supported here"


class Row(NamedTuple):
    fate: Fate
    note: str
    changes_result: bool = False


class Translation:
    """`given` and `defaults` are by dotted key. `ours` fills up with our settings, on top of the recipe `base`."""

    def __init__(self, trainer: str, base: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.trainer, self.base, self.given, self.defaults = trainer, base, given, defaults
        self.ours: dict[str, Any] = {}
        self.rows: dict[str, Row] = {}
        self._last_read = ""

    def __getitem__(self, key: str) -> Any:
        self._last_read = key
        value, usual = self.given.get(key, self.defaults.get(key)), self.defaults.get(key)
        if isinstance(value, str) and isinstance(usual, bool | int | float):
            raise TypeError
        return value

    def carry(self, theirs: str, ours: Mapping[str, Any]) -> None:
        """`theirs` are one or more keys, with spaces between."""
        self.ours |= ours
        note = " ".join(f"{key}={as_typed(value)}" for key, value in ours.items())
        self.rows |= dict.fromkeys(theirs.split(), Row(Fate.CARRIED, note))

    def copy(self, pairs: Mapping[str, str]) -> None:
        for theirs, ours in pairs.items():
            self.carry(theirs, {ours: self[theirs]})

    def idle(self, theirs: str, why: str = "") -> None:
        """A key that ends in a dot stands for all below it that have no row yet."""
        self._mark(theirs, Row(Fate.IDLE, why))

    def harmless(self, theirs: str, why: str) -> None:
        self._mark(theirs, Row(Fate.UNSUPPORTED, f"the result is the same; {why}"))

    def unsupported(self, theirs: str, instead: str) -> None:
        self.rows[theirs] = Row(Fate.UNSUPPORTED, instead, changes_result=True)

    def only(self, values: Mapping[str, Any]) -> None:
        """We have no setting for these, and always behave as with the given values."""
        for key, value in values.items():
            if self[key] == value:
                self.rows[key] = Row(Fate.CARRIED, "it is always so here")
            else:
                self.unsupported(key, f"here it is always {as_typed(value)}")

    @contextmanager
    def reading(self, source: str) -> Iterator[None]:
        """Around the translation. Whatever that has not dealt with is unknown."""
        try:
            yield
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
            key = self._last_read
            problem = f"has an odd value of {key}, {self.given[key]!r:.60}" if key in self.given else f"lacks {key}"
            raise UserError(f"{source} {problem}") from error
        for key in (key for key in self.given if key not in self.rows):
            self.unsupported(key, "it is unknown to dinotrain")

    def require_consent(self, accepted: list[str], source: str) -> None:
        blocking = [key for key, row in self.rows.items() if row.changes_result]
        for key in (key for key in accepted if key not in blocking):
            raise UserError(f"accept names {key}, which needs no consent{suggestion(key, blocking)}")
        if refused := [key for key in blocking if key not in accepted]:
            listed = "; ".join(f"{key}={as_typed(self[key])} ({self.rows[key].note})" for key in refused)
            raise UserError(
                f"{source} has settings that are not supported here and may change the result: {listed}. "
                f"To go on without them, add accept=[{','.join(blocking)}]"
            )

    def table(self) -> list[str]:
        """Of the settings that their file gives, and of any default that needed consent."""
        lines = []
        for fate in Fate:
            keys = [
                key for key, row in self.rows.items() if row.fate == fate and (key in self.given or row.changes_result)
            ]
            lines += [f"{fate}:"] * bool(keys)
            for key, row in ((key, self.rows[key]) for key in sorted(keys)):
                theirs = f"{key}={as_typed(self.given.get(key, self.defaults.get(key)))}"
                lines.append(f"  {theirs:<58} {'accepted: ' * row.changes_result}{row.note}".rstrip())
        return lines

    def _mark(self, theirs: str, row: Row) -> None:
        for name in theirs.split():
            keys = [key for key in (*self.defaults, *self.given) if key.startswith(name)] if name[-1] == "." else [name]
            self.rows |= {key: row for key in keys if key not in self.rows}


def read_settings(path: Path) -> dict[str, Any]:
    """By dotted key. Nothing in the file is resolved or run."""
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is larger than {_MOST_BYTES >> 20} MiB, so it is no trainer's settings")
    check_yaml(text := path.read_bytes(), str(path))
    try:
        content = OmegaConf.to_container(OmegaConf.create(text.decode("utf-8-sig")))  # PyYAML takes 1e-5 for text
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError, AssertionError) as error:
        raise UserError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} holds no settings")
    return dict(flattened(content))


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        section, (*parents, name) = tree, key.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return tree
