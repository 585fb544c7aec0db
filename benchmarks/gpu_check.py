"""Everything that needs a GPU, in under 8 minutes on one H100. It goes on past a failure and writes one JSON file."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.images import write_generated_jpegs
from benchmarks.machine import describe
from benchmarks.request import ROOT, Request, run_python

TOTAL_SECONDS = 460
TESTS_SHARE = 0.45  # of the time; tests run side by side, and measurements one at a time
TEST_PROCESSES = 6
MEASUREMENTS = {
    "dinov3_vitl16": Request(["recipe=dinov3_vitl16"]),
}


def collect_tests(selection: list[str]) -> list[str]:
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *selection]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    return [line for line in listing.splitlines() if line.startswith("tests/") and "::" in line]


def run_tests(tests: list[str], report: Path, seconds: float) -> dict[str, dict[str, Any]]:
    """Each test's outcome. One that the report lacks was cut off by the clock or by a crash."""
    error = run_python(["-m", "pytest", f"--junitxml={report}", *(str(ROOT / test) for test in tests)], seconds)
    results: dict[str, dict[str, Any]] = {test: {"outcome": "unfinished", "detail": error} for test in tests}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        result: dict[str, Any] = {"outcome": "passed", "seconds": float(case.attrib["time"])}
        if problem is not None:
            result |= {"outcome": problem.tag, "detail": (problem.text or "")[-3000:]}
        result |= {entry.attrib["name"]: entry.attrib["value"] for entry in case.iter("property")}
        results[f"{case.attrib['classname'].replace('.', '/')}.py::{case.attrib['name']}"] = result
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
            pool.submit(run_tests, group, scratch / f"{number}.xml", limit) for number, group in enumerate(groups)
        ]
        for request in measurements.values():
            if request.config().compute.compile is not False:
                # Two blocks fill the compiler's cache for any depth, in little memory.
                shallow = [*request.words, "model.depth=2", "data.workers=0"]
                pool.submit(replace(request, words=shallow, warmup=1, steps=1).run_apart, limit)
        for finished in running:
            results["tests"] |= finished.result()
    for name, request in measurements.items():
        results["measurements"][name] = request.run_apart(max(deadline - time.monotonic(), 0))
    return results


def problems(results: dict[str, Any]) -> list[str]:
    found = [
        f"{test}: {result['outcome']}" for test, result in results["tests"].items() if result["outcome"] != "passed"
    ]
    found += [f"{name}: {result['error']}" for name, result in results["measurements"].items() if "error" in result]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--data", help="a folder of JPEGs to measure on; generated ones by default")
    parser.add_argument("--only", nargs="+", choices=["tests", *MEASUREMENTS], default=["tests", *MEASUREMENTS])
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="what is unfinished by then is stopped")
    options = parser.parse_args()
    started = time.monotonic()
    report: dict[str, Any] = describe() | {"images": "given JPEGs" if options.data else "generated JPEGs"}
    if report["card"] is None:
        report["problems"] = ["PyTorch finds no CUDA device, so nothing was checked"]
    else:
        with tempfile.TemporaryDirectory() as folder:
            data = f"data.path={options.data or write_generated_jpegs(Path(folder) / 'images')}"
            chosen = {name: request for name, request in MEASUREMENTS.items() if name in options.only}
            chosen = {name: replace(request, words=[*request.words, data]) for name, request in chosen.items()}
            tests = collect_tests(["-m", "gpu"]) if "tests" in options.only else []
            report |= check(tests, chosen, Path(folder), options.seconds - (time.monotonic() - started))
        report["problems"] = problems(report)
        if "tests" in options.only and not tests:
            report["problems"].append("pytest collected no GPU test; run `pytest -m gpu` to see why")
    options.out.write_text(json.dumps(report | {"seconds": round(time.monotonic() - started)}, indent=1) + "\n")
    for name, result in report.get("measurements", {}).items():
        if "error" not in result:
            print(f"{name}: {result['images_per_s']:.1f} images/s, {result['peak_memory_mib'] / 1024:.1f} GiB")
    print(*report["problems"], f"{len(report['problems'])} problems; the report is {options.out}", sep="\n")
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
