"""Runs SLURM's commands and parses their output. None of these commands needs SLURM's accounting database."""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dinotrain.errors import UserError
from dinotrain.runs.launches import LaunchFolder

RETRY_PAUSES_S = (1, 3, 10, 20)  # a busy controller may not answer at once
# The columns of squeue, in the order of the fields of JobState.
_FIELDS = ("State", "Reason", "PreemptTime", "RestartCnt", "NodeList", "Partition", "Dependency", "Command")
# SLURM shows a job's flag in place of its state. For example, a preempted job is SIGNALING until all nodes answer.
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
ALLOCATED = ("CONFIGURING", "RUNNING", "SIGNALING", "STOPPED", "SUSPENDED", "RESIZING")
_ENDING = ("COMPLETING", "STAGE_OUT")
_UNUSABLE_HOST = ("down", "drain", "fail", "inval")

# A container has none of SLURM's commands, so `relay.py` installs a function that replaces them.
relay: Callable[[Sequence[str]], str] | None = None


class JobState(NamedTuple):
    """A job's line in squeue."""

    state: str
    reason: str
    preempt_time: str
    restarts: str = "0"
    nodes: str = ""
    partition: str = ""
    dependency: str = ""
    script: str = ""

    @property
    def is_live(self) -> bool:
        return self.state in (*_WAITING, *ALLOCATED, *_ENDING)

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_allocated(self) -> bool:
        """The job has its nodes, and SLURM has not begun to end it."""
        return self.state in ALLOCATED

    @property
    def is_preempted(self) -> bool:
        return self.preempt_time[:1].isdigit()  # otherwise it is "N/A"


def run_command(*command: str, pauses_s: Sequence[float] = ()) -> str:
    """Returns the output of a SLURM command. A command that fails is tried again after each of the pauses."""
    if relay:
        return relay(command)
    for pause_s in (*pauses_s, 0):
        result = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
        # An unknown job is no failure, since SLURM forgets a job minutes after its end.
        if result.returncode == 0 or "Invalid job id" in result.stderr:
            return result.stdout
        time.sleep(pause_s)
    raise UserError(f"SLURM refused `{' '.join(command[:2])}`: {' '.join(result.stderr.split())}")


def job_query(job_id: str) -> list[str]:
    # "State:|" prints the whole state, followed by a bar.
    columns = ":|,".join(_FIELDS) + ":"
    return ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={columns}"]


def partition_query(partition: str) -> list[str]:
    return ["sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N %T"]


def hostnames_query(hosts: str) -> list[str]:
    return ["scontrol", "show", "hostnames", hosts]


def job_state(job_id: str, pauses_s: Sequence[float] = ()) -> JobState | None:
    """Returns None for a job that SLURM does not know."""
    line = run_command(*job_query(job_id), pauses_s=pauses_s)
    if not line.strip():
        return None
    fields = line.split("|", len(_FIELDS) - 1)  # the last field is a path, which may hold a bar
    return JobState(*(field.strip() for field in fields))


def state_of(launch: LaunchFolder) -> JobState | None:
    """The state of a launch's job, or None if SLURM does not know that job."""
    if not launch.job_id or not shutil.which("squeue"):
        return None
    job = job_state(launch.job_id)
    # The id alone is not enough: SLURM reuses ids, and the run folder may be a copy.
    if job and Path(job.script).parent.resolve() == launch.path.resolve():
        return job
    return None


def expand_hosts(hosts: str) -> list[str]:
    """Expands SLURM's short form of a list of hosts, such as node[01-04]."""
    if not hosts:
        return []
    return run_command(*hostnames_query(hosts)).split()


def usable_hosts(partition: str) -> set[str]:
    hosts = set()
    for line in run_command(*partition_query(partition)).splitlines():
        name, state = line.split()
        if not state.startswith(_UNUSABLE_HOST):
            hosts.add(name)
    return hosts
