"""What each rank of a launched job runs. It imports little at first, so that it hears an early signal."""

import importlib
import os
import signal
import sys
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.launch.folder import COMPILE_CACHE, SMOKE, Ending, LaunchFolder
from dinotrain.stopping import RESUMABLE, TIME_LIMIT, StopRequests, attempts_before

_ENDINGS = {
    None: Ending.FINISHED,
    TIME_LIMIT: Ending.TIME_LIMIT,
    signal.SIGTERM: Ending.TERMINATED,
    signal.SIGINT: Ending.INTERRUPTED,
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
    from dinotrain.distributed import host_name

    try:
        ending = _run_command(launch.command()) if not launch.trains else _run_job(launch, requests, claim_patience_s)
    except UserError as error:
        launch.note("refusal", str(error), [host_name()])
        launch.report(Ending.REFUSED)
        print(f"dinotrain: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        launch.note("error", " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_NOTE], [host_name()])
        raise
    launch.report(ending)
    return 0


def _run_job(launch: LaunchFolder, requests: StopRequests | None, claim_patience_s: float) -> Ending:
    from dinotrain.train.job import joined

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
    for number in (TIME_LIMIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)

    def give_up(*unused: object) -> None:
        raise UserError("this job cannot resume, and the time limit is near; launch it with more cluster.hours")

    if words[0] not in RESUMABLE:
        signal.signal(TIME_LIMIT, give_up)
    importlib.import_module(entry).run_command(words)
    return Ending.FINISHED


if __name__ == "__main__":
    sys.exit(run_rank(LaunchFolder(Path(sys.argv[1]))))
