"""`dinotrain status` and `dinotrain stop`. They import no PyTorch, so that a login node answers at once."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.launch.slurm import client as slurm
from dinotrain.launch.slurm.client import JobState
from dinotrain.runs.events import Kind, notable_events, read_events, restart_steps
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import SMOKE, LaunchFolder, launches_of
from dinotrain.runs.lock import holder
from dinotrain.runs.records import last_records
from dinotrain.runs.remote import fetch, located, url_of, with_urls
from dinotrain.utils.storage import is_url

_RECORDS_FOR_SPEED, _EVENTS_SHOWN = 10, 10
_POLL_S = 1


def status(path: str) -> str:
    run = _open(path)
    begun = [folder for folder in (*_parts(run), run) if folder.config.exists()]
    fetch(file for folder in begun for file in (folder.metrics, folder.log, folder.events))
    rows = [("run", with_urls(str(run.path))), ("state", _state(run, begun)), *_jobs(run)]
    for folder in begun:
        rows += [("part", folder.path.name)] * (begun != [run]) + [*_progress(folder)]
    notable = {folder: notable_events(folder) for folder in dict.fromkeys([*begun, run])}
    restarts = max(  # each misses some: SLURM forgets jobs, and a restart need not find a checkpoint
        sum(int(job.restarts) for job in map(slurm.state_of, launches_of(run)) if job),
        sum(event.requeued for event in notable[run]),
        *(len(restart_steps(own)) for own in notable.values()),
    )
    events = sorted((event for own in notable.values() for event in own), key=lambda one: one.when)
    warnings = [event for event in events if event.kind in (Kind.WARNING, Kind.ERROR)]
    rows += [("restarts", str(restarts)), ("warnings", str(len(warnings)))]
    shown = [event for event in events if event in warnings[-_EVENTS_SHOWN:] or event in events[-_EVENTS_SHOWN:]]
    return "\n".join(
        [*(f"{name:<11} {text}" for name, text in rows), *(f"  {when} {what}" for when, what, *_ in shown)]
    )


def stop(path: str) -> Iterator[str]:
    """Yields lines as it goes. It asks through a file, which reaches any host and sets the save no deadline."""
    if is_url(path):
        raise UserError(f"{path} is a URL; stop its job where it runs, with SIGTERM or Ctrl-C, and it will save")
    run, cancelled, has_asked = _open(path), set[str](), False
    if not (live_jobs(run) or _running_here(run, trains=True)):
        if user := _running_here(run):
            raise UserError(f"{run.path} is in use by {user}, which has nothing to save; end it with Ctrl-C or `kill`")
        yield f"no job of {run.path} is running or waiting"
        return
    while (jobs := live_jobs(run)) or _running_here(run, trains=True):
        for folder in (run, *(launch.smoke_run for launch in launches_of(run) if holder(launch.smoke_run.path))):
            folder.stop_request.touch()  # again and again, since a job that starts clears an old request
        for launch, job in jobs:
            has_nothing_to_save = job.is_waiting or launch.command()
            if has_nothing_to_save and launch.job_id and (job.is_waiting or launch.job_id not in cancelled):
                slurm.ask("scancel", launch.job_id)  # again, if it has requeued itself meanwhile
                if launch.job_id not in cancelled:
                    yield f"cancelled job {launch.job_id}, which was {job.state.lower()}"
                cancelled.add(launch.job_id)
        for launch, job in jobs:
            if job.state in ("STOPPED", "SUSPENDED") and launch.job_id not in cancelled:
                raise UserError(
                    f"job {launch.job_id} is {job.state} in SLURM, so it cannot save now; it will save and end when it "
                    f"is continued, or `scancel {launch.job_id}` ends it at once"
                )
        if not has_asked and len(cancelled) < max(len(jobs), 1):
            has_asked = True
            yield "waiting for the run to finish a step or two and save"
        time.sleep(_POLL_S)
    run.stop_request.unlink(missing_ok=True)
    saved = [folder.checkpoint_paths()[-1:] for folder in (run, *_parts(run))]
    yield "stopped; " + (
        "; ".join(f"the last checkpoint is {one[0]}" for one in saved if one) or "it has no checkpoint"
    )


def live_jobs(run: RunFolder) -> list[tuple[LaunchFolder, JobState]]:
    return [(launch, job) for launch in launches_of(run) if (job := slurm.state_of(launch)) and job.is_live]


def _running_here(run: RunFolder, trains: bool = False) -> str | None:
    """The process that runs without SLURM's help, if one does."""
    for launch in launches_of(run):
        if (launch.trains or not trains) and (user := holder(launch.path)):
            return user + ", a smoke test" * (launch.command() == SMOKE)
    return holder(run.path)


