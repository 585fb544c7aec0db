"""Output to the terminal: a progress bar, and streams that survive when their reader goes."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, TypeVar, cast

Item = TypeVar("Item")


def progress(
    items: Iterable[Item], what: str, unit: str, total: int | None = None, show: bool = True
) -> Iterator[Item]:
    """Yields `items` with a progress bar. In a log file the bar is updated only once a minute."""
    from tqdm import tqdm

    pause_s = 0.2 if sys.stderr.isatty() else 60
    yield from tqdm(items, what, total, unit=unit, delay=pause_s, mininterval=pause_s, maxinterval=60, disable=not show)


class _TolerantStream:
    """Wraps stdout or stderr, and discards the output once its pipe or terminal is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.has_broken_pipe = False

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
            # A broken pipe stops the run. A closed terminal (EIO) does not, so that a disowned job goes on.
            self.has_broken_pipe = error.errno == errno.EPIPE
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_output() -> Iterator[None]:
    """Keeps a failed print from losing unsaved work. Ctrl-C also ends `tee`, and a terminal may be closed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, characters that the terminal's encoding lacks are escaped.
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(_wrap(sys.stdout)), redirect_stderr(_wrap(sys.stderr)):
        try:
            yield
        finally:
            print(end="", flush=True)


def _wrap(stream: TextIO | None) -> TextIO | None:
    """Python sets a standard stream to None if it was closed when the process started."""
    if stream is None:
        return None
    return cast(TextIO, _TolerantStream(stream))


def pipe_is_closed() -> bool:
    """Whether the reader of stdout or stderr has gone."""
    return any(getattr(stream, "has_broken_pipe", False) for stream in (sys.stdout, sys.stderr))
