"""The batch script's last line. It runs when all ranks have gone, however they went, and decides about a requeue."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError, is_out_of_space, warning
from dinotrain.launch.slurm import client as slurm
from dinotrain.launch.slurm import relay
from dinotrain.launch.slurm.bad_nodes import FailureCause, find_failure_cause, plan_exclusion
from dinotrain.launch.slurm.client import JobState
from dinotrain.runs.events import Kind
from dinotrain.runs.launches import JOB_SUFFIX, Ending, LaunchFolder
from dinotrain.train.loggers import Loggers

_OUTCOMES = {Ending.FINISHED: "finished", Ending.INTERRUPTED: "stopped"}


class Verdict(NamedTuple):
    requeue: bool
    why: str
    has_failed: bool = False


def decide(ending: Ending, job: JobState, crashes: int, max_crashes: int, cause: str = "") -> Verdict:
    """`scancel` and a preemption send the same signal, so only the job's state can tell them apart."""
    if ending in (Ending.FINISHED, Ending.INTERRUPTED):
        return Verdict(False, f"the job is {ending}")
    if ending == Ending.REFUSED:
        return Verdict(False, f"error: {cause}", has_failed=True)
    if job.reason == "TimeLimit":
        return Verdict(True, "the time limit has passed")
    if not job.is_allocated:  # a requeue would bring a cancelled job back to life
        return Verdict(False, "SLURM has ended or requeued the job itself")
    if job.preempt_time[:1].isdigit():
        return Verdict(True, "the job is preempted")
    if ending == Ending.TIME_LIMIT:
        return Verdict(True, "the time limit is near")
    if ending == Ending.TERMINATED:
        return Verdict(False, "the run was told to end")
    count = f"crash {crashes} since the last checkpoint; cluster.max_crashes={max_crashes}"
    return Verdict(crashes <= max_crashes, f"warning: {cause} ({count})", has_failed=True)


def main(launch: LaunchFolder) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a requeue sends it, and the exclusion can only follow that
    config, ending, job_id = launch.config(), launch.ending(), os.environ["SLURM_JOB_ID"]
    if ending != Ending.FINISHED and launch.run.stop_request.exists():
        ending = Ending.INTERRUPTED
    job = slurm.job_state(job_id, slurm.PATIENT)
    assert job
    crashes, failure = 0, _failure_cause(launch, ending, job_id)
    try:
        crashes = launch.count_crash(_progress(launch, config)) if ending == Ending.CRASHED else 0
    except OSError as error:
        if not is_out_of_space(error):
            raise
        ending, failure = Ending.REFUSED, FailureCause(str(error))  # the ranks had no room to say so
    verdict = decide(ending, job, crashes, config.cluster.max_crashes, failure.cause)
    line = f"job {job_id}: {verdict.why}; {'requeuing' if verdict.requeue else 'not requeuing'}"
    kind = Kind.NOTE if not verdict.has_failed else Kind.ERROR if ending == Ending.REFUSED else Kind.WARNING
    launch.say(line, kind, verdict.requeue)
    if not verdict.requeue and (outcome := "failed" if verdict.has_failed else _OUTCOMES.get(ending)):
        with suppress(OSError):
            launch.record_job(job_id, outcome)
    if verdict.has_failed:
        _alert(launch, config, line)
    if verdict.requeue and verdict.has_failed:
        _requeue_crashed(launch, config, job_id, job, failure)
    elif verdict.requeue:  # even if the time limit has just ended it
        slurm.ask("scontrol", "requeue", job_id, pauses_s=slurm.PATIENT)
    elif ending == Ending.INTERRUPTED:
        slurm.ask("scancel", job_id, pauses_s=slurm.PATIENT)  # or it would count as failed
    return 0 if ending == Ending.FINISHED else 1


def _progress(launch: LaunchFolder, config: Config) -> int:
    """A number that rises with what the job has saved."""
    if not launch.trains:  # its finished shards take the place of checkpoints
        return sum(1 for _ in Path(str(launch.run.path).removesuffix(JOB_SUFFIX)).rglob("[!.]*"))
    return max(launch.run.leading(config).checkpoint_steps(), default=0)


def _failure_cause(launch: LaunchFolder, ending: Ending, job_id: str) -> FailureCause:
    if ending == Ending.CRASHED:
        log = launch.path / f"{job_id}_0_log.out"
        return find_failure_cause(launch, log.read_text("utf-8", "replace") if log.exists() else "")
    refusals = launch.notes("refusal")
    return FailureCause(refusals[min(refusals)][0] if refusals else "a rank's log names the cause")


def _alert(launch: LaunchFolder, config: Config, line: str) -> None:
    """From here too, because the rank that has the loggers may be the one that died."""
    try:
        loggers = Loggers(config, launch.run.leading(config), launch.say)
    except (UserError, OSError):  # a plug-in that cannot be loaded may be the cause
        loggers = Loggers(replace(config, plugins=[], ext={}), launch.run.leading(config), launch.say)
    loggers.only_for_alerts().fail("Job failed", line)


def _requeue_crashed(launch: LaunchFolder, config: Config, job_id: str, job: JobState, failure: FailureCause) -> None:
    excluded = None
    try:
        excluded = plan_exclusion(launch, config.cluster, job.partition, failure.hosts) if failure.hosts else None
    finally:  # `Incomplete` spares a job that was cancelled in answer to the alert
        slurm.ask("scontrol", "requeue", "Incomplete", job_id, pauses_s=slurm.PATIENT)
    if excluded is not None:  # SLURM takes this only for a job that waits
        slurm.ask("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(excluded)}", pauses_s=(1, 2))
        for host in failure.hosts:
            outcome = "is excluded" if host in excluded else "stays in use, because no node can take its place"
            launch.say(f"job {job_id}: {host} {outcome}")


if __name__ == "__main__":
    folder = LaunchFolder(Path(sys.argv[1]))
    if "--relay" in sys.argv:
        relay.listen(folder)
    try:
        sys.exit(main(folder))
    except UserError as error:
        folder.say(warning(error))
        sys.exit(1)
