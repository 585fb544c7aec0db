"""`dinotrain status`, which summarises a run. It does not import PyTorch, so that a login node answers at once."""

import statistics
import time
from itertools import chain
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.launch.slurm import client as slurm
from dinotrain.launch.slurm.client import JobState
from dinotrain.runs.events import Event, Kind, notable_events, read_events, restart_steps
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder, launches_of
from dinotrain.runs.lock import lock_holder
from dinotrain.runs.records import last_records
from dinotrain.runs.remote import fetch, located, url_of, with_urls

_RECORDS_FOR_SPEED = 10
_EVENTS_SHOWN = 10

_Row = tuple[str, str]  # a label and its text


def status(path: str) -> str:
    """A table of the run's state and progress, followed by its latest events."""
    run = open_run(path)
    begun = [folder for folder in (*parts_of_run(run), run) if folder.config.exists()]
    for folder in begun:
        fetch([folder.metrics, folder.log, folder.events])

    rows = [("run", with_urls(str(run.path))), ("state", _state(run, begun)), *_job_rows(run)]
    for folder in begun:
        if begun != [run]:
            rows.append(("part", folder.path.name))
        rows += _progress_rows(folder)

    events_by_folder = {folder: notable_events(folder) for folder in dict.fromkeys([*begun, run])}
    events = sorted(chain.from_iterable(events_by_folder.values()), key=lambda event: event.when)
    warnings = [event for event in events if event.kind in (Kind.WARNING, Kind.ERROR)]
    rows.append(("restarts", str(_count_restarts(run, events_by_folder))))
    rows.append(("warnings", str(len(warnings))))

    lines = [f"{label:<11} {text}" for label, text in rows]
    latest = [*warnings[-_EVENTS_SHOWN:], *events[-_EVENTS_SHOWN:]]
    lines += [f"  {event.when} {event.what}" for event in events if event in latest]
    return "\n".join(lines)


def open_run(path: str) -> RunFolder:
    """The run at `path`. For a part of a run, such as one student, this is the whole run."""
    run = RunFolder(located(path))
    if not (run.manifest.exists() or run.job.exists() or _has_had_jobs(run)):
        problem = "is not a run folder" if run.path.exists() else "does not exist"
        raise UserError(f"{path} {problem}")
    parent = RunFolder(run.path.absolute().parent)
    if parent.lock_file.exists() and not _has_had_jobs(run):
        return parent
    return run


def parts_of_run(run: RunFolder) -> list[RunFolder]:
    """The subfolders that the run's jobs train: one for each of several students, and one for a teacher's heads."""
    subfolders = [RunFolder(manifest.parent) for manifest in sorted(run.path.glob("*/run.json"))]
    return [folder for folder in subfolders if not _has_had_jobs(folder)]


def live_jobs(run: RunFolder) -> list[tuple[LaunchFolder, JobState]]:
    """The run's SLURM jobs that are waiting, running or ending."""
    jobs = []
    for launch in launches_of(run):
        job = slurm.state_of(launch)
        if job and job.is_live:
            jobs.append((launch, job))
    return jobs


def local_process(run: RunFolder, training_only: bool = False) -> str | None:
    """Describes the process that holds the run's lock or the lock of a local launch, if there is any."""
    for launch in launches_of(run):
        if training_only and not launch.trains:
            continue
        if process := lock_holder(launch.path):
            return f"{process}, a smoke test" if launch.is_smoke_test else process
    return lock_holder(run.path)


