"""Keeps two live jobs out of one folder, with a lock where the storage has locks, and otherwise with a lease.

The lock is a POSIX lock. It is released when its process ends, however that happens. Unlike `flock`, it is not
inherited by loader workers, which may outlive their rank.

A lease is a file that its job keeps rewriting. It is used in buckets and on file systems without locks. A new job
watches the file: if the file changes, its job is alive, and if it stays the same for long, its job has died. No clocks
need to agree.
"""

import errno
import fcntl
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from dinotrain.errors import UserError
from dinotrain.utils.cache import cache_folder
from dinotrain.utils.files import write_text
from dinotrain.utils.storage import Store

LOCK_FILE = ".claim"  # running jobs of earlier releases lock this name too
RENEW_S = 5.0  # how often a job rewrites its lease
EXPIRY_S = 45.0  # how long a lease lasts without being rewritten
_LEASE_FOLDER = ".leases"
_HELD_BY_ANOTHER = (errno.EACCES, errno.EAGAIN)


@contextmanager
def lock_folder(folder: Path, patience_s: float = 0, key: str = "run.dir") -> Iterator[bool]:
    """Locks a folder for this process. Yields False if the file system has no locks, as on Lustre with `noflock`.

    If another process holds the lock, this waits for `patience_s` and then raises an error that names the setting
    `key`. Waiting helps on NFS, which takes a while to release the lock of a dead node.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_FILE).open("a+", errors="replace") as file:
        try:
            is_locked = _acquire_lock(file, patience_s)
        except TimeoutError:
            file.seek(0)
            raise UserError(f"{key}={folder} is in use by {file.read() or 'another job'}; end that first") from None
        file.truncate(0)
        file.write(_describe_this_process())
        file.flush()
        yield is_locked


def lock_holder(folder: Path) -> str | None:
    """Describes the process that has locked the folder, if any. This takes no lock, so it cannot disturb a job."""
    if not (folder / LOCK_FILE).exists():
        return None
    with (folder / LOCK_FILE).open(errors="replace") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            if error.errno in _HELD_BY_ANOTHER:
                return file.read() or "another job"
    return None


def _acquire_lock(file: IO[str], patience_s: float) -> bool:
    """Returns False if the file system has no locks. Raises TimeoutError if another process keeps the lock."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _HELD_BY_ANOTHER:
                return False
        else:
            return True
        if time.monotonic() >= deadline:
            raise TimeoutError
        time.sleep(1)


def _describe_this_process() -> str:
    description = f"process {os.getpid()} on {socket.gethostname()}"
    if "SLURM_JOB_ID" in os.environ:
        description += f" (SLURM job {os.environ['SLURM_JOB_ID']})"
    return description


def name_for_disk(copy: Path) -> str:
    """The lease name of all jobs that use this working copy on this machine.

    Call this only while holding the copy's lock, which proves that the last job with this name has ended.
    """
    file = cache_folder("locks", str(copy)) / "lease"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, secrets.token_hex(8))
    return f"{socket.gethostname()}-{file.read_text()}"


@contextmanager
def lease(run: Store, show: Callable[[str], None], name: str | None = None, patience_s: float = 0) -> Iterator[None]:
    """Holds the lease of a run within the block. An earlier lease with the same `name` is replaced without waiting.

    For `patience_s` this waits even for a live job, because after a requeue that may be this job's previous attempt.
    """
    name = name or secrets.token_hex(8)
    leases = run.within(_LEASE_FOLDER)
    if not leases.is_remote:
        Path(leases.root).mkdir(exist_ok=True)
    deadline = time.monotonic() + patience_s
    while True:
        _wait_for_other_jobs(run, leases, name, deadline, show)
        _renew_lease(leases, name)
        if not _other_leases(leases, name):
            break
        # Two jobs have arrived at once. Both withdraw, and try again after random pauses.
        leases.remove([name])
        time.sleep(random.SystemRandom().uniform(0, RENEW_S))
    ended = threading.Event()
    renewer = threading.Thread(target=_renew_until, args=(leases, name, ended), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join(RENEW_S)  # during an outage the lease cannot be removed, and expires instead


def _wait_for_other_jobs(run: Store, leases: Store, name: str, deadline: float, show: Callable[[str], None]) -> None:
    """Returns when all other leases are gone. Raises an error if another job is alive after the deadline."""
    others = _other_leases(leases, name)
    if others:
        show(f"waiting about {EXPIRY_S:g} s to see whether the last job in {run.root} is still running")
    while live_job := _watch_leases(leases, others):
        if time.monotonic() >= deadline:
            raise UserError(f"run.dir={run.root} is in use by {live_job}; end that first")
        others = _other_leases(leases, name)


def _renew_until(leases: Store, name: str, ended: threading.Event) -> None:
    while not ended.wait(RENEW_S):
        with suppress(OSError):
            _renew_lease(leases, name)
    with suppress(OSError):
        leases.remove([name])


def _renew_lease(leases: Store, name: str) -> None:
    """The first line describes the job, and the random second line makes the file change."""
    leases.write(name, f"{_describe_this_process()}\n{secrets.token_hex(8)}".encode())


def _other_leases(leases: Store, our_name: str) -> dict[str, bytes]:
    """The contents of the other jobs' leases, by name."""
    names = leases.listing() if leases.is_remote else [path.name for path in Path(leases.root).glob("[!.]*")]
    contents = {}
    for name in set(names) - {our_name}:
        with suppress(FileNotFoundError):
            contents[name] = leases.read_all(name)
    return contents


def _watch_leases(leases: Store, contents: dict[str, bytes]) -> str | None:
    """Describes the first job that renews one of these leases. If none does in time, the leases are removed."""
    watched = dict(contents)
    pause_s = RENEW_S / 5
    # Only the pauses count towards the expiry. While the storage is slow to answer, no job can renew its lease.
    waited_s = 0.0
    while watched and waited_s < EXPIRY_S:
        time.sleep(pause_s)
        waited_s += pause_s
        for name, earlier in list(watched.items()):
            try:
                current = leases.read_all(name)
            except FileNotFoundError:
                del watched[name]
                continue
            if current != earlier:
                return earlier.decode(errors="replace").partition("\n")[0] or "another job"
    leases.remove(list(watched))
    return None
