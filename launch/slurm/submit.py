"""`dinotrain launch`: checks the settings, shows the plan, and starts a job from a copy of the code and settings."""

import io
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import NoReturn

from submitit.core.utils import FailedJobError

from dinotrain.config.overrides import is_cluster_override
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.config.urls import refuse_credentials
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_data
from dinotrain.distributed.devices import FLOAT8_CAPABILITY
from dinotrain.errors import UserError
from dinotrain.launch.plan.command import make_plan, planned_world
from dinotrain.launch.plan.hardware import gpus_per_node, planned_gpu
from dinotrain.launch.slurm.container import interpreter, named_paths
from dinotrain.launch.slurm.script import build_executor
from dinotrain.launch.slurm.task import run_slurm_rank
from dinotrain.launch.status import live_jobs
from dinotrain.resolve.awaited import awaited_paths
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import COMPILE_CACHE, SMOKE, LaunchFolder
from dinotrain.runs.lock import lock_holder
from dinotrain.train.checks import check_inputs, run_folder
from dinotrain.train.infra.runtime import require_extras
from dinotrain.utils.storage import is_url

_SMOKE_HOURS = 1


def launch(config: Config, overrides: Sequence[str], dry: bool, smoke: bool = False) -> None:
    """Launches a training run or its smoke test. `overrides` is the user's command line, for error messages."""
    if is_url(config.run.dir or ""):
        raise UserError(
            "`launch` keeps the job's code and logs in run.dir, which must be a folder; for a URL use `train`"
        )
    ranks_per_node = planned_world(config).local_size
    run = run_folder(config)
    if smoke:
        config.cluster.hours = min(config.cluster.hours, _SMOKE_HOURS)
        config.cluster.max_crashes = 0
    if dry:
        print(make_plan(config), preview(config, ranks_per_node, named_paths(config)), sep="\n\n")
        return

    require_launcher(config, overrides)
    _check_packages(config)
    if not smoke and not config.cluster.after:
        _refuse_second_job(run)
    source = _check_and_open_data(config)
    print(make_plan(config, source), end="\n\n")

    if config.compute.device == "auto" and gpus_per_node(config):
        config.compute.device = "cuda"  # a node that has lost its GPUs must fail, and not train on its CPUs
    paths = named_paths(config)
    if source:
        paths += source.folders()
    print(f"progress: {shlex.join(['dinotrain', 'status', str(run.path)])}", flush=True)
    hand_over(config, ranks_per_node, SMOKE if smoke else [], paths=paths)


def require_launcher(config: Config, overrides: Sequence[str]) -> None:
    """Refuses a launch that this machine cannot carry out."""
    if config.cluster.launcher == "local" and config.cluster.after:
        raise UserError("cluster.after needs SLURM; on this machine, join the two commands with &&")
    if config.cluster.launcher == "slurm" and not shutil.which("sbatch"):
        kept = [override for override in overrides if not is_cluster_override(override)]
        local_command = shlex.join(["dinotrain", "launch", *kept, "cluster=local"])
        raise UserError(
            f"there is no sbatch here, so this is not a SLURM login node. To run on this machine: {local_command}"
        )


def preview(config: Config, ranks_per_node: int, paths: Sequence[Path] = ()) -> str:
    """The batch script, or the command of a local launch. Nothing is written."""
    refuse_credentials(config, "cluster")
    folder = LaunchFolder(run_folder(config).launches.absolute() / "DATE")
    if config.cluster.launcher == "local":
        return shlex.join(_local_command(config, folder, ranks_per_node))
    return build_executor(config, folder, ranks_per_node, paths).script()


def hand_over(
    config: Config,
    ranks_per_node: int,
    command: Sequence[str] = (),
    packages: Sequence[Path] = (),
    paths: Sequence[Path] = (),
) -> str:
    """Submits a job and returns its id. With the local launcher, this process becomes the job and never returns.

    The job runs `command`, or trains if that is empty. `packages` are copied along with dinotrain, and `paths` are
    mounted in a container.
    """
    preview(config, ranks_per_node, paths)  # this raises any refusal before a launch folder exists
    folder = LaunchFolder.create(run_folder(config), config, command, packages)
    if config.cluster.launcher == "local":
        _exec_local_job(config, folder, ranks_per_node)
    try:
        with redirect_stderr(io.StringIO()):  # submitit would print the error that is raised below
            job = build_executor(config, folder, ranks_per_node, paths).submit(run_slurm_rank, str(folder.path))
    except FailedJobError as error:
        shutil.rmtree(folder.path)
        raise UserError(f"SLURM refused the job: {' '.join(str(error).split())}") from error
    folder.record_job(job.job_id)
    print(f"submitted job {job.job_id}\nlogs:     {job.paths.folder}/{job.job_id}_<rank>_log.out")
    return job.job_id


def _uses_this_python(cluster: ClusterConfig) -> bool:
    """Otherwise the job has other packages than this process, and they cannot be checked from here."""
    return not (cluster.python or cluster.container or cluster.wrapper)


def _check_packages(config: Config) -> None:
    gpu = planned_gpu(config)
    if _uses_this_python(config.cluster):
        require_extras(config.compute, gpu is not None and gpu[0].capability >= FLOAT8_CAPABILITY)


def _refuse_second_job(run: RunFolder) -> None:
    users = [f"SLURM job {launch.job_id}" for launch, _ in live_jobs(run) if not launch.is_smoke_test]
    if process := lock_holder(run.path):
        users.insert(0, process)
    if users:
        raise UserError(f"run.dir={run.path} is in use by {users[0]}; end that first with `dinotrain stop`")


def _check_and_open_data(config: Config) -> Source | None:
    """Checks the inputs and indexes new shards, before any GPU is held.

    Inputs that an earlier job has yet to write cannot be checked. If the data is among those, this returns None.
    """
    awaited = awaited_paths(config)
    if not awaited:
        return check_inputs(config, _uses_this_python(config.cluster)).source
    run_folder(config).check()
    return None if "data.path" in awaited else open_data(config)


def _local_command(config: Config, folder: LaunchFolder, ranks: int) -> list[str]:
    python = interpreter(config.cluster, folder).command
    rank_command = [*python, "-m", "dinotrain.launch.slurm.task", str(folder.path)]
    if ranks == 1:
        return rank_command
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun = [*python, "-m", "dinotrain.launch.torchrun", f"--nproc-per-node={ranks}", *loopback]
    return [*torchrun, "--no-python", *rank_command]


def _exec_local_job(config: Config, folder: LaunchFolder, ranks: int) -> NoReturn:
    """Replaces this process with the job, so that Ctrl-C reaches the job."""
    print(f"starting {ranks} × this machine", flush=True)
    os.environ.pop(COMPILE_CACHE, None)  # importing PyTorch set it
    environment = dict(os.environ) | config.cluster.environment
    # After a stop signal, the ranks need time for two steps and a save.
    environment.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(config.cluster.signal_delay_s))
    earlier_path = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = f"{folder.code}{os.pathsep}{earlier_path}" if earlier_path else str(folder.code)
    script = "\n".join([*config.cluster.setup, 'exec "$@"'])
    sys.stderr.flush()
    os.execvpe("bash", ["bash", "-c", script, "dinotrain", *_local_command(config, folder, ranks)], environment)
