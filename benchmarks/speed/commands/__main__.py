"""Times each command, public function and data source beside the plainest program that does the same job.

examples:
  python -m benchmarks.speed.commands
  python -m benchmarks.speed.commands pack 'export*' --repeats 3
  python -m benchmarks.speed.commands --code ../older-checkout --out before.json
  python -m benchmarks.speed.commands --out benchmarks/results/cpu-commands.json
"""

import argparse
import json
import shlex
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.speed.commands.case import Case
from benchmarks.speed.commands.table import format_table
from benchmarks.speed.commands.timing import CaseFailed, Timer

BENCHMARKS = Path(__file__).resolve().parents[2]


def parse() -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed.commands", description=__doc__, formatter_class=formatter
    )
    parser.add_argument("names", nargs="*", metavar="CASE", help="names or patterns; default: every case")
    parser.add_argument("--list", action="store_true", help="name the cases, and stop")
    parser.add_argument("--code", type=Path, default=BENCHMARKS.parent, help="the checkout whose dinotrain is timed")
    parser.add_argument("--repeats", type=int, default=1, help="rounds; the lowest figures count")
    parser.add_argument("--out", type=Path, default=Path("bench-commands.json"), help="written after each case")
    options = parser.parse_intermixed_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not (options.code / "dinotrain/__init__.py").is_file():
        parser.error(f"--code {options.code} is not a checkout of dinotrain")
    return options


def link_packages(folder: Path, code: Path) -> Path:
    """A folder for the search path. Another checkout has a `benchmarks` of its own, which must not be the one found."""
    folder.mkdir()
    (folder / "dinotrain").symlink_to(code.resolve() / "dinotrain")
    (folder / "benchmarks").symlink_to(BENCHMARKS)
    return folder


def chosen_cases(patterns: list[str]) -> list[Case]:
    from benchmarks.speed.commands import cli, functions, sources

    cases = [*cli.CASES, *functions.CASES, *sources.CASES]
    for pattern in patterns:
        if not any(fnmatch(case.name, pattern) for case in cases):
            sys.exit(f"benchmarks: no case is named {pattern}; --list names them")
    return [case for case in cases if any(fnmatch(case.name, pattern) for pattern in patterns or ["*"])]


def run(options: argparse.Namespace, scratch: Path) -> bool:
    """Time the chosen cases, and return whether all of them ran."""
    search_path = link_packages(scratch / "packages", options.code)
    sys.path.insert(0, str(search_path))  # the timed code also makes the inputs, so nothing imports it before this
    cases = chosen_cases(options.names)
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return True
    from benchmarks.support.machine import describe

    results: dict[str, dict[str, Any]] = {}
    command = shlex.join(["python", "-m", "benchmarks.speed.commands", *sys.argv[1:]])
    report: dict[str, Any] = describe() | {"command": command, "cases": results}
    timer = Timer(scratch, search_path)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(cases, start=1):
        print(f"case {number} of {len(cases)}: {case.name}", file=sys.stderr, flush=True)
        result: dict[str, Any] = {"peer": case.peer, "unit": case.unit}
        try:
            result["rows"] = timer.measure(case, options.repeats)
        except CaseFailed as error:
            result["error"] = str(error)
        results[case.name] = result
        options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{report['cores']} cores of {report['processor']}, torch {report['versions']['torch']}; ours / plain")
    print(format_table(results), f"written to {options.out}", sep="\n")
    return not any("error" in result for result in results.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_folder:
        sys.exit(0 if run(parse(), Path(scratch_folder)) else 1)
