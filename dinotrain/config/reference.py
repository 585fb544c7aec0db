"""Lists settings: as a table for `--settings`, and as the manual's reference page. Both come from the dataclasses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import is_dataclass, replace

from dinotrain.config.conflicts import MAX_PARAMETERS, MAX_PATCHES, MAX_PIXEL_VALUES, MAX_STAGES
from dinotrain.config.fields import (
    MAX_FLOAT,
    MAX_INT,
    MAX_LIST_ENTRIES,
    FieldInfo,
    Flag,
    format_value,
    is_within,
    leaves,
    parts_of_section,
    walk,
)
from dinotrain.config.hints import matching_keys
from dinotrain.config.schema.schedule import Duration, Schedule
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.schema.training import Config
from dinotrain.config.validate import MAX_SIZE_ROWS
from dinotrain.config.yaml_limits import MAX_DEPTH, MAX_IN_MIXTURE, MAX_VALUES
from dinotrain.errors import UserError
from dinotrain.plugins.settings import list_plugin_settings

_INTRODUCTION = f"""\
# Settings

This page lists every setting of every command, with its default. A recipe replaces many of the defaults. These commands
show the values that a recipe gives:

```bash
dinotrain train recipe=demo --settings              # the settings that people usually change, and your overrides
dinotrain train recipe=demo --settings --all        # every setting
dinotrain train recipe=demo --settings batch_size   # a search of keys, help texts and other trainers' names
```

