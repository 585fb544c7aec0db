"""Compiles the CUDA step for H100 and A100 with no GPU, prints a ledger for each case, and holds it to its budget."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.gpu.compile.cases import CASES, problems
from benchmarks.gpu.compile.ledger import DIAGNOSTICS
from benchmarks.support.machine import describe
from benchmarks.support.table import format_table

_MOST_PROCESSES = 8  # each takes about 2 GB


def report(name: str, ledger: dict[str, Any], with_kernels: bool) -> str:
    if "error" in ledger:
        return f"{name}: it could not be compiled"
    rows = ledger["kernels" if with_kernels else "parts"] | {"total": ledger}
    if DIAGNOSTICS in ledger:
        rows["diagnostics, on logged steps"] = ledger[DIAGNOSTICS]
    return (
        f"{name}, for {ledger['gpu']}: {ledger['cubins']} cubins with up to {ledger['most_registers']} registers, "
        f"{ledger['graphs']} graphs\n{format_table(rows)}\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-compile ARGS=", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"names or globs out of: {', '.join(CASES)}")
    parser.add_argument("--kernels", action="store_true", help="a row for each kernel, and not for each part")
    parser.add_argument("--out", type=Path, default=Path("gpu-compile.json"))
    options = parser.parse_args()
    for pattern in options.patterns:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case is named {pattern}; --help lists them")
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in options.patterns)]
    cases, found = {}, []
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)) as pool:
        for name, ledger in zip(names, pool.map(lambda name: CASES[name].run(), names), strict=True):
            print(report(name, ledger, options.kernels), flush=True)
            cases[name] = {key: value for key, value in ledger.items() if key != "kernels" or options.kernels}
            found += [f"{name}: {problem}" for problem in problems(name, ledger)]
    about = {key: describe()[key] for key in ("date", "versions")}
    about["note"] = "Launches, bytes and memory are counted, and times are modelled. Nothing here ran on a GPU."
    options.out.write_text(json.dumps(about | {"cases": cases, "problems": found}, indent=1) + "\n")
    print(*found, f"{len(found)} problems; the report is {options.out}. {about['note']}", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
