"""`dinotrain launch`: check, show the plan, and hand a copy of the code and settings to SLURM or to this machine."""

import io
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr

from submitit.core.utils import FailedJobError

from dinotrain.config.schema import Config
from dinotrain.errors import UserError
from dinotrain.launch.folder import LaunchFolder
from dinotrain.launch.job import check_inputs, run_folder
from dinotrain.launch.plan import gpus_per_node, make_plan, planned_world
from dinotrain.launch.script import PYTHON, build_executor
from dinotrain.launch.task import run_slurm_rank
from dinotrain.runs.claim import refuse_if_claimed
from dinotrain.train.compute import require_extras


def launch(config: Config, words: Sequence[str], dry: bool) -> None:
    """`words` are the arguments as the user gave them."""
    each = planned_world(config).local_size
    if dry:
        print(make_plan(config), preview(config, each), sep="\n\n")
        return
    require_launcher(config, words)
    require_extras(config.compute, config.cluster.card != "A100" and bool(gpus_per_node(config)))
    inputs, run = check_inputs(config), run_folder(config)
    refuse_if_claimed(run.path)
    print(make_plan(config, inputs.source), end="\n\n")
    print(f"progress: {run.path / '<student>' / run.log.name if config.students else run.log}", flush=True)
    if config.compute.device == "auto" and gpus_per_node(config):  # so that a node without its GPUs does not use CPUs
        config.compute.device = "cuda"
    hand_over(config, each)


def preview(config: Config, ranks_per_node: int) -> str:
    folder = LaunchFolder(run_folder(config).launches.absolute() / "DATE")
    if config.cluster.launcher == "local":
        return shlex.join(_local_command(folder, ranks_per_node))
    return build_executor(config, folder, ranks_per_node).script()


def require_launcher(config: Config, words: Sequence[str]) -> None:
    if config.cluster.launcher == "slurm" and not shutil.which("sbatch"):
        kept = [word for word in words if not word.startswith(("cluster=", "cluster."))]
        raise UserError(
            "there is no sbatch here, so this is not a SLURM login node. To run on this machine: "
            + shlex.join(["dinotrain", "launch", *kept, "cluster=local"])
        )


def hand_over(config: Config, ranks_per_node: int, command: Sequence[str] = ()) -> None:
    """The job runs `command`, or else trains."""
    folder = LaunchFolder.create(run_folder(config), config, command)
    if config.cluster.launcher == "local":
        _run_here(config, folder, ranks_per_node)
    try:
        with redirect_stderr(io.StringIO()):  # submitit would print what the error below holds
            job = build_executor(config, folder, ranks_per_node).submit(run_slurm_rank, str(folder.path))
    except FailedJobError as error:
        shutil.rmtree(folder.path)
        raise UserError(f"SLURM refused the job: {' '.join(str(error).split())}") from error
    print(f"submitted job {job.job_id}\nlogs:     {job.paths.folder}/{job.job_id}_<rank>_log.out")


def _local_command(folder: LaunchFolder, ranks: int) -> list[str]:
    rank = [*PYTHON, "-m", "dinotrain.launch.task", str(folder.path)]
    if ranks == 1:
        return rank
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*PYTHON, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback, "--no-python", *rank]


def _run_here(config: Config, folder: LaunchFolder, ranks: int) -> None:
    """Becomes the job, so that Ctrl-C reaches it."""
    print(f"starting {ranks} × this machine", flush=True)
    patience = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(config.cluster.signal_delay_s)}  # for a step and a save
    environment = patience | os.environ | config.cluster.environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder.code), environment.get("PYTHONPATH")]))
    script = "\n".join([*config.cluster.setup, 'exec "$@"'])
    sys.stderr.flush()
    os.execvpe("bash", ["bash", "-c", script, "dinotrain", *_local_command(folder, ranks)], environment)
