"""A multiprocessing context that forks again if a child deadlocks before it has started.

A child inherits every lock that another thread held during the fork, and nothing will release those. Before Python
3.11.10 this includes the lock on the interpreter's list of threads, which gloo's threads take without the GIL. The
child then hangs inside `os.fork`, before any hook of ours could renew the lock, so only the parent can help.
"""

from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from multiprocessing.popen_fork import Popen
from typing import Any

START_TIMEOUTS_S = (5, 15, 60)  # one for each attempt; they grow in case the machine is only slow


class _RetryingProcess(ForkProcess):
    _parent_end: Connection
    _child_end: Connection

    def __init__(self, siblings: list[Popen], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._siblings = siblings

    def _Popen(self, process: ForkProcess) -> Popen:  # type: ignore[override]
        """`start` calls this to fork."""
        for timeout_s in START_TIMEOUTS_S:
            self._parent_end, self._child_end = Pipe()
            with self._parent_end, self._child_end:
                child = Popen(process)
                if self._parent_end.poll(timeout_s):
                    self._parent_end.recv()
                    self._parent_end.send("go")
                    self._siblings.append(child)
                    return child
                _kill(child)
        for sibling in self._siblings:  # a half-built DataLoader cannot stop them, and they would hold up the exit
            _kill(sibling)
        raise OSError(f"a worker process did not start in {len(START_TIMEOUTS_S)} attempts; try without workers")

    def run(self) -> None:
        self._parent_end.close()
        with self._child_end:
            self._child_end.send("started")
            self._child_end.recv()  # until this answer the parent may kill us, so we must not lock a shared queue
        super().run()


class RetryingForkContext(ForkContext):
    """Serves one pool of workers. If one of them never starts, the others are killed."""

    def __init__(self) -> None:
        self._started: list[Popen] = []

    def Process(self, **arguments: Any) -> ForkProcess:  # type: ignore[override]
        return _RetryingProcess(self._started, **arguments)


def _kill(child: Popen) -> None:
    child.kill()
    child.wait()
