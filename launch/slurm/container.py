"""How the nodes start Python: by itself, in a container, or behind a wrapper of the site's."""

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
from dinotrain.utils.storage import cache_root, is_url
from dinotrain.utils.url_secrets import VARIABLE as URL_SECRETS

_MAY_HOLD_PASSWORDS = (URL_SECRETS, "DINOTRAIN_DATA")


class Interpreter(NamedTuple):
    command: list[str]  # takes `-m MODULE WORDS`
    srun_args: Sequence[str] = ()  # if it works only in a step with these
    is_wrapped: bool = False  # then it has neither our PYTHONPATH nor SLURM's commands


def interpreter(cluster: ClusterConfig, launch: LaunchFolder, paths: Iterable[Path] = ()) -> Interpreter:
    """`paths` are those that the job reads or writes."""
    _check(cluster)
    # -P keeps the working directory, which may be the checkout, from coming before the copy of the code.
    if not (cluster.container or cluster.wrapper):
        return Interpreter([os.path.expanduser(cluster.python or sys.executable), "-P"])  # noqa: PTH111
    # -s keeps out the packages in the user's home, which were installed for another Python.
    python = [cluster.python or "python3", "-P", "-s", "-u", str(launch.code / "dinotrain/launch/enter.py")]
    wrapper, exports = list(cluster.wrapper), []
    if cluster.container and cluster.container_runtime:
        image = _image(cluster.container)
        mounts, here = _mounts([launch.run.path, *paths], cluster.container_mounts), Path.cwd()
        if cluster.container_runtime == "pyxis":
            options = {"image": image, "mounts": ",".join(mounts), "workdir": here}
            srun_args = [*(f"--container-{name}={value}" for name, value in options.items()), *cluster.container_args]
            return Interpreter([*wrapper, *python, "-"], srun_args, is_wrapped=True)
        gpus = ["--nv"] * bool(cluster.gpus_per_node)
        wrapper += [cluster.container_runtime, "exec", "--no-eval", *gpus, f"--pwd={here}"]
        wrapper += [*(f"--bind={mount}" for mount in mounts), *cluster.container_args, image]
        prefix = f"{cluster.container_runtime.upper()}ENV_"  # which passes even --cleanenv
        exports = [f'export {prefix}{name}="${name}"' for name in _MAY_HOLD_PASSWORDS]
    left_out = " ".join(f"-u {name}" for name in _MAY_HOLD_PASSWORDS)
    script = [
        "trap '' TERM USR1 USR2",  # a signal for the rank must not end the wrapper, or unmount its image
        f"handed=$(mktemp {shlex.quote(f'{launch.path}/.environment.XXXXXX')})",  # `ps` would show arguments
        f'env -0 {left_out} >"$handed"',  # it stays if the wrapper fails
        *exports,
        f'exec {shlex.join([*wrapper, *python])} "$handed" "$@"',
    ]
    return Interpreter(["bash", "-c", "; ".join(script), "dinotrain"], is_wrapped=True)


def driver_exports(cluster: ClusterConfig) -> list[str]:
    """Enroot mounts the NVIDIA driver only if these variables ask for it, and not every image sets them."""
    if cluster.container_runtime != "pyxis":
        return []
    devices = "all" if cluster.gpus_per_node else "void"  # on a node without the driver, `all` is an error
    defaults = {"NVIDIA_VISIBLE_DEVICES": devices, "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    return [f'export {name}="${{{name}:-{value}}}"' for name, value in defaults.items()]


def named_paths(settings: object) -> list[Path]:
    """The local paths among any command's settings, and the caches."""
    values = [value for key, value, rule in leaves(settings) if rule.is_path and value and "cluster." not in key]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME") or "~/.cache/huggingface"
    caches = [folder for folder in (cache_root(), Path(hub).expanduser()) if folder.exists()]
    own = plugin_paths(settings) if isinstance(settings, Config | PluginSettings) else []
    return [*(Path(name).expanduser() for name in names if not is_url(name)), *own, *caches]


def _mounts(paths: Iterable[Path], own: Sequence[str]) -> list[str]:
    """Each path under its own name and under the one that its links lead to. Of one that is yet to come, its folder."""
    found = {Path.cwd()} - {Path("/")}
    for path in paths:
        path = next(one for one in (path.absolute(), *path.absolute().parents) if one.is_dir())
        found |= {Path(os.path.normpath(path)), path.resolve()} - {Path("/")}
    outermost = sorted(path for path in found if not found.intersection(path.parents))
    for path in (path for path in outermost if set(str(path)) & set(",:")):
        raise UserError(f"{path} cannot be mounted in a container, because of the comma or colon in its name")
    return [
        *(f"{path}:{path}" for path in outermost),
        *(mount if ":" in mount else f"{mount}:{mount}" for mount in own),
    ]


def _image(name: str) -> str:
    path = Path(name).expanduser()
    if not path.exists() and path.suffix in (".sif", ".sqsh") and not is_url(name):
        raise UserError(f"cluster.container={name} does not exist")
    return str(path.absolute()) if path.exists() else name


def _check(cluster: ClusterConfig) -> None:
    if cluster.container_runtime and not cluster.container:
        raise UserError(f"name the image for {cluster.container_runtime} with cluster.container=IMAGE")
    if cluster.container and not cluster.container_runtime:
        raise UserError("cluster.container needs cluster=apptainer or cluster=pyxis, or cluster.container_runtime")
    for key in ("container", "wrapper", "srun_args") if cluster.launcher == "local" else ():
        if getattr(cluster, key):
            raise UserError(f"cluster.{key} is for SLURM; on this machine, run dinotrain itself in the container")
