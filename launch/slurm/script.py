"""The batch script of a job, written by submitit."""

import math
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import submitit

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.launch.slurm import relay
from dinotrain.launch.slurm.bad_nodes import ATTEMPT_BEGINS
from dinotrain.launch.slurm.container import Interpreter, driver_exports, interpreter
from dinotrain.runs.launches import COMPILE_CACHE, LaunchFolder


class Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # its own answer depends on finding srun, which a dry run does not need

    def script(self) -> str:
        """What `submit` hands to sbatch."""
        return self._make_submission_file_text(self._submitit_command_str, "")


def build_executor(config: Config, launch: LaunchFolder, ranks_per_node: int, paths: Iterable[Path] = ()) -> Executor:
    """`paths` are those that a container must see."""
    cluster = config.cluster
    _check(cluster, launch.path)
    python = interpreter(cluster, launch, paths)
    options: dict[str, Any] = {"requeue": True}
    if cluster.after:  # a job that can never start would wait in the queue for ever
        options |= {"dependency": f"afterok:{cluster.after}", "kill-on-invalid-dep": "yes"}
    if cluster.mail:
        options |= {"mail-user": cluster.mail, "mail-type": cluster.mail_on}
    own = {name.replace("_", "-"): value for name, value in cluster.sbatch.items()}
    off = [name for name, value in own.items() if value.lower() in ("false", "null")]
    options |= {name: True if value.lower() == "true" else value for name, value in own.items()}
    options = {name: value for name, value in options.items() if name not in off}
    if "requeue" in off:  # without either flag, the site decides
        options["no-requeue"] = True
    executor = Executor(launch.path, python=shlex.join(python.command))
    executor.update_parameters(
        job_name=re.sub(r"[^\w.-]", "_", Path(config.run.dir or "").name) or "dinotrain",
        nodes=cluster.nodes,
        ntasks_per_node=ranks_per_node,
        gpus_per_node=(
            cluster.gpus_per_node if cluster.ranks_per_node else min(cluster.gpus_per_node or 0, ranks_per_node)
        )
        or None,
        cpus_per_task=cluster.cpus_per_rank,
        mem=None if cluster.memory_gib is None else f"{cluster.memory_gib}G",
        time=math.ceil(round(60 * cluster.hours, 6)),
        signal_delay_s=cluster.signal_delay_s,
        partition=cluster.partition,
        account=cluster.account,
        qos=cluster.qos,
        constraint=cluster.constraint,
        wckey=None,  # submitit's own is refused where keys are enforced
        stderr_to_stdout=True,
        additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
        setup=[
            f"unset {COMPILE_CACHE}  # importing PyTorch set it on the login node",
            *driver_exports(cluster),
            *cluster.setup,
            *(f"export {name}={shlex.quote(value)}" for name, value in cluster.environment.items()),
            "unset PYTHONPATH  # it names the host's packages"
            if python.is_wrapped
            else f"export PYTHONPATH={shlex.quote(str(launch.code))}${{PYTHONPATH:+:$PYTHONPATH}}",
            "trap : TERM  # outlive SLURM's signal, to decide below whether the job is requeued",
            f"echo {shlex.quote(ATTEMPT_BEGINS)}",
        ],
        # Since SLURM 22.05, srun does not inherit the job's CPUs per task.
        srun_args=[
            "--kill-on-bad-exit=1",
            f"--cpus-per-task={cluster.cpus_per_rank}",
            *python.srun_args,
            *cluster.srun_args,
        ],
        teardown=_teardown(cluster, launch, python),
    )
    for name in (name for name in off if re.search(rf"^#SBATCH --{name}=", executor.script(), re.MULTILINE)):
        raise UserError(f"cluster.sbatch.{name}={own[name]} cannot turn off --{name}, which dinotrain sets for the job")
    return executor


def _teardown(cluster: ClusterConfig, launch: LaunchFolder, python: Interpreter) -> list[str]:
    decide = [*python.command, "-m", "dinotrain.launch.slurm.requeue", str(launch.path)]
    if not python.is_wrapped:
        return [shlex.join(decide)]
    step = ["srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", *python.srun_args] if python.srun_args else []
    return relay.script_lines(launch, cluster, [*step, *decide, "--relay"])


def _check(cluster: ClusterConfig, folder: Path) -> None:
    """Quoting protects values from the shell. This refuses what SLURM itself would misread."""
    if odd := re.search(r"[%:\\\x00-\x1f]", str(folder)):
        raise UserError(f"the path of run.dir holds {odd[0]!r}, which SLURM or PYTHONPATH misreads; choose another")
    values = {name: getattr(cluster, name) for name in ("partition", "account", "qos", "constraint", "mail", "mail_on")}
    for name, value in (values | {f"sbatch.{name}": value for name, value in cluster.sbatch.items()}).items():
        if value and not value.isprintable():
            raise UserError(f"cluster.{name} must be one line of text")
    for key, names, pattern in (
        ("sbatch", cluster.sbatch, r"[a-z][a-z0-9_-]*"),
        ("environment", cluster.environment, r"[A-Za-z_][A-Za-z0-9_]*"),
    ):
        if wrong := [name for name in names if not re.fullmatch(pattern, name)]:
            raise UserError(f"cluster.{key} cannot have an entry named {wrong[0]!r}")
    if cluster.signal_delay_s >= 3600 * cluster.hours:
        raise UserError(
            f"cluster.signal_delay_s={cluster.signal_delay_s} leaves no time in cluster.hours={cluster.hours}"
        )
