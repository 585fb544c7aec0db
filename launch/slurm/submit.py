"""`dinotrain launch`: check, show the plan, and hand a copy of the code and settings to SLURM or to this machine."""

import io
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path

from submitit.core.utils import FailedJobError

from dinotrain.config.overrides import is_cluster_word
from dinotrain.config.schema.training import Config
from dinotrain.config.urls import refuse_credentials
from dinotrain.data.sources import open_data
from dinotrain.data.sources.base import Source
from dinotrain.distributed.devices import FLOAT8_CAPABILITY
from dinotrain.errors import UserError
from dinotrain.launch.plan.command import make_plan, planned_world
from dinotrain.launch.plan.hardware import gpus_per_node, planned_gpu
from dinotrain.launch.slurm.container import interpreter, named_paths
from dinotrain.launch.slurm.script import build_executor
from dinotrain.launch.status import live_jobs
from dinotrain.launch.task import run_slurm_rank
from dinotrain.resolve.awaited import awaited_paths
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import COMPILE_CACHE, SMOKE, LaunchFolder
from dinotrain.runs.lock import holder
from dinotrain.train.infra.runtime import require_extras
from dinotrain.train.setup import check_inputs, run_folder
from dinotrain.utils.storage import is_url

_SMOKE_HOURS = 1


def launch(config: Config, words: Sequence[str], dry: bool, smoke: bool = False) -> None:
    """`words` are the arguments as the user gave them."""
    if is_url(config.run.dir or ""):
        raise UserError(
            "`launch` keeps the job's code and logs in run.dir, which must be a folder; for a URL use `train`"
        )
    each, run = planned_world(config).local_size, run_folder(config)
    if smoke:
        config.cluster.hours, config.cluster.max_crashes = min(config.cluster.hours, _SMOKE_HOURS), 0
    if dry:
        print(make_plan(config), preview(config, each, named_paths(config)), sep="\n\n")
        return
    require_launcher(config, words)
    cluster, gpu = config.cluster, planned_gpu(config)
    if not (cluster.python or cluster.container or cluster.wrapper):  # otherwise the job has packages of its own
        require_extras(config.compute, gpu is not None and gpu[0].capability >= FLOAT8_CAPABILITY)
    if not (smoke or config.cluster.after):
        _refuse_second_job(run)
    print(make_plan(config, source := _checked_data(config)), end="\n\n")
    if config.compute.device == "auto" and gpus_per_node(config):  # so that a node without its GPUs does not use CPUs
        config.compute.device = "cuda"
    print(f"progress: {shlex.join(['dinotrain', 'status', str(run.path)])}", flush=True)
    hand_over(config, each, SMOKE * smoke, paths=[*named_paths(config), *(source.folders() if source else ())])


def _refuse_second_job(run: RunFolder) -> None:
    queued = [f"SLURM job {launch.job_id}" for launch, _ in live_jobs(run) if launch.command() != SMOKE]
    if user := holder(run.path) or next(iter(queued), None):
        raise UserError(f"run.dir={run.path} is in use by {user}; end that first with `dinotrain stop`")


def _checked_data(config: Config) -> Source | None:
    """New shards get their index here, before any GPU is held. What an earlier job has yet to write is left out."""
    if not (awaited := awaited_paths(config)):
        cluster = config.cluster
        return check_inputs(config, not (cluster.python or cluster.container or cluster.wrapper)).source
    run_folder(config).check()
    return None if "data.path" in awaited else open_data(config)


def preview(config: Config, ranks_per_node: int, paths: Sequence[Path] = ()) -> str:
    refuse_credentials(config, "cluster")
    folder = LaunchFolder(run_folder(config).launches.absolute() / "DATE")
    if config.cluster.launcher == "local":
        return shlex.join(_local_command(config, folder, ranks_per_node))
    return build_executor(config, folder, ranks_per_node, paths).script()


def require_launcher(config: Config, words: Sequence[str]) -> None:
    if config.cluster.launcher == "local" and config.cluster.after:
        raise UserError("cluster.after needs SLURM; on this machine, join the two commands with &&")
    if config.cluster.launcher == "slurm" and not shutil.which("sbatch"):
        kept = [word for word in words if not is_cluster_word(word)]
        raise UserError(
            "there is no sbatch here, so this is not a SLURM login node. To run on this machine: "
            + shlex.join(["dinotrain", "launch", *kept, "cluster=local"])
        )


def hand_over(
    config: Config,
    ranks_per_node: int,
    command: Sequence[str] = (),
    packages: Sequence[Path] = (),
    paths: Sequence[Path] = (),
) -> str:
    """The job runs `command`, or else trains. Returns its id."""
    preview(config, ranks_per_node, paths)  # what it refuses leaves no launch behind
    folder = LaunchFolder.create(run_folder(config), config, command, packages)
    if config.cluster.launcher == "local":
        _run_here(config, folder, ranks_per_node)
    try:
        with redirect_stderr(io.StringIO()):  # submitit would print what the error below holds
            job = build_executor(config, folder, ranks_per_node, paths).submit(run_slurm_rank, str(folder.path))
    except FailedJobError as error:
        shutil.rmtree(folder.path)
        raise UserError(f"SLURM refused the job: {' '.join(str(error).split())}") from error
    folder.record_job(job.job_id)
    print(f"submitted job {job.job_id}\nlogs:     {job.paths.folder}/{job.job_id}_<rank>_log.out")
    return job.job_id


def _local_command(config: Config, folder: LaunchFolder, ranks: int) -> list[str]:
    python = interpreter(config.cluster, folder).command
    rank = [*python, "-m", "dinotrain.launch.task", str(folder.path)]
    if ranks == 1:
        return rank
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = [f"--nproc-per-node={ranks}", *loopback]
    return [*python, "-m", "dinotrain.launch.torchrun", *options, "--no-python", *rank]


def _run_here(config: Config, folder: LaunchFolder, ranks: int) -> None:
    """Becomes the job, so that Ctrl-C reaches it."""
    print(f"starting {ranks} × this machine", flush=True)
    patience = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(config.cluster.signal_delay_s)}  # for two steps and a save
    os.environ.pop(COMPILE_CACHE, None)  # importing PyTorch set it
    environment = patience | os.environ | config.cluster.environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder.code), environment.get("PYTHONPATH")]))
    script = "\n".join([*config.cluster.setup, 'exec "$@"'])
    sys.stderr.flush()
    os.execvpe("bash", ["bash", "-c", script, "dinotrain", *_local_command(config, folder, ranks)], environment)
