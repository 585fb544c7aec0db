"""The process in which one side of a case runs. It imports next to nothing, so that it adds no time or memory."""

import os
import pickle
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.commands.case import Call, Workload

Usage = dict[str, float]


def time_process(arguments: Sequence[str]) -> Usage:
    """Linux starts a process's peak memory at its parent's, so the parent must be as small as this one."""
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(arguments[0], list(arguments), os.environ), 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"exit status {os.waitstatus_to_exitcode(status)}")
    return {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mib": usage.ru_maxrss / 1024}


def time_calls(call: Call, warmup: Workload, workloads: Sequence[Workload]) -> list[Usage]:
    """The peak is the process's so far, so the workloads must come in rising size."""
    call(warmup)
    usages = []
    for workload in workloads:
        started = time.perf_counter()
        cpu_before = _cpu_seconds()
        call(workload)
        seconds = time.perf_counter() - started
        cpu_seconds = _cpu_seconds() - cpu_before
        usages.append({"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mib": _peak_mib()})
    return usages


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _peak_mib() -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 1024


if __name__ == "__main__":
    call_file = Path(sys.argv[1])
    result = pickle.loads(call_file.read_bytes())()
    call_file.with_suffix(".result").write_bytes(pickle.dumps(result))
