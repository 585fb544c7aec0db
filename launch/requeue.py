"""The batch script's last line. It runs when all ranks have gone, however they went, and decides about a requeue."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dinotrain.launch.folder import Ending, LaunchFolder
from dinotrain.runs.folder import RunFolder


class JobState(NamedTuple):
    state: str
    reason: str
    preempt_time: str


class Verdict(NamedTuple):
    requeue: bool
    why: str


def decide(ending: Ending, job: JobState, crashes: int, max_crashes: int) -> Verdict:
    """`scancel` and a preemption send the same signal, so only the job's state can tell them apart."""
    if ending in (Ending.FINISHED, Ending.INTERRUPTED):
        return Verdict(False, f"the run is {ending}")
    if ending == Ending.REFUSED:
        return Verdict(False, "the run needs a change; a rank's log names it")
    if job.reason == "TimeLimit":
        return Verdict(True, "the time limit has passed")
    if job.state != "RUNNING":  # a requeue would bring a cancelled job back to life
        return Verdict(False, "SLURM has ended or requeued the job itself")
    if job.preempt_time[:1].isdigit():
        return Verdict(True, "the job is preempted")
    if ending == Ending.TIME_LIMIT:
        return Verdict(True, "the time limit is near")
    if ending == Ending.TERMINATED:
        return Verdict(False, "the run was told to end")
    count = f"crash {crashes} since the last checkpoint; cluster.max_crashes={max_crashes}"
    return Verdict(crashes <= max_crashes, f"a rank crashed or hung ({count})")


def _ask_slurm(command: list[str], pauses_s: tuple[float, ...] = (1, 3, 10, 20)) -> str:
    """A busy controller may not answer."""
    for pause in pauses_s:
        with suppress(subprocess.CalledProcessError):
            return subprocess.check_output(command, text=True)
        time.sleep(pause)
    return subprocess.check_output(command, text=True)


def job_state(job_id: str) -> JobState:
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format=State:|,Reason:|,PreemptTime:"]
    return JobState(*map(str.strip, _ask_slurm(command).split("|")))


def main(launch: LaunchFolder) -> int:
    config, ending, job_id = launch.config(), launch.ending(), os.environ["SLURM_JOB_ID"]
    saved = RunFolder(Path(config.run.dir or "", next(iter(config.students), "")).expanduser()).checkpoint_steps()
    if launch.command():  # its finished shards take the place of checkpoints
        saved = [sum(1 for _ in Path((config.run.dir or "").removesuffix(".job")).rglob("[!.]*"))]
    crashes = launch.count_crash(max(saved, default=0)) if ending == Ending.CRASHED else 0
    verdict = decide(ending, job_state(job_id), crashes, config.cluster.max_crashes)
    print(f"dinotrain: {verdict.why}; {'requeuing' if verdict.requeue else 'not requeuing'}", flush=True)
    if verdict.requeue:
        _ask_slurm(["scontrol", "requeue", job_id])
    return 0 if ending == Ending.FINISHED else 1


if __name__ == "__main__":
    sys.exit(main(LaunchFolder(Path(sys.argv[1]))))
