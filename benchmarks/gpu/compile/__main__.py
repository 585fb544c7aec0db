"""Compiles the CUDA step for H100 and A100 without a GPU, and holds each case's operator trace to its budget."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.gpu.compile.cases import CASES, problems
from benchmarks.gpu.compile.cost_model import DIAGNOSTICS
from benchmarks.support.machine import describe
from benchmarks.support.table import format_table

_MAX_PROCESSES = 8  # Each takes about 2 GB.
_NOTE = "Launches, bytes and memory are counted, and times are modelled. Nothing here ran on a GPU."


def report(name: str, trace: dict[str, Any], with_kernels: bool) -> str:
    if "error" in trace:
        return f"{name}: it could not be compiled"
    rows = trace["kernels" if with_kernels else "parts"] | {"total": trace}
    if DIAGNOSTICS in trace:
        rows["diagnostics, on logged steps"] = trace[DIAGNOSTICS]
    return (
        f"{name}, for {trace['gpu']}: {trace['cubins']} cubins with up to {trace['most_registers']} registers, "
        f"{trace['graphs']} graphs\n{format_table(rows)}\n"
    )


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-compile ARGS=", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"names or globs out of: {', '.join(CASES)}")
    parser.add_argument("--kernels", action="store_true", help="a row for each kernel, and not for each part")
    parser.add_argument("--out", type=Path, default=Path("gpu-compile.json"))
    options = parser.parse_args()
    for pattern in options.patterns:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case is named {pattern}; --help lists them")
    return options


def main() -> int:
    options = _parse_options()
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in options.patterns)]
    traces = {}
    all_problems = []
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)) as pool:
        for name, trace in zip(names, pool.map(lambda name: CASES[name].run(), names), strict=True):
            print(report(name, trace, options.kernels), flush=True)
            all_problems += [f"{name}: {problem}" for problem in problems(name, trace)]
            if not options.kernels:
                trace.pop("kernels", None)
            traces[name] = trace

    machine = describe()
    results = {
        "date": machine["date"],
        "versions": machine["versions"],
        "note": _NOTE,
        "cases": traces,
        "problems": all_problems,
    }
    options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(*all_problems, f"{len(all_problems)} problems; the report is {options.out}. {_NOTE}", sep="\n")
    return 1 if all_problems else 0


if __name__ == "__main__":
    sys.exit(main())