The parts of a [schedule](#a-schedule) and of a [duration](#a-duration) are at the end of the page. They are set like
`schedule.lr.warmup.steps=500`. `make settings` writes this page from the dataclasses in `dinotrain/config/`.

## Where a value comes from

Each of these sources replaces the values of the sources before it.

1. The recipe, with the groups `model=`, `data=` and `cluster=`.
2. The weights in `init.weights`, `distill.teacher` or `run.from`. They give the architecture and the normalisation.
3. The stored settings of the run in `run.dir`, when it is resumed.
4. The overrides on the command line.

## On the command line

| Case | Rule |
|---|---|
| a path | It is taken literally. Only Hydra's quotes around the whole path are removed: `"data.path='a b'"`. |
| a URL | It can name images, or [a run and its weights](../guides/without-slurm.md#a-run-in-object-storage). |
| a key given twice | The later value holds, with a notice. `plugins`, `seeds`, `exclude` and `curated` collect all their values. |
| two values of `model` | They are refused, except by `curate`. The commands without a recipe also refuse two paths for one input. |
| a setting that has no effect | The message names the cause. The commands without a recipe refuse the setting. Training mostly gives a notice, because one list of overrides often serves several recipes. |

## Limits

The tables give the range of each setting. These limits hold as well:

| What | At most |
|---|---|
| the magnitude of any number; `nan` and `inf` are refused | 2⁶³ − 1 for an integer, or else {MAX_FLOAT:g} |
| entries of a list | {MAX_LIST_ENTRIES:,}; {MAX_STAGES} for `model.stages`, and {MAX_SIZE_ROWS} rows of `crops.sizes` |
| parameters of a backbone | {MAX_PARAMETERS:,} |
| patches of one crop | {MAX_PATCHES:,} |
| pixel values in the crops of a micro-batch | {MAX_PIXEL_VALUES:,} |
| a length in epochs | as many steps as `run.steps` allows |
| nesting in a YAML file or an override | {MAX_DEPTH} levels |
| values in a YAML file, with its aliases written out | {MAX_VALUES:,}; {MAX_IN_MIXTURE:,} in a mixture |"""  # noqa: E501


def full_table(settings: object) -> str:
    """Every setting, under the headings of the sections."""
    lines = []
    for key, value, info in walk(settings):
        if Flag.INTERNAL in info.flags:
            continue
        if is_dataclass(value):
            lines.append(f"\n{key}: {info.help}")
        else:
            lines.append(_table_line(key, format_value(value), info))
    return "\n".join([*lines, *_plugin_lines(settings).values()])


def short_table(config: Config, overridden: Collection[str]) -> str:
    """The settings that people usually change, those that are overridden, and those of the plug-ins."""
    keys = {key for key, _, info in leaves(config) if info.common}
    for key, _, info in walk(config):
        keys.update(f"{key}.{part}" for part in info.common_parts)
        if any(is_within(key, given) for given in overridden):
            keys.add(key)
    footer = "\n--settings --all lists every setting, and --settings WORD searches them."
    return "\n".join([*_table_lines(config, keys), *_plugin_lines(config).values(), footer])


def search_table(settings: object, terms: Sequence[str]) -> str:
    """The settings that match any of the terms."""
    keys = set()
    for term in terms:
        keys.update(matching_keys(term, settings))
    lines = _table_lines(settings, keys)
    for key, line in _plugin_lines(settings).items():
        if any(term in key for term in terms):
            lines.append(line)
    if not lines:
        raise UserError(f"no setting matches {' or '.join(map(repr, terms))}; --settings --all lists them all")
    return "\n".join(lines)


def markdown_reference(commands: Mapping[type, Sequence[str]]) -> str:
    """The reference page. `commands` holds the names of the commands that take each class of settings."""
    lines = [_INTRODUCTION]
    for kind, names in commands.items():
        lines += ["", f"## {', '.join(names)}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += _markdown_rows(kind())
    for kind in (Schedule, Duration):
        lines += ["", f"## A {kind.__name__.lower()}", "", "| Part | Default | Meaning |", "|---|---|---|"]
        lines += [_markdown_row(name, value, info) for name, value, info in parts_of_section(kind())]
    return "\n".join(lines) + "\n"


def _table_lines(settings: object, keys: Collection[str]) -> list[str]:
    """Without headings, a part of a schedule or a duration needs the help of the whole to be understood."""
    wholes = {key: info.help for key, value, info in walk(settings) if isinstance(value, Schedule | Duration)}
    lines = []
    for key, value, info in leaves(settings):
        if key in keys and Flag.INTERNAL not in info.flags:
            context = [text for whole, text in wholes.items() if is_within(key, whole)]
            lines.append(_table_line(key, format_value(value), replace(info, help=" ".join([*context, info.help]))))
    return lines


def _plugin_lines(settings: object) -> dict[str, str]:
    if not isinstance(settings, Config | PluginSettings):
        return {}
    return {key: _table_line(key, value, info) for key, value, info in list_plugin_settings(settings)}


def _table_line(key: str, value: str, info: FieldInfo) -> str:
    override = f"{key}={value}"
    return f"  {override:<44} {_meaning(info)}".rstrip()


def _markdown_rows(section: object, prefix: str = "") -> list[str]:
    """The parts of schedules and durations are left out, because the page lists them once at its end."""
    rows = []
    for name, value, info in parts_of_section(section):
        key = prefix + name
        if Flag.INTERNAL in info.flags:
            continue
        if isinstance(value, Schedule | Duration):
            rows.append(f"| **{key}** | | {info.help} A {type(value).__name__.lower()}. |")
        elif is_dataclass(value):
            rows.append(f"| **{key}** | | {info.help} |")
            rows += _markdown_rows(value, key + ".")
        else:
            rows.append(_markdown_row(key, value, info))
    return rows


def _markdown_row(key: str, value: object, info: FieldInfo) -> str:
    meaning = _meaning(info).replace("|", r"\|")
    if isinstance(value, Duration):
        return f"| `{key}` |  | {meaning} A duration. |"
    default = "" if value == "" else f"`{format_value(value)}`"
    return f"| `{key}` | {default} | {meaning} |"


def _meaning(info: FieldInfo) -> str:
    """The help text, followed by the choices and the range."""
    sentences = [info.help]
    if info.choices:
        sentences.append(f"One of: {', '.join(info.choices)}.")
    limits = {"at least": info.least, "above": info.above, "at most": info.most, "below": info.below}
    phrases = [f"{phrase} {limit:,}" for phrase, limit in limits.items() if limit not in (None, MAX_INT + 1)]
    if phrases:
        sentences.append(f"{', '.join(phrases).capitalize()}.")
    return " ".join(sentences)
