"""From a command's words to its settings, with all that they take from stored runs and weights, and their notices."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, TextIO

from dinotrain.config.fields import walk
from dinotrain.config.overrides import repeats
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.operation import HealthConfig
from dinotrain.config.schema.training import Config
from dinotrain.config.unused import without_effect
from dinotrain.config.urls import words_without_secrets
from dinotrain.config.without_recipe import load_settings
from dinotrain.plugins.selection import idle_plugins
from dinotrain.resolve.stored import stored_settings
from dinotrain.utils.stalls import watching_alone


def training_settings(
    words: Sequence[str], config_dir: str | None = None, is_launched: bool = False, fits_batch: bool = True
) -> tuple[Config, list[str]]:
    from dinotrain.config.compose import load_config  # Hydra, which `command_settings` does without

    words = words_without_secrets(words)
    notices = repeats(words, Config(), only_once=["model"])
    find = partial(stored_settings, notices=notices, with_cluster=is_launched)
    timeouts = [
        word.partition("=")[2] for word in words if re.fullmatch(r"health\.timeout_s=[1-9][0-9]{0,8}(\.[0-9]*)?", word)
    ]
    with watching_alone(float(timeouts[-1]) if timeouts else HealthConfig().timeout_s):  # it looks at every path
        config = load_config(words, config_dir, _inherit, find)
    if is_launched and fits_batch and not any(word.lstrip("+").startswith("batch.micro=") for word in words):
        from dinotrain.launch.plan.command import fit_micro_batch

        notices += fit_micro_batch(config)
    return config, [*notices, *without_effect(config, words, is_launched), *idle_plugins(config)]


def command_settings(kind: type, words: Sequence[str]) -> tuple[Any, list[str]]:
    """For a command that needs no recipe."""
    words = words_without_secrets(words)
    # A second input reads as one more. But `curate` is made to be run again with other settings appended.
    replaceable = ("out", "model") if kind is CurateSettings else ("out",)
    inputs = [key for key, _, rule in walk(kind()) if rule.is_path and key not in replaceable]
    notices = repeats(words, kind(), only_once=inputs)
    return load_settings(kind, words), notices


def show_notices(notices: Sequence[str], stream: TextIO | None = None) -> None:
    for notice in notices if os.environ.get("RANK", "0") == "0" else ():
        print(f"notice: {notice}", file=stream or sys.stdout, flush=True)


def _inherit(config: Config, typed: Collection[str]) -> dict[str, Any]:
    if not (config.init.weights or config.distill.teacher or config.run.from_):
        return {}
    from dinotrain.resolve.inherit import inherited_settings

    return inherited_settings(config, typed)
