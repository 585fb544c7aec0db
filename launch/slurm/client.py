"""Questions and orders to SLURM. None of them needs its accounting database."""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dinotrain.errors import UserError
from dinotrain.runs.launches import LaunchFolder

PATIENT = (1, 3, 10, 20)  # seconds between tries, since a busy controller may not answer
_FIELDS = ("State", "Reason", "PreemptTime", "RestartCnt", "NodeList", "Partition", "Dependency", "Command")
# SLURM shows a job's flag in place of its state: a preempted job is SIGNALING until all its nodes have answered.
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
ALLOCATED = ("CONFIGURING", "RUNNING", "SIGNALING", "STOPPED", "SUSPENDED", "RESIZING")
_ENDING = ("COMPLETING", "STAGE_OUT")
relay: Callable[[Sequence[str]], str] | None = None  # in a container, it stands for the commands


class JobState(NamedTuple):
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
        """It has its nodes, and SLURM has not begun to end it."""
        return self.state in ALLOCATED


def ask(*command: str, pauses_s: Sequence[float] = ()) -> str:
    if relay:
        return relay(command)
    for pause in (*pauses_s, 0):
        done = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
        if not done.returncode or "Invalid job id" in done.stderr:  # it forgets a job minutes after its end
            return done.stdout
        time.sleep(pause)
    raise UserError(f"SLURM refused `{' '.join(command[:2])}`: {' '.join(done.stderr.split())}")


def job_question(job_id: str) -> list[str]:
    return ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format=" + ":|,".join(_FIELDS) + ":"]


def hosts_question(partition: str) -> list[str]:
    return ["sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N %T"]


def names_question(hosts: str) -> list[str]:
    return ["scontrol", "show", "hostnames", hosts]


def job_state(job_id: str, pauses_s: Sequence[float] = ()) -> JobState | None:
    """None for a job that SLURM does not know."""
    line = ask(*job_question(job_id), pauses_s=pauses_s)
    return JobState(*map(str.strip, line.split("|", len(_FIELDS) - 1))) if line.strip() else None


def state_of(launch: LaunchFolder) -> JobState | None:
    """The script's path is compared too: ids come round again, and a run folder may be a copy."""
    job = job_state(launch.job_id) if launch.job_id and shutil.which("squeue") else None
    return job if job and Path(job.script).parent.resolve() == launch.path.resolve() else None


def expand_hosts(hosts: str) -> list[str]:
    """From SLURM's short form, as in node[01-04]."""
    return ask(*names_question(hosts)).split() if hosts else []


def usable_hosts(partition: str) -> set[str]:
    lines = ask(*hosts_question(partition)).splitlines()
    return {name for name, state in map(str.split, lines) if not state.startswith(("down", "drain", "fail", "inval"))}
