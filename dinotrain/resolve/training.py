"""From the overrides of `train`, `plan` or `launch` to a checked `Config`."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from dinotrain.config.applicability import inapplicable_notices, no_effect
from dinotrain.config.groups import user_folder
from dinotrain.config.overrides import check_repeats, override_key, values_given
from dinotrain.config.schema.operation import HealthConfig
from dinotrain.config.schema.training import Config
from dinotrain.config.urls import strip_url_secrets
from dinotrain.config.validate import check
from dinotrain.plugins.settings import disabled_plugin_notices
from dinotrain.resolve.order import FindStored, ReadWeights, Sources, resolve_run
from dinotrain.resolve.stored import find_stored_run
from dinotrain.resolve.students import common_overrides, resolve_students
from dinotrain.utils.stalls import stall_watchdog

# `train` reads `cluster.data`, and has a message of its own for `cluster.nodes`.
_CLUSTER_KEYS_OF_TRAIN = ("cluster.data", "cluster.nodes")


def training_settings(
    overrides: Sequence[str], config_dir: str | None = None, is_launched: bool = False
) -> tuple[Config, list[str]]:
    """The settings from all four sources, and the notices about them. `is_launched` is for `launch` and `plan`."""
    overrides = strip_url_secrets(overrides)
    notices = check_repeats(overrides, Config(), only_once=["model"])
    find_stored = partial(find_stored_run, notices=notices, with_cluster=is_launched)
    # Resolving looks at every path, and so could hang on a file system that does not answer.
    with stall_watchdog(_timeout_s(overrides)):
        config = load_config(overrides, config_dir, _read_weights, find_stored)
    notices += _no_effect_notices(config, overrides, is_launched)
    notices += disabled_plugin_notices(config)
    return config, notices


def load_config(
    overrides: Sequence[str],
    config_dir: str | None = None,
    read_weights: ReadWeights | None = None,
    find_stored: FindStored | None = None,
) -> Config:
    """The settings of a job and of its students. By default it opens no weights and no run folder.

    `config_dir`, or else DINOTRAIN_CONF, is a folder with the user's `recipe/`, `cluster/` and so on.
    """
    sources = Sources(user_folder(config_dir), read_weights, find_stored)
    job = resolve_run(common_overrides(overrides), sources)
    job.config.students = resolve_students(job, overrides, sources)
    check(job.config)
    return job.config


def _read_weights(config: Config, overridden: Collection[str]) -> dict[str, Any]:
    if not (config.init.weights or config.distill.teacher or config.run.from_):
        return {}
    from dinotrain.resolve.weights import values_from_weights  # imports PyTorch

    return values_from_weights(config, overridden)


def _timeout_s(overrides: Sequence[str]) -> float:
    """`health.timeout_s`, which is needed before the settings are resolved. An invalid value is refused later."""
    for value in reversed(values_given(overrides, "health.timeout_s")):
        if re.fullmatch(r"[1-9][0-9]{0,8}(\.[0-9]*)?", value):
            return float(value)
    return HealthConfig().timeout_s


def _no_effect_notices(config: Config, overrides: Sequence[str], is_launched: bool) -> list[str]:
    keys = list(dict.fromkeys(override_key(override) for override in overrides))
    launch_keys = [key for key in keys if key.startswith("cluster.") and key not in _CLUSTER_KEYS_OF_TRAIN]
    if is_launched or not launch_keys:
        return inapplicable_notices(config, keys)
    other_keys = [key for key in keys if key not in launch_keys]
    return [no_effect(launch_keys, "without `launch`"), *inapplicable_notices(config, other_keys)]
