"""Keeps the child process, and the clock. A crash or a hang there only rules out the path that was on trial."""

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

from dinotrain.train.infra.kernel_selection.messages import Outcome, Question, Stage
from dinotrain.utils.signals import deaf_children

TOTAL_S, STAGE_S = 120, 30  # beside compilation
# Of health.timeout_s. The first step compiles the chosen paths between two collectives, where the watchdog counts.
COMPILATION_SHARE = 2 / 3
TIMED_OUT = "gave no answer in"
_POLL_S = 0.1  # to the watchdog, one long wait would look like a stall


class Referee:
    def __init__(self, timeout_s: float) -> None:
        """`timeout_s` is the watchdog's."""
        self._compilation_s = COMPILATION_SHARE * timeout_s
        self._is_cancelled = threading.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._seconds_left: float = TOTAL_S

    def ask(self, question: Question) -> Outcome:
        if self._is_cancelled.is_set():
            return Outcome("the trials were cancelled", is_final=False)
        if self._seconds_left <= 0:
            return Outcome(f"the {TOTAL_S} s for trials were spent", is_final=False)
        if self._child is None:
            self._start()
        stage, limit = Stage(runs_reference=True), self._seconds_left  # importing PyTorch may take long
        try:
            self._connection.send(question)
            while self._has_news(stage, limit):
                if isinstance(stage := self._connection.recv(), Outcome):
                    if stage.fault:
                        self.close()  # a wrong kernel may have written anywhere
                    return stage
                limit = self._compilation_s if stage.compiles else min(STAGE_S, self._seconds_left)
            is_own = False  # a cold disk or a busy host looks the same as a hang
            fault = f"{TIMED_OUT} {limit:.0f} s"
        except (EOFError, ConnectionError):
            fault = self._last_words()
            is_own = not re.search("SIGKILL|out of memory|busy or unavailable", fault)
        self.close()
        return Outcome(
            f"{'the reference' if stage.runs_reference else 'it'} {fault}", is_final=is_own and not stage.runs_reference
        )

    def cancel(self) -> None:
        """From another thread. The open question ends at once, and no other is asked."""
        self._is_cancelled.set()

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)  # the compiler's workers too
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver lingers
                self._child.wait(STAGE_S)
            self._connection.close()
            self._output.close()
        self._child = None

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with theirs, deaf_children():
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "dinotrain.train.infra.kernel_selection.child", str(theirs.fileno())],
                stdout=self._output,
                stderr=self._output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # a job runs from a snapshot of the code
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def _has_news(self, stage: Stage, limit: float) -> bool:
        started = time.monotonic()
        while not (answered := self._connection.poll(_POLL_S)) and time.monotonic() < started + limit:
            if self._is_cancelled.is_set():
                break
        self._seconds_left -= 0 if stage.compiles else time.monotonic() - started
        return answered

    def _last_words(self) -> str:
        assert self._child
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (status := self._child.wait(STAGE_S)) < 0:
                return f"crashed with {signal.Signals(-status).name}"
        self._output.seek(0)
        return "failed: " + "".join(self._output.read().strip().splitlines()[-1:])[:300]
