"""Everything that needs a GPU, in under 8 minutes on one H100. It goes on past a failure and writes one JSON file."""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.images import write_generated_jpegs
from benchmarks.machine import describe
from benchmarks.request import ROOT, Request, run_python
from benchmarks.table import format_table

TOTAL_SECONDS = 460
TESTS_SHARE = 0.4  # of the time; tests run side by side, and measurements one at a time
TEST_PROCESSES = 6
# The tests check these kernels. First contact would compile a block for each, which this time does not allow.
_TUNED = "compute.first_contact=false", "compute.kernels=[norm,gelu,rope,float8,adamw]"
MEASUREMENTS = {
    "dinov3_vitl16": Request(["recipe=dinov3_vitl16", *_TUNED]),
    "dinov3_vitl16_plain": Request(["recipe=dinov3_vitl16"], steps=15).plain(),
    "dinov3_7b_one_rank_of_256": Request(["recipe=dinov3_7b", *_TUNED], warmup=3, steps=8, pretend_ranks=256),
    "ibot_vits16": Request(["recipe=ibot_vits16", *_TUNED]),
    "ibot_vits16_plain": Request(["recipe=ibot_vits16"], steps=15).plain(),
}
ON_REQUEST = {"dinov3_vitl16_first_contact": Request(["recipe=dinov3_vitl16"])}  # needs more --seconds


@functools.cache
def _listing(*selection: str) -> str:
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *selection]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def collect_tests(selection: list[str]) -> list[str]:
    return [line for line in _listing(*selection).splitlines() if line.startswith("tests/") and "::" in line]


def uncollected(selection: list[str]) -> list[str]:
    """The files that may hold GPU tests and fail to import, each with the reason."""
    failures = re.findall(r"ERROR collecting (\S+) .*?^E +([^\n]*)", _listing(*selection), re.DOTALL | re.MULTILINE)
    return [
        f"{file} was not checked: {reason}"
        for file, reason in failures
        if re.search(r"mark\.gpu|def test\w+\([^)]*\bdevice\b", (ROOT / file).read_text())
    ]


def run_tests(tests: list[str], log: Path, seconds: float) -> dict[str, dict[str, Any]]:
    """Each test's outcome. An unfinished one was cut off by the clock or by a crash."""
    arguments = ["-m", "pytest", "-p", "benchmarks.outcomes", *(str(ROOT / test) for test in tests)]
    log.touch()
    error = run_python(arguments, seconds, environment={"DINOTRAIN_OUTCOMES": str(log)})
    results = {test: {"outcome": "unfinished", "detail": error} for test in tests}
    for line in log.read_text().splitlines():
        results |= json.loads(line)
    return results


def check(tests: list[str], measurements: dict[str, Request], scratch: Path, seconds: float) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    demos = [test for test in tests if "test_demo" in test]  # they share their runs, so they share a process
    others = [test for test in tests if test not in demos]
    groups = [group for group in (demos, *(others[first::TEST_PROCESSES] for first in range(TEST_PROCESSES))) if group]
    results: dict[str, Any] = {"tests": {}, "measurements": {}}
    with ThreadPoolExecutor(len(groups) + len(measurements) + 1) as pool:
        limit = TESTS_SHARE * seconds
        running = [
            pool.submit(run_tests, group, scratch / f"{number}.jsonl", limit) for number, group in enumerate(groups)
        ]
        for request in measurements.values():
            settings = request.config().compute
            if settings.compile is not False and settings.first_contact is False:
                # Two blocks fill the compiler's cache for any depth, in little memory.
                shallow = [*request.words, "model.depth=2", "data.workers=0"]
                pool.submit(replace(request, words=shallow, warmup=1, steps=1).run_apart, limit)
        for finished in running:
            results["tests"] |= finished.result()
    for name, request in measurements.items():
        results["measurements"][name] = request.run_apart(max(deadline - time.monotonic(), 0))
    return results


def targets(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    """The figures that the project aims at on an H100, as far as they were measured."""
    vitl, vitl_plain, large, ibot, ibot_plain = (rows.get(name, {}) for name in MEASUREMENTS)

    def ratio(top: dict[str, Any], bottom: dict[str, Any], key: str) -> float | None:
        return top[key] / bottom[key] if key in top and key in bottom else None

    figures = {
        "dinov3_vitl16 images/s (aim: 320 or more)": vitl.get("images_per_s"),
        "dinov3_vitl16 speed over plain (aim: 2 or more)": ratio(vitl, vitl_plain, "images_per_s"),
        "dinov3_7b s/step without communication (aim: 0.80 or less)": large.get("step_s"),
        "dinov3_7b s/step of that in stand-in collectives": large.get("stand_in_s"),
        "dinov3_7b peak MiB (aim: under 73,728)": large.get("peak_memory_mib"),
        "ibot_vits16 speed over plain (aim: 2 or more)": ratio(ibot, ibot_plain, "images_per_s"),
        "ibot_vits16 memory over plain (aim: 0.33 or less)": ratio(ibot, ibot_plain, "peak_memory_mib"),
    }
    return {name: round(figure, 3) for name, figure in figures.items() if figure is not None}


def problems(results: dict[str, Any]) -> list[str]:
    outcomes = {test: result["outcome"] for test, result in results["tests"].items()}
    found = [f"{test}: {outcome}" for test, outcome in outcomes.items() if outcome not in ("passed", "skipped")]
    return found + [
        f"{name}: {result['error']}" for name, result in results["measurements"].items() if "error" in result
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--data", help="a folder of JPEGs to measure on; generated ones by default")
    parts = ["tests", *MEASUREMENTS]
    parser.add_argument("--only", nargs="+", choices=[*parts, *ON_REQUEST], default=parts)
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="what is unfinished by then is stopped")
    options = parser.parse_args()
    started = time.monotonic()
    report: dict[str, Any] = describe() | {"images": "given JPEGs" if options.data else "generated JPEGs"}
    if report["card"] is None:
        report["problems"] = ["PyTorch finds no CUDA device, so nothing was checked"]
    else:
        with tempfile.TemporaryDirectory() as folder:
            data = f"data.path={options.data or write_generated_jpegs(Path(folder) / 'images')}"
            chosen = {name: request for name, request in (MEASUREMENTS | ON_REQUEST).items() if name in options.only}
            chosen = {name: replace(request, words=[*request.words, data]) for name, request in chosen.items()}
            tests = collect_tests(["-m", "gpu"]) if "tests" in options.only else []
            report |= check(tests, chosen, Path(folder), options.seconds - (time.monotonic() - started))
        report |= {"targets": targets(report["measurements"]), "problems": problems(report)}
        if "tests" in options.only:
            report["problems"] += uncollected(["-m", "gpu"])
            if not tests:
                report["problems"].append("pytest collected no GPU test; run `pytest -m gpu` to see why")
    options.out.write_text(json.dumps(report | {"seconds": round(time.monotonic() - started)}, indent=1) + "\n")
    for test, result in report.get("tests", {}).items():
        if result["outcome"] == "skipped":
            print(f"{test} was not checked: {result['detail']}")
    print(format_table(report.get("measurements", {})))
    for name, figure in report.get("targets", {}).items():
        print(f"{name}: {figure}")
    print(*report["problems"], f"{len(report['problems'])} problems; the report is {options.out}", sep="\n")
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
