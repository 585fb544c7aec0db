"""Ends a job whose collectives have stalled, and names the ranks that they wait for.

The ranks compare notes through files, because the process that hosts their store may be the one that hangs.
"""

import faulthandler
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dinotrain.distributed.collectives import collectives_begun
from dinotrain.runs.remote import url_of
from dinotrain.utils.files import write_text
from dinotrain.utils.host import host_name
from dinotrain.utils.stalls import POLLS_PER_TIMEOUT, SECONDS_TO_REPORT, OnStall, Stall, watching_alone
from dinotrain.utils.torch_internals import flight_record

_MAX_NAMED = 8


@contextmanager
def watching(folder: Path, rank: int, hosts: Sequence[str], timeout_s: float, on_stall: OnStall) -> Iterator[None]:
    """`hosts` are by rank. `folder` gets a report and a flight record from each rank that stalls."""
    if len(hosts) == 1:
        with watching_alone(timeout_s, on_stall):
            yield
        return
    done = threading.Event()
    threading.Thread(target=_watch, args=(folder, rank, hosts, timeout_s, on_stall, done), daemon=True).start()
    try:
        _report_path(folder, rank).unlink(missing_ok=True)
        yield
    finally:
        done.set()
        faulthandler.cancel_dump_traceback_later()


def _watch(
    folder: Path, rank: int, hosts: Sequence[str], timeout_s: float, on_stall: OnStall, done: threading.Event
) -> None:
    # Polls are counted, not seconds, so that a job which SLURM suspends is not taken for a hung one.
    count, quiet_polls = -1, 0
    while not done.wait(timeout_s / POLLS_PER_TIMEOUT):
        if (now := collectives_begun()) != count:
            if quiet_polls >= POLLS_PER_TIMEOUT // 2:
                faulthandler.cancel_dump_traceback_later()
                _report_path(folder, rank).unlink(missing_ok=True)
            count, quiet_polls = now, 0
            continue
        quiet_polls += 1
        if quiet_polls == POLLS_PER_TIMEOUT // 2:  # early, so that every report is there when the first rank gives up
            # This ends the process even if the file system is what hangs.
            faulthandler.dump_traceback_later(timeout_s + SECONDS_TO_REPORT, exit=True, file=sys.__stderr__ or 2)
            with suppress(OSError):
                _write_report(folder, rank, count)
        elif quiet_polls == POLLS_PER_TIMEOUT:
            cause, blamed = culprits(folder, hosts)
            cause = f"no collective for {timeout_s:g} s (health.timeout_s): {cause}. See {folder}"
            print(f"dinotrain: {cause}", file=sys.stderr, flush=True)
            with suppress(OSError):
                on_stall(Stall(cause, blamed))
            if rank:  # rank 0 logs it and sends the alert, and the first rank that ends takes the others with it
                time.sleep(timeout_s / POLLS_PER_TIMEOUT + SECONDS_TO_REPORT / 2)
            os._exit(1)  # the main thread is stuck, so it cannot raise


def _write_report(folder: Path, rank: int, collectives: int) -> None:
    stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
    folder.mkdir(parents=True, exist_ok=True)
    report = {"host": host_name(), "collectives": collectives, "stack": "".join(stack).splitlines()}
    write_text(_report_path(folder, rank), json.dumps(report, indent=1))
    (folder / f"flight_{rank}").write_bytes(flight_record())


def culprits(folder: Path, hosts: Sequence[str]) -> Stall:
    """All ranks begin the same collectives in the same order, so those who have begun fewest wait for nobody."""
    if url_of(folder):
        return Stall("the machines share no disk, so compare their stalls/ in DINOTRAIN_CACHE to find the rank", [])
    counts = {}
    for rank in range(len(hosts)):
        with suppress(OSError):
            counts[rank] = json.loads(_report_path(folder, rank).read_bytes())["collectives"]
    how, ranks = "no answer from", [rank for rank in range(len(hosts)) if rank not in counts]
    if not ranks:
        how, ranks = "the others wait for", [rank for rank, count in counts.items() if count == min(counts.values())]
    if len(ranks) == len(hosts):
        return Stall("no rank is behind the others, so suspect the storage, the network or a GPU", [])
    named = _listed([f"rank {rank} on {hosts[rank]}" for rank in ranks])
    return Stall(f"{how} {named}", sorted({hosts[rank] for rank in ranks}))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else "")


def _report_path(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank}.json"
