"""Lets `requeue.py` work inside a container, which has none of SLURM's commands.

The batch script runs outside the container. It runs SLURM's queries beforehand and saves their output in files. Inside
the container, `requeue.py` reads those files, and writes the commands that it wants run to a file of orders. The batch
script then runs the orders.
"""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.launch.slurm import client as slurm
from dinotrain.runs.events import Event, Kind, event_line
from dinotrain.runs.folder import EVENTS
from dinotrain.runs.launches import LaunchFolder

# Placeholders for values that the shell fills in. They pass through quoting unchanged, and are replaced afterwards.
_JOB_ID = "@JOB@"
_PARTITION = "@PARTITION@"
_TIME = "@TIME@"


def script_lines(launch: LaunchFolder, cluster: ClusterConfig, requeue_command: Sequence[str]) -> list[str]:
    """The end of the batch script. `requeue_command` runs `requeue.py` in the container."""
    job_output = shlex.quote(str(_output_file(launch, slurm.job_query(_JOB_ID))))
    orders = shlex.quote(str(_orders_file(launch)))
    pauses = " ".join(str(pause_s) for pause_s in (*slurm.RETRY_PAUSES_S, 0))
    return [
        "trap '' TERM  # a requeue sends SIGTERM, and bad nodes can only be excluded after the requeue",
        f'retry() {{ for pause in {pauses}; do "$@" && return; sleep $pause; done; }}',
        *_query_lines(launch, cluster),
        f"rm -f {orders}",
        shlex.join(requeue_command),
        "status=$?",
        f"if [ -e {orders} ]; then source {orders}",
        # Without a file of orders, the container did not start. That is expected after the time limit, because SLURM
        # starts no step in a job that has ended. In a job that still has its nodes, it is an error.
        f"elif grep -q '|TimeLimit *|' {job_output}; then retry scontrol requeue \"$SLURM_JOB_ID\"",
        f"elif grep -Eq '^({'|'.join(slurm.ALLOCATED)})' {job_output}; then {_log_container_failure(launch)}",
        "fi",
        "exit $status",
    ]


def install_relay(launch: LaunchFolder) -> None:
    """Makes `client.py` answer queries from the batch script's files, and leave all other commands as orders."""

    def relay(command: Sequence[str]) -> str:
        output = _output_file(launch, command)
        if output.exists():
            return output.read_text(errors="surrogateescape")
        with _orders_file(launch).open("a") as file:
            file.write(f"retry {shlex.join(command)}\n")
        return ""

    _orders_file(launch).write_text("")
    slurm.relay = relay


def _query_lines(launch: LaunchFolder, cluster: ClusterConfig) -> list[str]:
    """Shell lines that run each query that `requeue.py` may need, and save its output."""
    queries = [slurm.job_query(_JOB_ID), slurm.partition_query(_PARTITION)]
    for option in ("exclude", "nodelist"):
        if hosts := cluster.sbatch.get(option):
            queries.append(slurm.hostnames_query(hosts))
    lines = []
    for query in queries:
        line = f"retry {shlex.join(query)} >{shlex.quote(str(_output_file(launch, query)))}"
        lines.append(line.replace(_JOB_ID, '"$SLURM_JOB_ID"').replace(_PARTITION, '"$SLURM_JOB_PARTITION"'))
    return lines


def _log_container_failure(launch: LaunchFolder) -> str:
    """Shell commands that write an error to the launch's log and events, as `LaunchFolder.say` would."""
    message = f"error: job {_JOB_ID}: the container did not start; see {_JOB_ID}_0_log.out"
    line_by_file = {
        launch.events: f"{_TIME} {message}",
        launch.events.with_name(EVENTS): event_line(Event(_TIME, message, Kind.ERROR)).strip(),
    }
    commands = "; ".join(f"echo {shlex.quote(line)} >>{shlex.quote(str(file))}" for file, line in line_by_file.items())
    # The placeholders stand within single quotes, so each replacement closes and reopens those.
    return commands.replace(_JOB_ID, "'\"$SLURM_JOB_ID\"'").replace(_TIME, "'\"$(date '+%F %T')\"'")


def _output_file(launch: LaunchFolder, command: Sequence[str]) -> Path:
    """The file with a query's output. Only scontrol has several uses, so only its files depend on the arguments."""
    program = command[0]
    if program != "scontrol":
        return launch.path / f".{program}.output"
    digest = hashlib.sha256(" ".join(command).encode()).hexdigest()[:8]
    return launch.path / f".{program}.{digest}"


def _orders_file(launch: LaunchFolder) -> Path:
    return launch.path / ".orders"
