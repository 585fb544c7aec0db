"""Builds the command that starts Python on a node: directly, in a container, or behind a wrapper of the site."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dinotrain.config.fields import leaves
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.tools import PluginSettings
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.selection import plugin_paths
from dinotrain.runs.launches import LaunchFolder
from dinotrain.utils.cache import cache_root
from dinotrain.utils.storage import is_url
from dinotrain.utils.url_secrets import VARIABLE as URL_SECRETS

# These variables may hold a URL's password, so they are never written to a file.
_SECRET_VARIABLES = (URL_SECRETS, "DINOTRAIN_DATA")


class Interpreter(NamedTuple):
    """How a node starts Python."""

    command: list[str]  # `-m MODULE ARGUMENTS` can be appended to it
    srun_args: Sequence[str] = ()  # if there are any, the command works only under an srun with these arguments
    is_wrapped: bool = False  # a wrapped Python gets neither our PYTHONPATH nor SLURM's commands


def interpreter(cluster: ClusterConfig, launch: LaunchFolder, paths: Iterable[Path] = ()) -> Interpreter:
    """`paths` holds the paths that the job reads or writes, which a container must mount."""
    _check_settings(cluster)
    # -P keeps the working directory, which may be the checkout, from shadowing the launch's copy of the code.
    if not (cluster.container or cluster.wrapper):
        return Interpreter([os.path.expanduser(cluster.python or sys.executable), "-P"])  # noqa: PTH111

    # -s keeps out the packages in the user's home, which were installed for another Python.
    python = [cluster.python or "python3", "-P", "-s", "-u", str(launch.code / "dinotrain/launch/slurm/enter.py")]
    if not (cluster.container and cluster.container_runtime):
        return _with_environment_file([*cluster.wrapper, *python], launch)

    image = _image(cluster.container)
    mounts = _mounts([launch.run.path, *paths], cluster.container_mounts)
    if cluster.container_runtime == "pyxis":
        srun_args = _pyxis_args(cluster, image, mounts)
        return Interpreter([*cluster.wrapper, *python, "-"], srun_args, is_wrapped=True)

    apptainer = [cluster.container_runtime, *_apptainer_args(cluster, image, mounts)]
    # Variables with this prefix reach the container even under --cleanenv.
    prefix = f"{cluster.container_runtime.upper()}ENV_"
    exports = [f'export {prefix}{name}="${name}"' for name in _SECRET_VARIABLES]
    return _with_environment_file([*cluster.wrapper, *apptainer, *python], launch, exports)


def driver_exports(cluster: ClusterConfig) -> list[str]:
    """Lines for the batch script that make Enroot mount the NVIDIA driver. Not every image sets these variables."""
    if cluster.container_runtime != "pyxis":
        return []
    devices = "all" if cluster.gpus_per_node else "void"  # on a node without the driver, `all` is an error
    defaults = {"NVIDIA_VISIBLE_DEVICES": devices, "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    return [f'export {name}="${{{name}:-{value}}}"' for name, value in defaults.items()]


def named_paths(settings: object) -> list[Path]:
    """The local paths among a command's settings, followed by the plug-ins' paths and the caches."""
    names: list[str] = []
    for key, value, info in leaves(settings):
        if info.is_path and value and "cluster." not in key:
            names += value if isinstance(value, list) else [value]
    paths = [Path(name).expanduser() for name in names if not is_url(name)]
    if isinstance(settings, Config | PluginSettings):
        paths += plugin_paths(settings)
    return [*paths, *_existing_caches()]


def _existing_caches() -> list[Path]:
    hub_cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME") or "~/.cache/huggingface"
    return [folder for folder in (cache_root(), Path(hub_cache).expanduser()) if folder.exists()]


def _pyxis_args(cluster: ClusterConfig, image: str, mounts: list[str]) -> list[str]:
    return [
        f"--container-image={image}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={Path.cwd()}",
        *cluster.container_args,
    ]


def _apptainer_args(cluster: ClusterConfig, image: str, mounts: list[str]) -> list[str]:
    """Singularity takes the same arguments."""
    args = ["exec", "--no-eval"]
    if cluster.gpus_per_node:
        args.append("--nv")
    args.append(f"--pwd={Path.cwd()}")
    args += [f"--bind={mount}" for mount in mounts]
    return [*args, *cluster.container_args, image]


def _with_environment_file(command: list[str], launch: LaunchFolder, exports: Sequence[str] = ()) -> Interpreter:
    """Wraps a command that may drop the environment. The variables reach `enter.py` through a private file."""
    template = shlex.quote(f"{launch.path}/.environment.XXXXXX")
    unset_secrets = " ".join(f"-u {name}" for name in _SECRET_VARIABLES)
    script = [
        # A signal for the rank must not end the wrapper, which would unmount the image.
        "trap '' TERM USR1 USR2",
        # A file is used because `ps` would show arguments to other users. The file remains if the wrapper fails.
        f"variables=$(mktemp {template})",
        f'env -0 {unset_secrets} >"$variables"',
        *exports,
        f'exec {shlex.join(command)} "$variables" "$@"',
    ]
    return Interpreter(["bash", "-c", "; ".join(script), "dinotrain"], is_wrapped=True)


def _mounts(paths: Iterable[Path], user_mounts: Sequence[str]) -> list[str]:
    """The mounts, as SOURCE:TARGET, that make the working directory and `paths` visible in a container."""
    folders = {Path.cwd()}
    for path in paths:
        folder = _nearest_folder(path)
        # A path that goes through links must be mounted under both names.
        folders |= {Path(os.path.normpath(folder)), folder.resolve()}
    folders.discard(Path("/"))

    mounts = []
    for folder in sorted(folders):
        if folders.intersection(folder.parents):
            continue  # the mount of a parent covers this folder
        if "," in str(folder) or ":" in str(folder):
            raise UserError(f"{folder} cannot be mounted in a container, because of the comma or colon in its name")
        mounts.append(f"{folder}:{folder}")
    for mount in user_mounts:
        mounts.append(mount if ":" in mount else f"{mount}:{mount}")
    return mounts


def _nearest_folder(path: Path) -> Path:
    """The path itself if it is a folder. For a file, or a path that does not exist yet, its nearest existing parent."""
    folder = path.absolute()
    while not folder.is_dir():
        folder = folder.parent
    return folder


def _image(name: str) -> str:
    """The absolute path of an image file. Any other name, such as that of an image in a registry, stays as it is."""
    path = Path(name).expanduser()
    if path.exists():
        return str(path.absolute())
    if path.suffix in (".sif", ".sqsh") and not is_url(name):
        raise UserError(f"cluster.container={name} does not exist")
    return name


def _check_settings(cluster: ClusterConfig) -> None:
    if not cluster.container:
        if cluster.container_runtime:
            raise UserError(f"name the image for {cluster.container_runtime} with cluster.container=IMAGE")
    elif not cluster.container_runtime:
        raise UserError("cluster.container needs cluster=apptainer or cluster=pyxis, or cluster.container_runtime")
    if cluster.launcher == "local":
        for key in ("container", "wrapper", "srun_args"):
            if getattr(cluster, key):
                raise UserError(f"cluster.{key} is for SLURM; on this machine, run dinotrain itself in the container")
