"""`dinotrain launch COMMAND`: any other command as a SLURM job, with a rank on each GPU."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dinotrain.config.cluster import is_cluster_word
from dinotrain.config.compose import load_config
from dinotrain.config.words import unquoted
from dinotrain.errors import UserError
from dinotrain.launch.folder import JOB_SUFFIX
from dinotrain.launch.plan import ranks_per_node
from dinotrain.launch.submit import hand_over, preview, require_launcher

RANKED = ("embed", "eval", "visualize", "curate")  # the others run as one process


def launch_command(entry: str, words: Sequence[str], config_dir: str | None, dry: bool) -> None:
    """`words` are the command with its own settings, which are checked already, and any `cluster` settings.

    `entry` is the module that runs them.
    """
    site = [word for word in words if is_cluster_word(word)]
    command = [word for word in words if word not in site]
    outs = (word.lstrip("+") for word in reversed(command))
    out = next((unquoted(word.removeprefix("out=")) for word in outs if word.startswith("out=")), None)
    # Its logs and its copy of the code go beside `out`, which some commands want empty.
    config = load_config(
        ["recipe=demo", *site, f"run.dir={Path(out or command[0]).expanduser()}{JOB_SUFFIX}"], config_dir
    )
    cluster = config.cluster
    if command[0] not in RANKED:
        if cluster.nodes > 1:
            raise UserError(f"{command[0]} runs as one process, so it needs cluster.nodes=1")
        gpus = cluster.gpus_per_node if any(word.startswith("cluster.gpus_per_node=") for word in site) else 0
        config.cluster = replace(cluster, ranks_per_node=1, gpus_per_node=gpus)
    each = ranks_per_node(config)
    if dry:
        print(preview(config, each))
        return
    require_launcher(config, words)
    hand_over(config, each, [entry, *command])
