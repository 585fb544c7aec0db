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

from dinotrain.config.schema import Config
from dinotrain.errors import UserError
from dinotrain.launch.folder import LaunchFolder
from dinotrain.launch.job import check_inputs
from dinotrain.launch.plan import make_plan, planned_world
from dinotrain.launch.script import PYTHON, build_executor
from dinotrain.launch.task import run_slurm_rank
from dinotrain.runs.claim import refuse_if_claimed
from dinotrain.runs.folder import RunFolder


def launch(config: Config, words: Sequence[str], dry: bool) -> None:
    """`words` are the arguments as the user gave them."""
    assert config.run.dir is not None
    run, world = RunFolder(Path(config.run.dir).expanduser()), planned_world(config)
    preview = LaunchFolder(run.launches.absolute() / "DATE")
    if config.cluster.launcher == "local":
        script = shlex.join(_local_command(preview, world.size))
    else:
        script = build_executor(config, preview, world.local_size).script()
    if dry:
        print(make_plan(config), script, sep="\n\n")
        return
    if config.cluster.launcher == "slurm" and not shutil.which("sbatch"):
        kept = [word for word in words if not word.startswith(("cluster=", "cluster."))]
        raise UserError(
            "there is no sbatch here, so this is not a SLURM login node. To run on this machine: "
            + shlex.join(["dinotrain", "launch", *kept, "cluster=local"])
        )
    inputs = check_inputs(config)
    refuse_if_claimed(run.path)
    print(make_plan(config, inputs.source), end="\n\n", flush=True)
    folder = LaunchFolder.create(run, config)
    if config.cluster.launcher == "local":
        _run_here(config, folder, world.size)
    try:
        with redirect_stderr(io.StringIO()):  # submitit would print what the error below holds
            job = build_executor(config, folder, world.local_size).submit(run_slurm_rank, str(folder.path))
    except FailedJobError as error:
        shutil.rmtree(folder.path)
        raise UserError(f"SLURM refused the job: {' '.join(str(error).split())}") from error
    log = run.path / "<student>" / run.log.name if config.students else run.log
    print(f"submitted job {job.job_id}\nprogress: {log}\nlogs:     {job.paths.folder}/{job.job_id}_<rank>_log.out")


def _local_command(folder: LaunchFolder, ranks: int) -> list[str]:
    rank = [*PYTHON, "-m", "dinotrain.launch.task", str(folder.path)]
    if ranks == 1:
        return rank
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*PYTHON, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback, "--no-python", *rank]


def _run_here(config: Config, folder: LaunchFolder, ranks: int) -> None:
    """Becomes the job, so that Ctrl-C reaches it."""
    print(f"starting {ranks} × this machine; progress: {RunFolder(Path(config.run.dir or '')).log}", flush=True)
    environment = os.environ | config.cluster.environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder.code), environment.get("PYTHONPATH")]))
    script = "\n".join([*config.cluster.setup, 'exec "$@"'])
    sys.stderr.flush()
    os.execvpe("bash", ["bash", "-c", script, "dinotrain", *_local_command(folder, ranks)], environment)
