"""Configures submitit to write a job's batch script.

The script runs the set-up lines, then starts the ranks with srun, and at last runs `requeue.py`.
"""

import math
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import submitit

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.launch.slurm import relay
from dinotrain.launch.slurm.bad_nodes import ATTEMPT_BEGINS
from dinotrain.launch.slurm.container import Interpreter, driver_exports, interpreter
from dinotrain.runs.launches import COMPILE_CACHE, LaunchFolder

_OFF = ("false", "null")  # as the value of an entry of cluster.sbatch


class Executor(submitit.SlurmExecutor):
    """submitit's executor, made usable for a dry run on a machine without SLURM."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # submitit would refuse to create the executor unless it finds srun

    def script(self) -> str:
        """The text that `submit` hands to sbatch."""
        return self._make_submission_file_text(self._submitit_command_str, "")


def build_executor(config: Config, launch: LaunchFolder, ranks_per_node: int, paths: Iterable[Path] = ()) -> Executor:
    """`paths` holds the paths that a container must mount."""
    cluster = config.cluster
    _check_text(cluster, launch.path)
    if cluster.signal_delay_s >= 3600 * cluster.hours:
        raise UserError(
            f"cluster.signal_delay_s={cluster.signal_delay_s} leaves no time in cluster.hours={cluster.hours}"
        )
    python = interpreter(cluster, launch, paths)
    executor = Executor(launch.path, python=shlex.join(python.command))
    executor.update_parameters(
        job_name=re.sub(r"[^\w.-]", "_", Path(config.run.dir or "").name) or "dinotrain",
        nodes=cluster.nodes,
        ntasks_per_node=ranks_per_node,
        gpus_per_node=_gpus_to_request(cluster, ranks_per_node) or None,
        cpus_per_task=cluster.cpus_per_rank,
        mem=None if cluster.memory_gib is None else f"{cluster.memory_gib}G",
        time=math.ceil(round(60 * cluster.hours, 6)),  # minutes; a floating-point error must not add a minute
        signal_delay_s=cluster.signal_delay_s,
        partition=cluster.partition,
        account=cluster.account,
        qos=cluster.qos,
        constraint=cluster.constraint,
        wckey=None,  # sites that enforce workload keys refuse submitit's default key
        stderr_to_stdout=True,
        additional_parameters=_sbatch_options(cluster),
        setup=_setup_lines(cluster, launch, python),
        srun_args=[
            "--kill-on-bad-exit=1",
            f"--cpus-per-task={cluster.cpus_per_rank}",  # since SLURM 22.05, srun does not inherit this from the job
            *python.srun_args,
            *cluster.srun_args,
        ],
        teardown=_teardown_lines(cluster, launch, python),
    )
    _check_options_are_off(cluster, executor)
    return executor


def _gpus_to_request(cluster: ClusterConfig, ranks_per_node: int) -> int:
    """One GPU for each rank. If the user has set the number of ranks, the number of GPUs is taken as given too."""
    gpus = cluster.gpus_per_node or 0
    return gpus if cluster.ranks_per_node else min(gpus, ranks_per_node)


def _sbatch_options(cluster: ClusterConfig) -> dict[str, str | bool]:
    """The options for which submitit has no parameter. It writes `_` in a name as `-`, and True as a bare flag."""
    options: dict[str, str | bool] = {"requeue": True}
    if cluster.after:
        options["dependency"] = f"afterok:{cluster.after}"
        options["kill_on_invalid_dep"] = "yes"  # otherwise a job that can never start would wait for ever
    if cluster.mail:
        options["mail_user"] = cluster.mail
        options["mail_type"] = cluster.mail_on
    for name, value in _user_options(cluster).items():
        key = name.replace("-", "_")
        if value.lower() in _OFF:
            options.pop(key, None)
        else:
            options[key] = True if value.lower() == "true" else value
    if "requeue" not in options:
        options["no_requeue"] = True  # with neither flag, the site's default would decide
    return options


def _user_options(cluster: ClusterConfig) -> dict[str, str]:
    """The entries of cluster.sbatch, with their names spelled as sbatch spells them."""
    return {name.replace("_", "-"): value for name, value in cluster.sbatch.items()}


def _setup_lines(cluster: ClusterConfig, launch: LaunchFolder, python: Interpreter) -> list[str]:
    lines = [f"unset {COMPILE_CACHE}  # importing PyTorch set it on the login node"]
    lines += driver_exports(cluster)
    lines += cluster.setup
    lines += [f"export {name}={shlex.quote(value)}" for name, value in cluster.environment.items()]
    # The job always runs the launch's copy of the code, so an upgrade does not affect a job that is already queued.
    if python.is_wrapped:
        lines.append("unset PYTHONPATH  # it names the host's packages")  # `enter.py` adds the copy
    else:
        lines.append(f"export PYTHONPATH={shlex.quote(str(launch.code))}${{PYTHONPATH:+:$PYTHONPATH}}")
    lines.append("trap : TERM  # outlive SLURM's signal, to decide below whether the job is requeued")
    lines.append(f"echo {shlex.quote(ATTEMPT_BEGINS)}")
    return lines


def _teardown_lines(cluster: ClusterConfig, launch: LaunchFolder, python: Interpreter) -> list[str]:
    command = [*python.command, "-m", "dinotrain.launch.slurm.requeue", str(launch.path)]
    if not python.is_wrapped:
        return [shlex.join(command)]
    if python.srun_args:
        command = ["srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", *python.srun_args, *command]
    return relay.script_lines(launch, cluster, [*command, "--relay"])


def _check_text(cluster: ClusterConfig, folder: Path) -> None:
    """Refuses text that SLURM itself would misread. Quoting protects the values only from the shell."""
    if character := re.search(r"[%:\\\x00-\x1f]", str(folder)):
        raise UserError(
            f"the path of run.dir holds {character[0]!r}, which SLURM or PYTHONPATH misreads; choose another"
        )
    values = {key: getattr(cluster, key) for key in ("partition", "account", "qos", "constraint", "mail", "mail_on")}
    values |= {f"sbatch.{name}": value for name, value in cluster.sbatch.items()}
    for key, value in values.items():
        if value and not value.isprintable():
            raise UserError(f"cluster.{key} must be one line of text")
    _check_entry_names("sbatch", cluster.sbatch, r"[a-z][a-z0-9_-]*")
    _check_entry_names("environment", cluster.environment, r"[A-Za-z_][A-Za-z0-9_]*")


def _check_entry_names(key: str, names: Iterable[str], pattern: str) -> None:
    for name in names:
        if not re.fullmatch(pattern, name):
            raise UserError(f"cluster.{key} cannot have an entry named {name!r}")


def _check_options_are_off(cluster: ClusterConfig, executor: Executor) -> None:
    """Refuses to ignore an entry of cluster.sbatch that turns off an option which the job needs."""
    for name, value in _user_options(cluster).items():
        if value.lower() in _OFF and re.search(rf"^#SBATCH --{name}=", executor.script(), re.MULTILINE):
            raise UserError(f"cluster.sbatch.{name}={value} cannot turn off --{name}, which dinotrain sets for the job")
