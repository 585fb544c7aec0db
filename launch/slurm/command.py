"""`dinotrain launch COMMAND`, which runs a command other than `train` as a SLURM job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dinotrain.config.overrides import is_cluster_override, unquoted
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.shards.indexing import Indexing
from dinotrain.data.sources.opening import open_source
from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import ranks_per_node
from dinotrain.launch.slurm.container import named_paths
from dinotrain.launch.slurm.submit import hand_over, preview, require_launcher
from dinotrain.resolve.training import load_config
from dinotrain.runs.launches import JOB_SUFFIX

# These commands run a rank on each GPU. All others run as one process.
_DISTRIBUTED_COMMANDS = ("embed", "eval", "predict", "search", "visualize", "curate")


def site_settings(arguments: Sequence[str], config_dir: str | None) -> Config:
    """A config of which only `cluster` and `run.dir` matter. `arguments` is a command followed by its overrides.

    The job's logs and its copy of the code go beside the command's `out`, because `out` itself may have to be empty.
    """
    out = arguments[0]  # without an `out`, the folder is named after the command
    for argument in arguments:
        override = argument.lstrip("+")
        if override.startswith("out="):
            out = unquoted(override.removeprefix("out="))
    cluster_overrides = [argument for argument in arguments if is_cluster_override(argument)]
    return load_config(["recipe=demo", *cluster_overrides, f"run.dir={Path(out).expanduser()}{JOB_SUFFIX}"], config_dir)


def launch_command(
    entry: str, arguments: Sequence[str], config_dir: str | None, dry: bool, settings: object = None
) -> None:
    """Submits a command. The job calls `run_command` of the module `entry`.

    `arguments` holds the command, its overrides, and any overrides of `cluster`. `settings` holds the command's
    settings, which the caller has already checked. A container mounts the paths among them.
    """
    config = site_settings(arguments, config_dir)
    command = [argument for argument in arguments if not is_cluster_override(argument)]
    plugins = settings if isinstance(settings, PluginSettings) else None
    config.plugins = plugins.plugins if plugins else []
    if command[0] not in _DISTRIBUTED_COMMANDS:
        config.cluster = _cluster_for_one_process(config.cluster, command[0], arguments)
    ranks = ranks_per_node(config)
    paths = named_paths(settings) if settings else []
    if dry:
        print(preview(config, ranks, paths))
        return
    require_launcher(config, arguments)
    if config.cluster.container:
        paths += _data_folders(settings, plugins)
    hand_over(config, ranks, [entry, *command], paths=paths)


def _cluster_for_one_process(cluster: ClusterConfig, command: str, arguments: Sequence[str]) -> ClusterConfig:
    """The job gets GPUs only if the command line asks for them."""
    if cluster.nodes > 1:
        raise UserError(f"{command} runs as one process, so it needs cluster.nodes=1")
    asks_for_gpus = any(argument.startswith("cluster.gpus_per_node=") for argument in arguments)
    return replace(cluster, ranks_per_node=1, gpus_per_node=cluster.gpus_per_node if asks_for_gpus else 0)


def _data_folders(settings: object, plugins: PluginSettings | None) -> list[Path]:
    """The folders that hold the command's images. A mixture or a selection points to folders that no setting names."""
    data = getattr(settings, "data", None)
    if not data:
        return []
    try:
        return list(open_source(data.path, "data.path", data, Indexing(allowed=False), plugins).folders())
    except UserError:
        return []  # this job may be the first to index the data, or it may wait for a job that writes the data
