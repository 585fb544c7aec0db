"""Output that has nowhere to go must not cost any work: Ctrl-C also ends `tee`, and a terminal may be closed."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self.has_lost_its_reader = stream, False

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.has_lost_its_reader = error.errno == errno.EPIPE  # a job that was disowned goes on without a terminal
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_output() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for what the terminal's encoding lacks
    out, err = (cast(TextIO, stream and _Forgiving(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            print(end="", flush=True)


def pipe_is_closed() -> bool:
    return any(getattr(stream, "has_lost_its_reader", False) for stream in (sys.stdout, sys.stderr))
