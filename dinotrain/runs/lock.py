"""Keeps two live jobs out of one run folder. The claim is a POSIX lock: it dies with its process, however that ends,
and unlike `flock` it is not handed down to loader workers, which may outlive their rank."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dinotrain.errors import UserError

CLAIM = ".claim"


@contextmanager
def claim(folder: Path, patience_s: float = 0, key: str = "run.dir") -> Iterator[bool]:
    """Yields whether the file system has locks.

    `patience_s` is for NFS, which frees a dead node's lock only when its lease runs out.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / CLAIM).open("a+", errors="replace") as file:
        deadline = time.monotonic() + patience_s
        while (locked := _try_lock(file)) is False:
            if time.monotonic() >= deadline:
                file.seek(0)
                raise UserError(f"{key}={folder} is in use by {file.read() or 'another job'}; end that first")
            time.sleep(1)
        file.truncate(0)
        file.write(this_job())
        file.flush()
        yield bool(locked)


def this_job() -> str:
    job = f" (SLURM job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} on {socket.gethostname()}{job}"


def holder(folder: Path) -> str | None:
    """Who has the folder now. It only asks, so it is safe beside a job that is starting."""
    if not (folder / CLAIM).exists():
        return None
    with (folder / CLAIM).open(errors="replace") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return (file.read() or "another job") if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return None


def _try_lock(file: IO[str]) -> bool | None:
    """None where the file system cannot lock, as Lustre mounted with `noflock`."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True
