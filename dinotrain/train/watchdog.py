"""Ends a job whose collectives have stopped, and names the ranks that the others wait for.

The ranks compare notes through files, because the process that hosts their store may be the one that hangs.
"""

import faulthandler
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dinotrain.distributed import World, collectives_begun, flight_record
from dinotrain.runs.files import write_text

_POLLS_PER_TIMEOUT = 20
_SECONDS_TO_REPORT = 30
_MAX_NAMED = 8


@contextmanager
def watching(folder: Path, world: World, timeout_s: float) -> Iterator[None]:
    """`folder` gets a report and a flight record from each rank that stalls."""
    _report_path(folder, world.rank).unlink(missing_ok=True)
    done = threading.Event()
    if world.size > 1:
        threading.Thread(target=_watch, args=(folder, world, timeout_s, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if world.size > 1:
            faulthandler.cancel_dump_traceback_later()


def _watch(folder: Path, world: World, timeout_s: float, done: threading.Event) -> None:
    # Polls are counted, not seconds, so that a job which SLURM suspends is not taken for a hung one.
    count, quiet_polls = -1, 0
    while not done.wait(timeout_s / _POLLS_PER_TIMEOUT):
        if (now := collectives_begun()) != count:
            if quiet_polls >= _POLLS_PER_TIMEOUT // 2:
                faulthandler.cancel_dump_traceback_later()
                _report_path(folder, world.rank).unlink(missing_ok=True)
            count, quiet_polls = now, 0
            continue
        quiet_polls += 1
        if quiet_polls == _POLLS_PER_TIMEOUT // 2:  # early, so that every report is there when the first rank gives up
            # This ends the process even if the file system is what hangs.
            faulthandler.dump_traceback_later(timeout_s + _SECONDS_TO_REPORT, exit=True, file=sys.__stderr__ or 2)
            with suppress(OSError):
                _write_report(folder, world.rank, count)
        elif quiet_polls == _POLLS_PER_TIMEOUT:
            cause = culprits(folder, world.size)
            line = f"dinotrain: no collective for {timeout_s:g} s (health.timeout_s): {cause}. See {folder}"
            print(line, file=sys.stderr, flush=True)
            os._exit(1)  # the main thread is stuck, so it cannot raise


def _write_report(folder: Path, rank: int, collectives: int) -> None:
    stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    folder.mkdir(exist_ok=True)
    report = {"host": host, "collectives": collectives, "stack": "".join(stack).splitlines()}
    write_text(_report_path(folder, rank), json.dumps(report, indent=1))
    (folder / f"flight_{rank}").write_bytes(flight_record())


def culprits(folder: Path, ranks: int) -> str:
    """All ranks begin the same collectives in the same order, so those who have begun fewest wait for nobody."""
    reports = {}
    for rank in range(ranks):
        with suppress(OSError):
            reports[rank] = json.loads(_report_path(folder, rank).read_bytes())
    if silent := [f"rank {rank}" for rank in range(ranks) if rank not in reports]:
        return f"no answer from {_listed(silent)}"
    fewest = min(report["collectives"] for report in reports.values())
    behind = [f"rank {rank} on {report['host']}" for rank, report in reports.items() if report["collectives"] == fewest]
    if len(behind) == ranks:
        return "no rank is behind the others, so suspect the storage, the network or a GPU"
    return f"the others wait for {_listed(behind)}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else "")


def _report_path(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank}.json"
