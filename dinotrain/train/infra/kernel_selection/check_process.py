"""Runs the start-up check in a child process, so that a crash or a hang only rules out the fast path being checked."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing import Pipe

from dinotrain.train.infra.kernel_selection.messages import TIMED_OUT, CheckRequest, CheckResult, Stage
from dinotrain.utils.signals import stop_signals_blocked

TOTAL_S = 120  # for all checks together, not counting compilation
STAGE_S = 30  # for one stage that does not compile
# The share of health.timeout_s for a stage that compiles. The first training step compiles the chosen paths again
# between two collectives, and must finish before the watchdog ends the run.
COMPILATION_SHARE = 2 / 3
_POLL_S = 0.1  # To the watchdog, one long wait would look like a stall.
_OUTSIDE_CAUSES = re.compile("SIGKILL|out of memory|busy or unavailable")  # failures that need not be the path's fault


class CheckProcess:
    """Starts the child when it is first needed, and again after each failure."""

    def __init__(self, watchdog_timeout_s: float) -> None:
        self._compilation_s = COMPILATION_SHARE * watchdog_timeout_s
        self._is_cancelled = threading.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._seconds_left: float = TOTAL_S

    def check(self, request: CheckRequest) -> CheckResult:
        if self._is_cancelled.is_set():
            return CheckResult("the start-up check was cancelled", is_final=False)
        if self._seconds_left <= 0:
            return CheckResult(f"the {TOTAL_S} s for the start-up check were spent", is_final=False)
        if self._child is None:
            self._start()

        stage = Stage(runs_reference=True)
        limit_s = self._seconds_left  # Importing PyTorch may take long.
        try:
            self._connection.send(request)
            while self._wait_for_message(stage, limit_s):
                message = self._connection.recv()
                if isinstance(message, CheckResult):
                    if message.fault:
                        self.close()  # A wrong kernel may have written anywhere in the child's memory.
                    return message
                stage = message
                limit_s = self._compilation_s if stage.compiles else min(STAGE_S, self._seconds_left)
            failure = f"{TIMED_OUT} {limit_s:.0f} s"
            is_final = False  # A cold disk or a busy host looks the same as a hang.
        except (EOFError, ConnectionError):
            failure = self._describe_exit()
            is_final = not _OUTSIDE_CAUSES.search(failure)
        self.close()
        if stage.runs_reference:
            return CheckResult(f"the reference {failure}", is_final=False)
        return CheckResult(f"it {failure}", is_final=is_final)

    def cancel(self) -> None:
        """End the running check at once, and refuse later ones. Another thread calls this."""
        self._is_cancelled.set()

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)  # The group includes the compiler's workers.
            with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver lingers.
                self._child.wait(STAGE_S)
            self._connection.close()
            self._output.close()
        self._child = None

    def _start(self) -> None:
        self._connection, child_end = Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with child_end, stop_signals_blocked():
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "dinotrain.train.infra.kernel_selection.child", str(child_end.fileno())],
                stdout=self._output,
                stderr=self._output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # A job runs from a snapshot of the code.
                pass_fds=[child_end.fileno()],
                process_group=0,
            )

    def _wait_for_message(self, stage: Stage, limit_s: float) -> bool:
        """Return whether a message arrived in time. The wait counts toward `TOTAL_S` unless the stage compiles."""
        started = time.monotonic()
        has_message = self._connection.poll(_POLL_S)
        while not has_message and time.monotonic() < started + limit_s and not self._is_cancelled.is_set():
            has_message = self._connection.poll(_POLL_S)
        if not stage.compiles:
            self._seconds_left -= time.monotonic() - started
        return has_message

    def _describe_exit(self) -> str:
        """Name the signal that ended the child, or else quote its last line of output."""
        assert self._child
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._child.wait(STAGE_S)
            if status < 0:
                return f"crashed with {signal.Signals(-status).name}"
        self._output.seek(0)
        lines = self._output.read().strip().splitlines()
        last_line = lines[-1] if lines else ""
        return f"failed: {last_line[:300]}"
