"""Keeps two live jobs out of one run where there are no locks: at a URL, and on some file systems.

A job has a file there, which it keeps rewriting. A newcomer watches that file, so no clocks need to agree: if it
changes the job is alive, and if it stays the same for long the job has died.
"""

import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.runs.lock import this_job
from dinotrain.utils.files import write_text
from dinotrain.utils.storage import Store, cache_folder

RENEW_S, EXPIRY_S = 5.0, 45.0
_FOLDER = ".leases"


def name_for_disk(copy: Path) -> str:
    """For a job that holds the lock of this working copy, which proves that the last job with the name has ended."""
    file = cache_folder("locks", str(copy)) / "lease"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, secrets.token_hex(8))
    return f"{socket.gethostname()}-{file.read_text()}"


@contextmanager
def lease(run: Store, show: Callable[[str], None], name: str | None = None, patience_s: float = 0) -> Iterator[None]:
    """A job does not wait for an earlier lease of its own `name`.

    For `patience_s` it waits even for a live job, which after a requeue may be its own last attempt.
    """
    name = name or secrets.token_hex(8)
    leases = run.within(_FOLDER)
    if not leases.is_remote:
        Path(leases.root).mkdir(exist_ok=True)
    patient_until = time.monotonic() + patience_s
    while True:
        if seen := _others(leases, name):
            show(f"waiting about {EXPIRY_S:g} s to see whether the last job in {run.root} is still running")
        while holder := _live_holder(leases, seen):
            if time.monotonic() >= patient_until:
                raise UserError(f"run.dir={run.root} is in use by {holder}; end that first")
            seen = _others(leases, name)
        _renew(leases, name)
        if not _others(leases, name):
            break
        leases.remove([name])  # two jobs have come at once
        time.sleep(random.SystemRandom().uniform(0, RENEW_S))
    ended = threading.Event()
    thread = threading.Thread(target=_hold, args=(leases, name, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(RENEW_S)  # if the storage is away, the lease runs out by itself


def _hold(leases: Store, name: str, ended: threading.Event) -> None:
    while not ended.wait(RENEW_S):
        with suppress(OSError):
            _renew(leases, name)
    with suppress(OSError):
        leases.remove([name])


def _renew(leases: Store, name: str) -> None:
    leases.write(name, f"{this_job()}\n{secrets.token_hex(8)}".encode())


def _others(leases: Store, own: str) -> dict[str, bytes]:
    """The other jobs' leases, by name."""
    names = leases.listing() if leases.is_remote else [path.name for path in Path(leases.root).glob("[!.]*")]
    found = {}
    for name in set(names) - {own}:
        with suppress(FileNotFoundError):
            found[name] = leases.read_all(name)
    return found


def _live_holder(leases: Store, seen: dict[str, bytes]) -> str | None:
    """The first job to renew one of these leases. Otherwise it removes those that have run out.

    Only the pauses count towards that. While the storage is slow to answer, their jobs cannot renew them either.
    """
    pause_s, waited_s = RENEW_S / 5, 0.0
    while seen and waited_s < EXPIRY_S:
        time.sleep(pause_s)
        waited_s += pause_s
        for name, before in list(seen.items()):
            try:
                now = leases.read_all(name)
            except FileNotFoundError:
                del seen[name]
                continue
            if now != before:
                return before.decode(errors="replace").partition("\n")[0] or "another job"
    leases.remove(list(seen))
    return None
