"""The reference of all settings, made from the dataclasses so that it cannot drift from them."""

import dataclasses
from collections.abc import Mapping, Sequence

from dinotrain.config.fields import Rule, as_typed, walk
from dinotrain.config.schedule import Curve, Span

_INTRODUCTION = """\
# Settings

`make settings` writes this page from the dataclasses in `dinotrain/config/`, and a test holds it to them. A recipe
replaces many of these defaults: `dinotrain train recipe=NAME --settings` shows its values. The parts of a
[curve](#a-curve) and a [span](#a-span) are at the end, as in `schedule.lr.warmup.steps=500`."""


def settings_table(settings: object) -> str:
    lines = []
    for key, value, rule in walk(settings):
        if dataclasses.is_dataclass(value):
            lines += [f"\n{key}: {rule.help}"]
        else:
            lines += [f"  {f'{key}={as_typed(value)}':<44} {_meaning(rule)}"]
    return "\n".join(lines)


def markdown_reference(commands: Mapping[type, Sequence[str]]) -> str:
    """`commands` are by the class of their settings."""
    lines = [_INTRODUCTION]
    for kind, names in commands.items():
        lines += ["", f"## {', '.join(names)}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for key, value, rule in walk(kind()):
            if key.count(".") > 1 and key.startswith(("schedule.", "distill.")):
                continue
            if dataclasses.is_dataclass(value):
                parts = {Curve: " A curve.", Span: " A span."}.get(type(value), "")
                lines += [f"| **{key}** | | {rule.help}{parts} |"]
            else:
                lines += [_row(key, value, rule)]
    for kind in (Curve, Span):
        lines += ["", f"## A {kind.__name__.lower()}", "", "| Part | Default | Meaning |", "|---|---|---|"]
        lines += [_row(key, value, rule) for key, value, rule in walk(kind()) if "." not in key]
    return "\n".join(lines) + "\n"


def _row(key: str, value: object, rule: Rule) -> str:
    default = "" if dataclasses.is_dataclass(value) or value == "" else f"`{as_typed(value)}`"
    return f"| `{key}` | {default} | {_meaning(rule)}{' A span.' * isinstance(value, Span)} |"


def _meaning(rule: Rule) -> str:
    return rule.help + (f" One of: {', '.join(rule.choices)}." if rule.choices else "")
