"""The reference of all settings, made from the dataclasses so that it cannot drift from them."""

import dataclasses
from collections.abc import Mapping, Sequence

from dinotrain.config.fields import MOST_ENTRIES, MOST_REAL, Flag, Rule, as_typed, leaves, walk
from dinotrain.config.hints import matching_keys
from dinotrain.config.products import MOST_PARAMETERS, MOST_PIXELS, MOST_STAGES, MOST_TOKENS
from dinotrain.config.schema.schedule import Duration, Schedule
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.schema.training import Config
from dinotrain.config.yaml_limits import MOST_DEPTH, MOST_IN_MIXTURE, MOST_VALUES
from dinotrain.errors import UserError
from dinotrain.plugins.selection import plugin_settings

_INTRODUCTION = f"""\
# Settings

`make settings` writes this page from the dataclasses in `dinotrain/config/`, and a test holds it to them. A recipe
replaces many of these defaults: `dinotrain train recipe=NAME --settings` shows its values. The parts of a
[schedule](#a-schedule) and a [duration](#a-duration) are at the end, as in `schedule.lr.warmup.steps=500`.
`dinotrain COMMAND --settings WORD` searches keys, meanings and the names that other trainers use, such as `batch_size`.

## On the command line

| Case | Rule |
|---|---|
| a path | is taken letter for letter, apart from Hydra's quotes around all of it: `"data.path='a b'"` |
| a URL | can name images, or [a run and its weights](../guides/without-slurm.md#a-run-in-object-storage) |
| a key given twice | the later value holds, with a notice; `plugins`, `seeds`, `exclude` and `curated` collect theirs |
| two values of `model` | are refused, except by `curate`; so are two paths for one input, except beside a recipe |
| a typed training setting that others leave without effect | gets a notice that names the cause |

## Limits

The tables give each setting's own range. Beyond those:

| What | At most |
|---|---|
| any other number, in size; none may be `nan` or `inf` | 2⁶³ − 1 if whole, or else {MOST_REAL:g} |
| entries of a list | {MOST_ENTRIES:,}; {MOST_STAGES} for `model.stages`, and 256 rows of `crops.sizes` |
| parameters of a backbone | {MOST_PARAMETERS:,} |
| patches of one crop | {MOST_TOKENS:,} |
| pixel values in the crops of a micro-batch | {MOST_PIXELS:,} |
| a length in epochs | as many steps as `run.steps` allows |
| nesting in a YAML file or a typed value | {MOST_DEPTH} levels |
| values in a YAML file, with its aliases written out | {MOST_VALUES:,}; {MOST_IN_MIXTURE:,} in a mixture |"""


def settings_table(settings: object, search: Sequence[str] = ()) -> str:
    """With words to `search` for, only the settings that match one of them."""
    lines, found = [], {key for word in search for key in matching_keys(word, settings)}
    of_plugins = plugin_settings(settings) if isinstance(settings, Config | PluginSettings) else ()
    added = [row for row in of_plugins if not search or any(word in row[0] for word in search)]
    if search and not (found or added):
        raise UserError(f"no setting matches {' or '.join(map(repr, search))}; --settings alone lists all")
    for key, value, rule in (one for one in leaves(settings) if one[0] in found) if search else walk(settings):
        if Flag.INTERNAL in rule.flags:
            continue
        if dataclasses.is_dataclass(value):
            lines += [f"\n{key}: {rule.help}"]
        else:
            lines += [f"  {f'{key}={as_typed(value)}':<44} {_meaning(rule)}"]
    return "\n".join([*lines, *(f"  {f'{key}={value}':<44} {_meaning(rule)}".rstrip() for key, value, rule in added)])


def markdown_reference(commands: Mapping[type, Sequence[str]]) -> str:
    """`commands` are by the class of their settings."""
    lines = [_INTRODUCTION]
    for kind, names in commands.items():
        lines += ["", f"## {', '.join(names)}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for key, value, rule in walk(kind()):
            if Flag.INTERNAL in rule.flags or (key.count(".") > 1 and key.startswith(("schedule.", "distill."))):
                continue
            if dataclasses.is_dataclass(value):
                parts = {Schedule: " A schedule.", Duration: " A duration."}.get(type(value), "")
                lines += [f"| **{key}** | | {rule.help}{parts} |"]
            else:
                lines += [_row(key, value, rule)]
    for kind in (Schedule, Duration):
        lines += ["", f"## A {kind.__name__.lower()}", "", "| Part | Default | Meaning |", "|---|---|---|"]
        lines += [_row(key, value, rule) for key, value, rule in walk(kind()) if "." not in key]
    return "\n".join(lines) + "\n"


def _row(key: str, value: object, rule: Rule) -> str:
    default = "" if dataclasses.is_dataclass(value) or value == "" else f"`{as_typed(value)}`"
    return f"| `{key}` | {default} | {_meaning(rule)}{' A duration.' * isinstance(value, Duration)} |"


def _meaning(rule: Rule) -> str:
    return rule.help + (f" One of: {', '.join(rule.choices)}." if rule.choices else "") + _range(rule)


def _range(rule: Rule) -> str:
    limits = {"at least": rule.least, "above": rule.above, "at most": rule.most, "below": rule.below}
    text = ", ".join(f"{words} {limit:,}" for words, limit in limits.items() if limit is not None and limit != 2**63)
    return text and f" {text.capitalize()}."
