"""What each rank of a launched job runs. It imports little at first, so that it hears an early signal."""

import importlib
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from dinotrain.errors import UserError, is_out_of_space
from dinotrain.runs.events import Kind, append_event
from dinotrain.runs.launches import COMPILE_CACHE, SMOKE, Ending, LaunchFolder
from dinotrain.runs.lock import claim
from dinotrain.utils.signals import (
    RESUMABLE,
    STOP_SIGNALS,
    TIME_LIMIT,
    TIME_LIMITS,
    StopRequests,
    attempts_before,
    heeded_signals,
)
from dinotrain.utils.terminal import forgiving_output
from dinotrain.utils.url_secrets import without_secrets

_ENDINGS: dict[signal.Signals | None, Ending] = {
    **dict.fromkeys(STOP_SIGNALS, Ending.TERMINATED),
    **dict.fromkeys(TIME_LIMITS, Ending.TIME_LIMIT),
    signal.SIGINT: Ending.INTERRUPTED,
    None: Ending.FINISHED,
}
_LONGEST_NOTE = 600
_CLAIM_PATIENCE_S = 120  # longer than an NFS lease


def run_slurm_rank(folder: str) -> None:
    requests = StopRequests()
    requests.listen()  # in place of submitit's handler, which makes rank 0 leave in the middle of a step
    from submitit.helpers import TorchDistributedEnvironment

    # Its port follows from the job's id, and so may be in use on every attempt.
    attempt = attempts_before()
    os.environ.setdefault("MASTER_PORT", str(20_000 + (int(os.environ["SLURM_JOB_ID"]) + 997 * attempt) % 10_000))
    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does; the other cores are the loader's
    sys.exit(run_rank(LaunchFolder(Path(folder)), requests, _CLAIM_PATIENCE_S))


def run_rank(launch: LaunchFolder, requests: StopRequests | None = None, claim_patience_s: float = 0) -> int:
    # Otherwise each node compiles in its own /tmp, and anew after a requeue. No two hosts write to one of these.
    cache = launch.run.path / "compile_cache" / f"node_{os.environ.get('SLURM_NODEID', 0)}"
    os.environ.setdefault(COMPILE_CACHE, str(cache))
    with forgiving_output(), ExitStack() as held:
        try:
            is_local = int(os.environ.get("RANK", 0)) == 0 and launch.config().cluster.launcher == "local"
            if is_local:  # SLURM answers for the other jobs, and their batch script records how they end
                held.enter_context(claim(launch.path))
            if is_local and launch.command():  # a run has its own log
                held.callback(_record_local_end, launch)
            trains = launch.trains
            ending = _run_job(launch, requests, claim_patience_s) if trains else _run_command(launch.command())
        except (UserError, OSError) as error:
            print(f"dinotrain: {without_secrets(str(error))}", file=sys.stderr)
            _report_failure(launch, error)
            return 2
        except Exception as error:
            _report_failure(launch, error)
            raise
        launch.report(ending)
        return 0


def _report_failure(launch: LaunchFolder, error: Exception) -> None:
    from dinotrain.data.file_types import MissingData
    from dinotrain.data.together import LoaderFailure
    from dinotrain.errors import DataOutage
    from dinotrain.utils.host import host_name

    with suppress(OSError):  # a full disk may be the cause
        if isinstance(error, LoaderFailure):
            launch.note("stall", str(error), error.hosts)
        elif isinstance(error, DataOutage) or (isinstance(error, MissingData) and launch.trains):
            launch.note("stall", str(error), [])  # `launch` found the data, so it may well come back
        elif isinstance(error, UserError) or is_out_of_space(error):
            launch.report(Ending.REFUSED)  # first, because an empty file needs no room
            launch.note("refusal", str(error), [host_name()])
        else:
            launch.note("error", " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_NOTE], [host_name()])


def _record_local_end(launch: LaunchFolder) -> None:
    causes = [text for kind in ("refusal", "stall", "error") for text, _ in launch.notes(kind).values()]
    with suppress(OSError):
        if causes:
            append_event(launch.events, f"error: {causes[0]}", Kind.ERROR)
        launch.record_job(None, "failed" if causes else "finished" if launch.ending() == Ending.FINISHED else "stopped")


def _run_job(launch: LaunchFolder, requests: StopRequests | None, claim_patience_s: float) -> Ending:
    from dinotrain.train.setup import joined

    config = launch.config()
    with joined(config, requests, claim_patience_s, lambda stall: launch.note("stall", *stall)) as job:
        if launch.command() != SMOKE:
            return _ENDINGS[job.run(config)]
        from dinotrain.launch.smoke import run_smoke_test

        run_smoke_test(job, config, launch)
        return Ending.FINISHED


def _run_command(command: list[str]) -> Ending:
    """It has nothing to save, so a signal just ends it. That counts as a crash, whose requeues are bounded."""
    entry, *words = command
    for number in set(heeded_signals()) - {signal.SIGINT}:
        signal.signal(number, signal.SIG_DFL)

    def give_up(*unused: object) -> None:
        raise UserError("this job cannot resume, and the time limit is near; launch it with more cluster.hours")

    if words[0] not in RESUMABLE:
        signal.signal(TIME_LIMIT, give_up)
    importlib.import_module(entry).run_command(words)
    return Ending.FINISHED


if __name__ == "__main__":
    sys.exit(run_rank(LaunchFolder(Path(sys.argv[1]))))
