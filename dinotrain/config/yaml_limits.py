"""Refuses YAML that is too deep, or that its aliases make too large, before anything is built from it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from dinotrain.errors import UserError

MOST_DEPTH = 16
MOST_VALUES, MOST_IN_MIXTURE = 10_000, 100_000
_LETTERS_PER_VALUE = 1000  # a longer text counts as several


@dataclass
class _Open:
    anchor: str | None
    values_before: int
    deepest: int


def check_yaml(text: bytes | str, what: str, most_values: int = MOST_VALUES) -> None:
    """Mistakes of syntax are left for the caller's loader to name."""
    values, opened = 0, [_Open(None, 0, 0)]
    anchors: dict[str | None, tuple[int, int]] = {}  # values and levels
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.BaseLoader):
            size = levels = 0
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append(_Open(event.anchor, values, 0))
                size, anchors[event.anchor] = 1, (0, MOST_DEPTH + 1)  # an alias within it would never end
            elif isinstance(event, yaml.CollectionEndEvent):
                closed = opened.pop()
                levels = closed.deepest + 1
                anchors[closed.anchor] = values - closed.values_before, levels
            elif isinstance(event, yaml.ScalarEvent):
                size, levels = anchors[event.anchor] = 1 + len(event.value) // _LETTERS_PER_VALUE, 0
            elif isinstance(event, yaml.AliasEvent):
                size, levels = anchors.get(event.anchor, (1, 0))
            values, opened[-1].deepest = values + size, max(opened[-1].deepest, levels)
            if len(opened) - 1 + levels > MOST_DEPTH:
                raise UserError(f"{what} is nested more than {MOST_DEPTH} levels deep")
            if values > most_values:
                raise UserError(f"{what} holds more than {most_values:,} values, with its aliases written out")


def check_chosen_files(folder: Path, names: Iterable[str]) -> None:
    """`names` are like `recipe/mine`. It follows their `defaults`, so a file that is not used may hold anything."""
    waiting, seen = [folder / name for name in names], set()
    while waiting:
        file = Path(os.path.normpath(f"{str(waiting.pop()).removesuffix('.yaml')}.yaml"))
        if file not in seen and file.is_file():
            seen.add(file)
            check_yaml(text := file.read_bytes(), str(file))
            waiting += [folder / name[1:] if name.startswith("/") else file.parent / name for name in _defaults(text)]


def _defaults(text: bytes) -> Iterator[str]:
    try:
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        return
    entries = content.get("defaults", []) if isinstance(content, dict) else []
    for entry in entries:
        if isinstance(entry, str):
            yield entry.partition("@")[0]
        for key, chosen in entry.items() if isinstance(entry, dict) else ():
            group = key.rpartition(" ")[2].partition("@")[0]  # as in `override /model@package`
            yield from (f"{group}/{name}" for name in (chosen if isinstance(chosen, list) else [chosen]))
