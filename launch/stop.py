"""`dinotrain stop`, which asks a run to save and end. Like `status`, it does not import PyTorch.

The request is a file in the run folder. Unlike a signal, a file reaches any host and gives the save no deadline.
"""

import time
from collections.abc import Iterator

from dinotrain.errors import UserError
from dinotrain.launch.slurm import client as slurm
from dinotrain.launch.slurm.client import JobState
from dinotrain.launch.status import live_jobs, local_process, open_run, parts_of_run
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder, launches_of
from dinotrain.runs.lock import lock_holder
from dinotrain.utils.storage import is_url

_POLL_S = 1

_Jobs = list[tuple[LaunchFolder, JobState]]


def stop(path: str) -> Iterator[str]:
    """Stops all jobs of a run and waits for them to end. Yields the lines to show on the way."""
    if is_url(path):
        raise UserError(f"{path} is a URL; stop its job where it runs, with SIGTERM or Ctrl-C, and it will save")
    run = open_run(path)
    if not live_jobs(run) and not local_process(run, training_only=True):
        if process := local_process(run):
            raise UserError(
                f"{run.path} is in use by {process}, which has nothing to save; end it with Ctrl-C or `kill`"
            )
        yield f"no job of {run.path} is running or waiting"
        return
    yield from _stop_and_wait(run)
    run.stop_request.unlink(missing_ok=True)
    yield f"stopped; {_describe_last_checkpoints(run)}"


def _stop_and_wait(run: RunFolder) -> Iterator[str]:
    cancelled: set[str] = set()  # job ids
    has_announced_wait = False
    while True:
        jobs = live_jobs(run)
        if not jobs and not local_process(run, training_only=True):
            return
        _request_stop(run)  # in every round, because a job that starts clears an earlier request
        yield from _cancel_jobs_with_nothing_to_save(jobs, cancelled)
        _refuse_suspended_jobs(jobs, cancelled)
        is_training = len(cancelled) < max(len(jobs), 1)  # a local process counts as one job
        if is_training and not has_announced_wait:
            has_announced_wait = True
            yield "waiting for the run to finish a step or two and save"
        time.sleep(_POLL_S)


def _request_stop(run: RunFolder) -> None:
    run.stop_request.touch()
    for launch in launches_of(run):
        if lock_holder(launch.smoke_run.path):
            launch.smoke_run.stop_request.touch()


def _cancel_jobs_with_nothing_to_save(jobs: _Jobs, cancelled: set[str]) -> Iterator[str]:
    """Cancels waiting jobs, smoke tests and commands other than `train`. Their ids are added to `cancelled`."""
    for launch, job in jobs:
        job_id = launch.job_id
        has_nothing_to_save = job.is_waiting or launch.command()
        if not job_id or not has_nothing_to_save:
            continue
        if job_id not in cancelled:
            slurm.run_command("scancel", job_id)
            cancelled.add(job_id)
            yield f"cancelled job {job_id}, which was {job.state.lower()}"
        elif job.is_waiting:  # the job has requeued itself since it was cancelled
            slurm.run_command("scancel", job_id)


def _refuse_suspended_jobs(jobs: _Jobs, cancelled: set[str]) -> None:
    for launch, job in jobs:
        if job.state in ("STOPPED", "SUSPENDED") and launch.job_id not in cancelled:
            raise UserError(
                f"job {launch.job_id} is {job.state} in SLURM, so it cannot save now; it will save and end when it "
                f"is continued, or `scancel {launch.job_id}` ends it at once"
            )


def _describe_last_checkpoints(run: RunFolder) -> str:
    descriptions = []
    for folder in (run, *parts_of_run(run)):
        if checkpoints := folder.checkpoint_paths():
            descriptions.append(f"the last checkpoint is {checkpoints[-1]}")
    return "; ".join(descriptions) or "it has no checkpoint"