def _open(path: str) -> RunFolder:
    run = RunFolder(located(path))
    if run.manifest.exists() or run.job.exists() or run.launches.exists() or run.claim.exists():
        parent = RunFolder(run.path.absolute().parent)
        if parent.claim.exists() and not _has_own_jobs(run):
            return parent
        return run
    raise UserError(f"{path} {'is not a run folder' if run.path.exists() else 'does not exist'}")


def _has_own_jobs(run: RunFolder) -> bool:
    return run.claim.exists() or run.launches.exists()


def _parts(run: RunFolder) -> list[RunFolder]:
    """The runs that its jobs train beside or before it: several students, and a teacher's heads."""
    inner = (RunFolder(one.parent) for one in sorted(run.path.glob("*/run.json")))
    return [folder for folder in inner if not _has_own_jobs(folder)]


def _state(run: RunFolder, begun: list[RunFolder]) -> str:
    jobs = [job for _, job in live_jobs(run)]
    if not all(job.is_waiting for job in jobs):
        return "running"
    if not jobs and (user := _running_here(run)):
        return f"running as {user}"
    if jobs:
        return "requeued" if int(jobs[0].restarts) else "pending"
    trained = [folder for folder in begun if folder.path != run.teacher_heads]
    if trained and all(folder.settings()["run"]["steps"] == folder.backbone_step() for folder in trained):
        return "finished"
    events = sorted((event for folder in begun for event in read_events(folder.log)), key=lambda event: event.when)
    if events and events[-1].kind == Kind.ERROR:
        return "failed"
    last_trained = max((folder.log.stat().st_mtime for folder in begun if folder.log.exists()), default=0)
    ended = [launch for launch in launches_of(run) if launch.outcome and launch.recorded_at >= last_trained]
    if ended and (ended[-1].outcome == "failed" or not ended[-1].trains):
        return str(ended[-1].outcome)
    if url_of(run.path):
        return "running or stopped; its URL does not tell"
    return "stopped" if begun else "not begun"


def _jobs(run: RunFolder) -> Iterator[tuple[str, str]]:
    submitted = [(launch, slurm.state_of(launch)) for launch in launches_of(run) if launch.job_id]
    for launch, job in [(launch, job) for launch, job in submitted if job and job.is_live] or submitted[-1:]:
        state = "is no longer in SLURM's queue"
        if job:
            waits = f" ({job.dependency if job.reason == 'Dependency' else job.reason})"
            state = job.state + (waits if job.is_waiting else f" on {job.nodes}" * bool(job.nodes))
        kind = ", a smoke test," * (launch.command() == SMOKE)
        yield "job", f"{launch.job_id}{kind} {state}; logs in {launch.path}"


def _progress(run: RunFolder) -> Iterator[tuple[str, str]]:
    settings, records, saved = run.settings(), last_records(run.metrics, _RECORDS_FOR_SPEED), run.checkpoint_steps()
    steps, step = settings["run"]["steps"], max([*saved, *(record["step"] for record in records[-1:])], default=0)
    yield "step", f"{step:,} of {steps:,}" + (_age(", logged", run.metrics) if records else "")
    if rates := [record["images_per_s"] for record in records if record.get("images_per_s")]:
        seconds = settings["batch"]["size"] / statistics.median(rates)
        yield "speed", f"{statistics.median(rates):,.1f} images/s, {seconds:.3g} s a step"
        yield "time left", f"about {duration((steps - step) * seconds)} of training" if step < steps else "none"
    yield "checkpoint", f"step {saved[-1]:,}{_age(', saved', run.checkpoint_path(saved[-1]))}" if saved else "none"
    if steps in saved and run.backbone_step() != steps:
        yield "backbone", "is not that of the last step; run the same command again to write it"


def _age(what: str, path: Path) -> str:
    """A copy of a remote file has the time of its download."""
    return "" if url_of(path) else f"{what} {duration(max(time.time() - path.lstat().st_mtime, 0))} ago"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"
