"""Refuses YAML that is nested too deeply, or that its aliases make too large, before anything is built from it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from dinotrain.errors import UserError

MAX_DEPTH = 16
MAX_VALUES = 10_000
MAX_IN_MIXTURE = 100_000
_CHARACTERS_PER_VALUE = 1000  # a longer text counts as several values


@dataclass(frozen=True)
class _Size:
    """What a node amounts to once its aliases are written out."""

    values: int
    levels: int


@dataclass
class _OpenCollection:
    anchor: str | None
    values_before: int
    levels_inside: int = 0


def check_yaml(text: bytes | str, what: str, most_values: int = MAX_VALUES) -> None:
    """Measures the text from the parser's events. Syntax errors are left for the caller's loader to report."""
    values = 0
    stack = [_OpenCollection(anchor=None, values_before=0)]
    anchors: dict[str | None, _Size] = {}
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.BaseLoader):
            added = _Size(values=0, levels=0)
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(_OpenCollection(event.anchor, values))
                # An alias of a collection within that same collection would nest without end.
                anchors[event.anchor] = _Size(values=0, levels=MAX_DEPTH + 1)
                added = _Size(values=1, levels=0)
            elif isinstance(event, yaml.CollectionEndEvent):
                closed = stack.pop()
                added = _Size(values=0, levels=closed.levels_inside + 1)
                anchors[closed.anchor] = _Size(values - closed.values_before, added.levels)
            elif isinstance(event, yaml.ScalarEvent):
                added = _Size(values=1 + len(event.value) // _CHARACTERS_PER_VALUE, levels=0)
                anchors[event.anchor] = added
            elif isinstance(event, yaml.AliasEvent):
                added = anchors.get(event.anchor, _Size(values=1, levels=0))

            values += added.values
            stack[-1].levels_inside = max(stack[-1].levels_inside, added.levels)
            if len(stack) - 1 + added.levels > MAX_DEPTH:
                raise UserError(f"{what} is nested more than {MAX_DEPTH} levels deep")
            if values > most_values:
                raise UserError(f"{what} holds more than {most_values:,} values, with its aliases written out")


def check_chosen_files(folder: Path, names: Iterable[str]) -> None:
    """Checks the files with names like `recipe/mine`, and those that their `defaults` lead to.

    The other files in the folder are never read, and so may hold anything.
    """
    pending = [folder / name for name in names]
    seen = set()
    while pending:
        stem = str(pending.pop()).removesuffix(".yaml")
        file = Path(os.path.normpath(f"{stem}.yaml"))
        if file in seen or not file.is_file():
            continue
        seen.add(file)
        text = file.read_bytes()
        check_yaml(text, str(file))
        for name in _names_in_defaults(text):
            pending.append(folder / name[1:] if name.startswith("/") else file.parent / name)


def _names_in_defaults(text: bytes) -> Iterator[str]:
    try:
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        return
    if not isinstance(content, dict):
        return
    for entry in content.get("defaults", []):
        if isinstance(entry, str):
            yield entry.partition("@")[0]
        elif isinstance(entry, dict):
            for key, chosen in entry.items():
                group = key.rpartition(" ")[2].partition("@")[0]  # as in `override /model@package`
                options = chosen if isinstance(chosen, list) else [chosen]
                yield from (f"{group}/{option}" for option in options)
