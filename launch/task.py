"""What each rank of a launched job runs. It imports little at first, so that it hears an early signal."""

import os
import signal
import sys
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.launch.folder import Ending, LaunchFolder
from dinotrain.stopping import TIME_LIMIT, StopRequests

_ENDINGS = {
    None: Ending.FINISHED,
    TIME_LIMIT: Ending.TIME_LIMIT,
    signal.SIGTERM: Ending.TERMINATED,
    signal.SIGINT: Ending.INTERRUPTED,
}
_CLAIM_PATIENCE_S = 120  # longer than an NFS lease


def run_slurm_rank(folder: str) -> None:
    requests = StopRequests()
    requests.listen()  # in place of submitit's handler, which makes rank 0 leave in the middle of a step
    from submitit.helpers import TorchDistributedEnvironment

    # Its port follows from the job's id, and so may be in use on every attempt.
    attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    os.environ.setdefault("MASTER_PORT", str(20_000 + (int(os.environ["SLURM_JOB_ID"]) + 997 * attempt) % 10_000))
    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does; the other cores are the loader's
    sys.exit(run_rank(LaunchFolder(Path(folder)), requests, _CLAIM_PATIENCE_S))


def run_rank(launch: LaunchFolder, requests: StopRequests | None = None, claim_patience_s: float = 0) -> int:
    if command := launch.command():
        return _run_command(launch, command)
    from dinotrain.launch.job import run_training

    try:
        stop = run_training(launch.config(), requests, claim_patience_s)
    except UserError as error:
        launch.report(Ending.REFUSED)
        print(f"dinotrain: {error}", file=sys.stderr)
        return 2
    launch.report(_ENDINGS[stop])
    return 0


def _run_command(launch: LaunchFolder, command: list[str]) -> int:
    """It has nothing to save, so a signal just ends it. That counts as a crash, whose requeues are bounded."""
    from dinotrain.cli import RESUMABLE, main

    for number in (TIME_LIMIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)

    def give_up(*unused: object) -> None:
        raise UserError(f"{command[0]} cannot resume, and the time limit is near; launch it with more cluster.hours")

    if command[0] not in RESUMABLE:
        signal.signal(TIME_LIMIT, give_up)
    status = main(command)
    launch.report(Ending.REFUSED if status else Ending.FINISHED)
    return status


if __name__ == "__main__":
    sys.exit(run_rank(LaunchFolder(Path(sys.argv[1]))))
