"""Ends a job whose collectives have stalled, and names the ranks that the others wait for.

The ranks exchange their reports through files, because the process that hosts their store may be the one that hangs.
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
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from dinotrain.distributed.ranks import collectives_begun
from dinotrain.runs.remote import url_of
from dinotrain.utils.files import write_text
from dinotrain.utils.host import host_name
from dinotrain.utils.stalls import POLLS_PER_TIMEOUT, SECONDS_TO_REPORT, OnStall, Stall, stall_watchdog
from dinotrain.utils.torch_internals import flight_record

_MAX_NAMED_RANKS = 8
# A rank reports at half of the timeout, so that every report is there when the first rank gives up.
_POLLS_UNTIL_REPORT = POLLS_PER_TIMEOUT // 2


@contextmanager
def watch_for_stalls(
    folder: Path, rank: int, hosts: Sequence[str], timeout_s: float, on_stall: OnStall
) -> Iterator[None]:
    """End the process if the block begins no collective for `timeout_s`. A single rank only has to keep running.

    `hosts` are by rank. Each rank that stalls writes a report and its flight record into `folder`.
    """
    if len(hosts) == 1:
        with stall_watchdog(timeout_s, on_stall):
            yield
        return
    done = threading.Event()
    watchdog = _Watchdog(folder, rank, hosts, timeout_s, on_stall)
    threading.Thread(target=watchdog.watch, args=(done,), daemon=True).start()
    try:
        _report_path(folder, rank).unlink(missing_ok=True)
        yield
    finally:
        done.set()
        faulthandler.cancel_dump_traceback_later()


@dataclass(frozen=True)
class _Watchdog:
    folder: Path
    rank: int
    hosts: Sequence[str]
    timeout_s: float
    on_stall: OnStall

    def watch(self, done: threading.Event) -> None:
        # This counts polls and not seconds, so that a job that SLURM suspends is not taken for a hung one.
        last_count = -1
        quiet_polls = 0
        while not done.wait(self.timeout_s / POLLS_PER_TIMEOUT):
            count = collectives_begun()
            if count != last_count:
                if quiet_polls >= _POLLS_UNTIL_REPORT:
                    self._withdraw_report()
                last_count = count
                quiet_polls = 0
                continue
            quiet_polls += 1
            if quiet_polls == _POLLS_UNTIL_REPORT:
                self._report(count)
            elif quiet_polls == POLLS_PER_TIMEOUT:
                self._give_up()

    def _report(self, collective_count: int) -> None:
        # This timer ends the process even if the file system is what hangs.
        faulthandler.dump_traceback_later(self.timeout_s + SECONDS_TO_REPORT, exit=True, file=sys.__stderr__ or 2)
        with suppress(OSError):
            main_frame = sys._current_frames()[threading.main_thread().ident or 0]
            stack = "".join(traceback.format_stack(main_frame)).splitlines()
            report = {"host": host_name(), "collectives": collective_count, "stack": stack}
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(_report_path(self.folder, self.rank), json.dumps(report, indent=1))
            (self.folder / f"flight_{self.rank}").write_bytes(flight_record())

    def _withdraw_report(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        _report_path(self.folder, self.rank).unlink(missing_ok=True)

    def _give_up(self) -> NoReturn:
        stall = diagnose_stall(self.folder, self.hosts)
        cause = f"no collective for {self.timeout_s:g} s (health.timeout_s): {stall.cause}. See {self.folder}"
        print(f"dinotrain: {cause}", file=sys.stderr, flush=True)
        with suppress(OSError):
            self.on_stall(Stall(cause, stall.hosts))
        # The first rank to end takes the others with it, so rank 0 gets time to log the stall and send the alert.
        if self.rank != 0:
            time.sleep(self.timeout_s / POLLS_PER_TIMEOUT + SECONDS_TO_REPORT / 2)
        os._exit(1)  # the main thread is stuck, so it cannot raise


def diagnose_stall(folder: Path, hosts: Sequence[str]) -> Stall:
    """Find the ranks to blame, from the reports in `folder`.

    All ranks begin the same collectives in the same order, so the ranks that have begun the fewest wait for nobody.
    """
    if url_of(folder):
        return Stall("the machines share no disk, so compare their stalls/ in DINOTRAIN_CACHE to find the rank", [])
    counts = _read_collective_counts(folder, len(hosts))
    silent = [rank for rank in range(len(hosts)) if rank not in counts]
    if silent:
        blamed = silent
        symptom = "no answer from"
    else:
        fewest = min(counts.values())
        blamed = [rank for rank, count in counts.items() if count == fewest]
        symptom = "the others wait for"
    if len(blamed) == len(hosts):
        return Stall("no rank is behind the others, so suspect the storage, the network or a GPU", [])
    return Stall(f"{symptom} {_name_ranks(blamed, hosts)}", sorted({hosts[rank] for rank in blamed}))


def _read_collective_counts(folder: Path, rank_count: int) -> dict[int, int]:
    counts = {}
    for rank in range(rank_count):
        with suppress(OSError):
            counts[rank] = json.loads(_report_path(folder, rank).read_bytes())["collectives"]
    return counts


def _name_ranks(ranks: list[int], hosts: Sequence[str]) -> str:
    text = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:_MAX_NAMED_RANKS])
    if len(ranks) > _MAX_NAMED_RANKS:
        text += f" and {len(ranks) - _MAX_NAMED_RANKS} more"
    return text


def _report_path(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank}.json"