def duration(seconds: float) -> str:
    """Formats a time span in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"


def _has_had_jobs(run: RunFolder) -> bool:
    """Whether a job was started with this very folder as its run.dir."""
    return run.lock_file.exists() or run.launches.exists()


def _count_restarts(run: RunFolder, events_by_folder: dict[RunFolder, list[Event]]) -> int:
    """The greatest of three counts. Each can miss restarts: SLURM forgets jobs, and not every restart resumes."""
    jobs = [slurm.state_of(launch) for launch in launches_of(run)]
    counted_by_slurm = sum(int(job.restarts) for job in jobs if job)
    requeues = sum(event.requeued for event in events_by_folder[run])
    resumes = max(len(restart_steps(events)) for events in events_by_folder.values())
    return max(counted_by_slurm, requeues, resumes)


def _state(run: RunFolder, begun: list[RunFolder]) -> str:
    """`begun` holds the run and its parts, as far as they have begun to train."""
    if state := _live_state(run):
        return state
    if _is_finished(run, begun):
        return "finished"
    if _ended_with_error(begun):
        return "failed"
    if outcome := _outcome_of_last_launch(run, begun):
        return outcome
    if url_of(run.path):
        return "running or stopped; its URL does not tell"
    return "stopped" if begun else "not begun"


def _live_state(run: RunFolder) -> str | None:
    """The state of a run that has a job or a process at present."""
    jobs = [job for _, job in live_jobs(run)]
    if any(not job.is_waiting for job in jobs):
        return "running"
    if jobs:
        return "requeued" if int(jobs[0].restarts) else "pending"
    if process := local_process(run):
        return f"running as {process}"
    return None


def _is_finished(run: RunFolder, begun: list[RunFolder]) -> bool:
    students = [folder for folder in begun if folder.path != run.teacher_heads]
    if not students:
        return False
    return all(folder.settings()["run"]["steps"] == folder.backbone_step() for folder in students)


def _ended_with_error(begun: list[RunFolder]) -> bool:
    events: list[Event] = []
    for folder in begun:
        events += read_events(folder.log)
    events.sort(key=lambda event: event.when)
    return bool(events) and events[-1].kind == Kind.ERROR


def _outcome_of_last_launch(run: RunFolder, begun: list[RunFolder]) -> str | None:
    """What the run's log cannot tell: a job failed outside training, or it ran a command other than `train`."""
    last_logged_at = max((folder.log.stat().st_mtime for folder in begun if folder.log.exists()), default=0)
    ended = [launch for launch in launches_of(run) if launch.outcome and launch.recorded_at >= last_logged_at]
    if ended and (ended[-1].outcome == "failed" or not ended[-1].trains):
        return ended[-1].outcome
    return None


def _job_rows(run: RunFolder) -> list[_Row]:
    """A row for each live SLURM job. If there is none, a row for the job that was submitted last."""
    submitted = [(launch, slurm.state_of(launch)) for launch in launches_of(run) if launch.job_id]
    live = [(launch, job) for launch, job in submitted if job and job.is_live]
    rows = []
    for launch, job in live or submitted[-1:]:
        name = f"{launch.job_id}, a smoke test," if launch.is_smoke_test else launch.job_id
        rows.append(("job", f"{name} {_describe_job(job)}; logs in {launch.path}"))
    return rows


def _describe_job(job: JobState | None) -> str:
    if job is None:
        return "is no longer in SLURM's queue"
    if job.is_waiting:
        reason = job.dependency if job.reason == "Dependency" else job.reason
        return f"{job.state} ({reason})"
    if job.nodes:
        return f"{job.state} on {job.nodes}"
    return job.state


def _progress_rows(run: RunFolder) -> list[_Row]:
    settings = run.settings()
    total_steps = settings["run"]["steps"]
    records = last_records(run.metrics, _RECORDS_FOR_SPEED)
    saved_steps = run.checkpoint_steps()

    step = max(saved_steps, default=0)
    logged_age = ""
    if records:
        step = max(step, records[-1]["step"])
        logged_age = _age("logged", run.metrics)
    rows = [("step", f"{step:,} of {total_steps:,}{logged_age}")]

    rates = [record["images_per_s"] for record in records if record.get("images_per_s")]
    if rates:
        rows += _speed_rows(statistics.median(rates), settings["batch"]["size"], total_steps - step)

    if saved_steps:
        saved_age = _age("saved", run.checkpoint_path(saved_steps[-1]))
        rows.append(("checkpoint", f"step {saved_steps[-1]:,}{saved_age}"))
    else:
        rows.append(("checkpoint", "none"))
    if total_steps in saved_steps and run.backbone_step() != total_steps:
        rows.append(("backbone", "is not that of the last step; run the same command again to write it"))
    return rows


def _speed_rows(images_per_s: float, batch_size: int, steps_left: int) -> list[_Row]:
    step_s = batch_size / images_per_s
    time_left = f"about {duration(steps_left * step_s)} of training" if steps_left > 0 else "none"
    return [("speed", f"{images_per_s:,.1f} images/s, {step_s:.3g} s a step"), ("time left", time_left)]


def _age(verb: str, path: Path) -> str:
    """A remark such as ", saved 5 s ago". The copy of a remote file gets none, as its time is that of the download."""
    if url_of(path):
        return ""
    seconds = max(time.time() - path.lstat().st_mtime, 0)
    return f", {verb} {duration(seconds)} ago"
