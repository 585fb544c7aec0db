"""The program of each rank of a launched job.

The slow imports come after the signal handlers are installed, so that an early stop signal is not lost.
"""

import importlib
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from dinotrain.errors import DataOutage, UserError, is_out_of_space
from dinotrain.runs.events import Kind, append_event
from dinotrain.runs.launches import COMPILE_CACHE, Ending, FailureCause, FailureKind, LaunchFolder
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.host import host_name
from dinotrain.utils.signals import RESUMABLE, TIME_LIMIT, TIME_LIMITS, StopRequests, attempts_before, handled_signals
from dinotrain.utils.stalls import Stall
from dinotrain.utils.terminal import forgiving_output
from dinotrain.utils.url_secrets import without_secrets

_MAX_ERROR_LENGTH = 600  # characters
_LOCK_PATIENCE_S = 120  # longer than NFS takes to release the lock of a dead node


def run_slurm_rank(folder: str) -> None:
    """The function that submitit calls in each SLURM task."""
    requests = StopRequests()
    requests.listen()  # this replaces submitit's handler, which makes rank 0 exit in the middle of a step
    from submitit.helpers import TorchDistributedEnvironment

    # submitit derives its port from the job's id alone, so a port that is in use would fail every attempt.
    port = 20_000 + (int(os.environ["SLURM_JOB_ID"]) + 997 * attempts_before()) % 10_000
    os.environ.setdefault("MASTER_PORT", str(port))
    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does; the other cores are for the loader's workers
    sys.exit(run_rank(LaunchFolder(Path(folder)), requests, _LOCK_PATIENCE_S))


def run_rank(launch: LaunchFolder, requests: StopRequests | None = None, lock_patience_s: float = 0) -> int:
    """Runs the launch's command, records how it ended in the launch's folder, and returns the exit status."""
    # The default cache in /tmp would be lost at a requeue. Each node has a separate folder, so no two hosts share one.
    cache = launch.run.path / "compile_cache" / f"node_{os.environ.get('SLURM_NODEID', 0)}"
    os.environ.setdefault(COMPILE_CACHE, str(cache))
    with forgiving_output(), ExitStack() as stack:
        try:
            is_first_rank = int(os.environ.get("RANK", 0)) == 0
            if is_first_rank and launch.config().cluster.launcher == "local":
                # Without SLURM, only a lock can show that the job is alive, and no batch script records its outcome.
                stack.enter_context(lock_folder(launch.path))
                if launch.command():  # the outcome of training is in the run's log
                    stack.callback(_record_local_outcome, launch)
            ending = _train(launch, requests, lock_patience_s) if launch.trains else _run_command(launch.command())
        except (UserError, OSError) as error:
            print(f"dinotrain: {without_secrets(str(error))}", file=sys.stderr)
            _record_failure(launch, error)
            return 2
        except Exception as error:
            _record_failure(launch, error)
            raise
        launch.record_ending(ending)
        return 0


def _train(launch: LaunchFolder, requests: StopRequests | None, lock_patience_s: float) -> Ending:
    from dinotrain.train.setup import joined

    def on_stall(stall: Stall) -> None:
        launch.record_failure(FailureKind.STALL, stall.cause, stall.hosts)

    config = launch.config()
    with joined(config, requests, lock_patience_s, on_stall) as job:
        if launch.is_smoke_test:
            from dinotrain.launch.smoke import run_smoke_test

            run_smoke_test(job, config, launch)
            return Ending.FINISHED
        return _ending_after(job.run(config))


def _ending_after(stop_signal: signal.Signals | None) -> Ending:
    if stop_signal is None:
        return Ending.FINISHED
    if stop_signal == signal.SIGINT:
        return Ending.INTERRUPTED
    if stop_signal in TIME_LIMITS:
        return Ending.TIME_LIMIT
    return Ending.TERMINATED


def _run_command(command: list[str]) -> Ending:
    """Runs a command other than `train`.

    Such a command has nothing to save, so a signal simply ends it. That counts as a crash, which limits its requeues.
    """
    module, *arguments = command
    for number in handled_signals():
        if number != signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    def give_up(*unused: object) -> None:
        raise UserError("this job cannot resume, and the time limit is near; launch it with more cluster.hours")

    if arguments[0] not in RESUMABLE:
        signal.signal(TIME_LIMIT, give_up)
    importlib.import_module(module).run_command(arguments)
    return Ending.FINISHED


def _record_failure(launch: LaunchFolder, error: Exception) -> None:
    """Tells `requeue.py` whether another attempt may help, and which hosts to avoid."""
    from dinotrain.data.errors import MissingData
    from dinotrain.data.loader_failures import LoaderFailure

    with suppress(OSError):  # a full disk may be the cause of the failure
        if isinstance(error, LoaderFailure):
            launch.record_failure(FailureKind.STALL, str(error), error.hosts)
        elif isinstance(error, DataOutage) or (isinstance(error, MissingData) and launch.trains):
            # The data was there when the job was submitted, so it may well come back.
            launch.record_failure(FailureKind.STALL, str(error), [])
        elif isinstance(error, UserError) or is_out_of_space(error):
            launch.record_ending(Ending.REFUSED)  # this comes first, because its empty file fits on a full disk
            launch.record_failure(FailureKind.REFUSAL, str(error), [host_name()])
        else:
            one_line = " ".join(f"{type(error).__name__}: {error}".split())
            launch.record_failure(FailureKind.ERROR, one_line[:_MAX_ERROR_LENGTH], [host_name()])


def _record_local_outcome(launch: LaunchFolder) -> None:
    failures: list[FailureCause] = []
    for kind in FailureKind:
        failures += launch.failures(kind).values()
    with suppress(OSError):
        if failures:
            append_event(launch.events, f"error: {failures[0].cause}", Kind.ERROR)
            launch.record_job(None, "failed")
        else:
            launch.record_job(None, "finished" if launch.ending() == Ending.FINISHED else "stopped")


if __name__ == "__main__":
    sys.exit(run_rank(LaunchFolder(Path(sys.argv[1]))))
