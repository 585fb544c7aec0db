"""Decides whether a job is requeued. The batch script runs this module after all ranks have ended, in whatever way."""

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
from dinotrain.launch.slurm.bad_nodes import find_failure_cause, plan_exclusion
from dinotrain.launch.slurm.client import JobState
from dinotrain.launch.slurm.relay import install_relay
from dinotrain.runs.events import Kind
from dinotrain.runs.launches import JOB_SUFFIX, Ending, FailureCause, FailureKind, LaunchFolder
from dinotrain.train.loggers.dispatch import Loggers

_OUTCOMES = {Ending.FINISHED: "finished", Ending.INTERRUPTED: "stopped"}


class RequeueDecision(NamedTuple):
    requeue: bool
    reason: str
    has_failed: bool = False


def decide(ending: Ending, job: JobState, crashes: int, max_crashes: int, cause: str = "") -> RequeueDecision:
    """Needs the job's state too, because `scancel` and a preemption send the ranks the same signal."""
    if ending in (Ending.FINISHED, Ending.INTERRUPTED):
        return RequeueDecision(False, f"the job is {ending}")
    if ending == Ending.REFUSED:
        return RequeueDecision(False, f"error: {cause}", has_failed=True)
    if job.reason == "TimeLimit":
        return RequeueDecision(True, "the time limit has passed")
    if not job.is_allocated:  # a requeue would bring a cancelled job back to life
        return RequeueDecision(False, "SLURM has ended or requeued the job itself")
    if job.is_preempted:
        return RequeueDecision(True, "the job is preempted")
    if ending == Ending.TIME_LIMIT:
        return RequeueDecision(True, "the time limit is near")
    if ending == Ending.TERMINATED:
        return RequeueDecision(False, "the run was told to end")
    count = f"crash {crashes} since the last checkpoint; cluster.max_crashes={max_crashes}"
    return RequeueDecision(crashes <= max_crashes, f"warning: {cause} ({count})", has_failed=True)


def main(launch: LaunchFolder) -> int:
    """Makes the decision, records it and carries it out. Returns the exit status of the batch script."""
    # A requeue sends SIGTERM to this process, and bad nodes can only be excluded after the requeue.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job_id = os.environ["SLURM_JOB_ID"]
    config = launch.config()
    ending = launch.ending()
    if ending != Ending.FINISHED and launch.run.stop_request.exists():
        ending = Ending.INTERRUPTED
    job = slurm.job_state(job_id, slurm.RETRY_PAUSES_S)
    assert job

    failure = _failure_cause(launch, ending, job_id)
    crashes = 0
    if ending == Ending.CRASHED:
        try:
            crashes = launch.count_crash(_saved_progress(launch, config))
        except OSError as error:
            if not is_out_of_space(error):
                raise
            # The disk is full, which is also why the ranks could not record their ending.
            ending = Ending.REFUSED
            failure = FailureCause(str(error))

    decision = decide(ending, job, crashes, config.cluster.max_crashes, failure.cause)
    _record_decision(launch, config, job_id, ending, decision)
    if decision.requeue and decision.has_failed:
        _requeue_after_crash(launch, config, job_id, job, failure)
    elif decision.requeue:  # this works even if the time limit has just ended the job
        slurm.run_command("scontrol", "requeue", job_id, pauses_s=slurm.RETRY_PAUSES_S)
    elif ending == Ending.INTERRUPTED:  # otherwise SLURM would count the job as failed
        slurm.run_command("scancel", job_id, pauses_s=slurm.RETRY_PAUSES_S)
    return 0 if ending == Ending.FINISHED else 1


def _saved_progress(launch: LaunchFolder, config: Config) -> int:
    """A number that rises as the job saves work: the last checkpoint's step, or the number of files in `out`."""
    if launch.trains:
        return max(launch.run.leading(config).checkpoint_steps(), default=0)
    out = Path(str(launch.run.path).removesuffix(JOB_SUFFIX))
    return sum(1 for _ in out.rglob("[!.]*"))


def _failure_cause(launch: LaunchFolder, ending: Ending, job_id: str) -> FailureCause:
    if ending == Ending.CRASHED:
        log = launch.path / f"{job_id}_0_log.out"
        return find_failure_cause(launch, log.read_text("utf-8", "replace") if log.exists() else "")
    if refusals := launch.failures(FailureKind.REFUSAL):
        return FailureCause(refusals[min(refusals)].cause)
    return FailureCause("a rank's log names the cause")


def _record_decision(
    launch: LaunchFolder, config: Config, job_id: str, ending: Ending, decision: RequeueDecision
) -> None:
    """Logs the decision, stores the outcome of a job that is over, and alerts the user to a failure."""
    action = "requeuing" if decision.requeue else "not requeuing"
    line = f"job {job_id}: {decision.reason}; {action}"
    kind = Kind.NOTE
    if decision.has_failed:
        kind = Kind.ERROR if ending == Ending.REFUSED else Kind.WARNING
    launch.say(line, kind, decision.requeue)

    outcome = "failed" if decision.has_failed else _OUTCOMES.get(ending)
    if outcome and not decision.requeue:
        with suppress(OSError):
            launch.record_job(job_id, outcome)
    if decision.has_failed:
        _alert(launch, config, line)


def _alert(launch: LaunchFolder, config: Config, line: str) -> None:
    """The main rank sends alerts too, but it may be the rank that died."""
    run = launch.run.leading(config)
    try:
        loggers = Loggers(config, run, launch.say)
    except (UserError, OSError):  # the job may have failed because a plug-in cannot be loaded
        loggers = Loggers(replace(config, plugins=[], ext={}), run, launch.say)
    loggers.only_for_alerts().fail("Job failed", line)


def _requeue_after_crash(
    launch: LaunchFolder, config: Config, job_id: str, job: JobState, failure: FailureCause
) -> None:
    """Requeues the job, and excludes the hosts that are to blame."""
    excluded = None
    try:
        if failure.hosts:
            excluded = plan_exclusion(launch, config.cluster, job.partition, failure.hosts)
    finally:
        # With `Incomplete`, SLURM does not requeue a job that the user has cancelled in answer to the alert.
        slurm.run_command("scontrol", "requeue", "Incomplete", job_id, pauses_s=slurm.RETRY_PAUSES_S)
    if excluded is None:
        return
    # SLURM accepts this change only for a job that is waiting, so it must follow the requeue.
    slurm.run_command("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(excluded)}", pauses_s=(1, 2))
    for host in failure.hosts:
        result = "is excluded" if host in excluded else "stays in use, because no node can take its place"
        launch.say(f"job {job_id}: {host} {result}")


if __name__ == "__main__":
    folder = LaunchFolder(Path(sys.argv[1]))
    if "--relay" in sys.argv:
        install_relay(folder)
    try:
        sys.exit(main(folder))
    except UserError as error:
        folder.say(warning(error))
        sys.exit(1)
