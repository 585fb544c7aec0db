"""`dinotrain launch COMMAND`: any other command as a SLURM job, with a rank on each GPU."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dinotrain.config.overrides import is_cluster_word, unquoted
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.shards.index import Indexing
from dinotrain.data.sources import open_source
from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import ranks_per_node
from dinotrain.launch.slurm.container import named_paths
from dinotrain.launch.slurm.submit import hand_over, preview, require_launcher
from dinotrain.resolve.training import load_config
from dinotrain.runs.launches import JOB_SUFFIX

RANKED = ("embed", "eval", "visualize", "curate")  # the others run as one process


def site_settings(words: Sequence[str], config_dir: str | None) -> Config:
    """For their `cluster`. The job's logs and its copy of the code go beside `out`, which may have to be empty."""
    outs = (word.lstrip("+") for word in reversed(words))
    out = next((unquoted(word.removeprefix("out=")) for word in outs if word.startswith("out=")), words[0])
    folder = f"run.dir={Path(out).expanduser()}{JOB_SUFFIX}"
    return load_config(["recipe=demo", *filter(is_cluster_word, words), folder], config_dir)


def launch_command(
    entry: str, words: Sequence[str], config_dir: str | None, dry: bool, settings: object = None
) -> None:
    """`words` are the command with its own settings, which are checked already, and any `cluster` settings.

    `entry` is the module that runs them. A container gets the paths among the command's `settings`.
    """
    config, command = site_settings(words, config_dir), [word for word in words if not is_cluster_word(word)]
    cluster, plugins = config.cluster, settings if isinstance(settings, PluginSettings) else None
    config.plugins = plugins.plugins if plugins else []
    if command[0] not in RANKED:
        if cluster.nodes > 1:
            raise UserError(f"{command[0]} runs as one process, so it needs cluster.nodes=1")
        gpus = cluster.gpus_per_node if any(word.startswith("cluster.gpus_per_node=") for word in words) else 0
        config.cluster = replace(cluster, ranks_per_node=1, gpus_per_node=gpus)
    each, paths = ranks_per_node(config), named_paths(settings) if settings else []
    if dry:
        print(preview(config, each, paths))
        return
    require_launcher(config, words)
    if cluster.container and (data := getattr(settings, "data", None)):
        with suppress(UserError):  # the job may be the one that indexes them, or wait for one that writes them
            paths += open_source(data.path, "data.path", data, Indexing(allowed=False), plugins).folders()
    hand_over(config, each, [entry, *command], paths=paths)
