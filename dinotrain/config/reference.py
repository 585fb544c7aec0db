"""The reference of all settings, made from the dataclasses so that it cannot drift from them."""

import dataclasses

from dinotrain.config.fields import as_typed, walk


def settings_table(settings: object) -> str:
    lines = []
    for key, value, rule in walk(settings):
        if dataclasses.is_dataclass(value):
            lines += [f"\n{key}: {rule.help}"]
        else:
            choices = f" One of: {', '.join(rule.choices)}." if rule.choices else ""
            lines += [f"  {f'{key}={as_typed(value)}':<44} {rule.help}{choices}"]
    return "\n".join(lines)
