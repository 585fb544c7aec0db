"""Runs the GPU tests and short benchmarks, in under 8 minutes on one H100.

It continues after a failure, and writes its report after each part.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.request import ROOT, Request, run_python
from benchmarks.support.images import write_generated_jpegs
from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.distributed.devices import count_gpus
from dinotrain.errors import UserError
from dinotrain.utils.files import write_text

TOTAL_SECONDS = 460
# The largest share of the time that a part may take. The shares add up to more than 1, since most parts end sooner.
TEST_SHARES = {"quick_tests": 0.15, "sharded_tests": 0.2, "training_tests": 0.35}
MEASUREMENT_SHARE = 0.25
TEST_PROCESSES = 6  # tests run side by side, and measurements one at a time
_QUICK = re.compile(r"test_(kernels|float8|attention|objectives|transfer|models)\.py")  # they train nothing
_COMPILES = re.compile(r"compiled|float8|kernel_selection")
_GPU_TEST = re.compile(r"mark\.gpu|def test\w+\([^)]*\bdevice\b")
Results = dict[str, dict[str, Any]]  # by section, and then by test, measurement or part
# The tests check these kernels. The start-up check would compile a block for each, which takes too long.
_TUNED = "compute.first_contact=false", "compute.kernels=[norm,gelu,rope,float8,adamw]"
MEASUREMENTS = {
    "dinov3_vitl16": Request(["recipe=dinov3_vitl16", *_TUNED]),
    "dinov3_vitl16_plain": Request(["recipe=dinov3_vitl16"], steps=15).plain(),
    "dinov3_vitl16_float8": Request(["recipe=dinov3_vitl16", "compute.float8=rowwise", *_TUNED]),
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
    return [f"{path} was not checked: {reason}" for path, reason in failures if _has_gpu_tests(ROOT / path)]


def _has_gpu_tests(path: Path) -> bool:
    """`path` is a test file, or a folder whose conftest.py failed to import."""
    files = path.rglob("test_*.py") if path.is_dir() else [path]
    return any(_GPU_TEST.search(file.read_text()) for file in files)


def run_tests(tests: list[str], log: Path, seconds: float) -> dict[str, dict[str, Any]]:
    """Each test's outcome. An unfinished one was cut off by the clock or by a crash."""
    arguments = ["-m", "pytest", "-p", "benchmarks.gpu.outcomes", *(str(ROOT / test) for test in tests)]
    log.touch()
    error = run_python(arguments, seconds, environment={"DINOTRAIN_OUTCOMES": str(log)})
    results = {test: {"outcome": "unfinished", "detail": error} for test in tests}
    for line in log.read_text().splitlines():
        results |= json.loads(line)
    return results


class Part(NamedTuple):
    share: float  # of the time, at most
    run: Callable[[float], Results]  # within so many seconds


def split_tests(tests: list[str]) -> dict[str, list[str]]:
    """Assign each test to a part. Among the training tests, those that compile come last."""
    quick = [test for test in tests if _QUICK.search(test)]
    sharded = [test for test in tests if "test_sharded_on_device" in test]
    others = [test for test in tests if test not in quick + sharded]
    others.sort(key=lambda test: bool(_COMPILES.search(test)))
    return {"quick_tests": quick, "sharded_tests": sharded, "training_tests": others}


def run_side_by_side(tests: list[str], to_precompile: list[Request], scratch: Path, seconds: float) -> Results:
    demos = [test for test in tests if "test_demo" in test]  # they share their runs, so they share a process
    others = [test for test in tests if test not in demos]
    groups = [demos, *(others[first::TEST_PROCESSES] for first in range(TEST_PROCESSES))]
    groups = [group for group in groups if group]
    logs = Path(tempfile.mkdtemp(dir=scratch))
    with ThreadPoolExecutor(len(groups) + len(to_precompile) + 1) as pool:
        running = [
            pool.submit(run_tests, group, logs / f"{number}.jsonl", seconds) for number, group in enumerate(groups)
        ]
        for request in to_precompile:
            # Two blocks fill the compiler's cache for any depth, in little memory.
            shallow = request.plus("model.depth=2", "data.workers=0")
            pool.submit(replace(shallow, warmup=1, steps=1).run_in_subprocess, seconds)
    outcomes: dict[str, Any] = {}
    for finished in running:
        outcomes |= finished.result()
    return {"tests": outcomes}


def run_measurement(name: str, request: Request, seconds: float) -> Results:
    return {"measurements": {name: request.run_in_subprocess(seconds)}}


def plan_parts(tests: dict[str, list[str]], measurements: dict[str, Request], scratch: Path) -> dict[str, Part]:
    """Return the parts in the order in which they run. `tests` has the tests of each part."""
    compiled = [request for request in measurements.values() if _compiles_without_startup_check(request)]
    parts = {}
    for name, part_tests in tests.items():
        to_precompile = compiled if name == "training_tests" else []
        if part_tests:
            run = functools.partial(run_side_by_side, part_tests, to_precompile, scratch)
            parts[name] = Part(TEST_SHARES[name], run)
    for name, request in measurements.items():
        parts[name] = Part(MEASUREMENT_SHARE, functools.partial(run_measurement, name, request))
    return parts


def _compiles_without_startup_check(request: Request) -> bool:
    settings = request.config().compute
    return settings.compile is not False and settings.first_contact is False


def check(parts: dict[str, Part], seconds: float, write: Callable[[Results], None]) -> Results:
    """Writes the results so far before the first part and after each, so that a check which is killed leaves them."""
    deadline = time.monotonic() + seconds
    results: Results = {"parts": {name: {"finished": False} for name in parts}, "tests": {}, "measurements": {}}
    shares = min(sum(part.share for part in parts.values()), 1)  # a few parts alone may use all the time
    write(results)
    for name, part in parts.items():
        started = time.monotonic()
        limit = min(seconds * part.share / shares, deadline - started)
        if limit <= 0:
            break
        print(f"{name}, for at most {limit:.0f} s", flush=True)
        for section, found in part.run(limit).items():
            results[section] |= found
        results["parts"][name] = {
            "finished": True,
            "seconds": round(time.monotonic() - started),
            "limit_s": round(limit),
        }
        write(results)
    return results


def targets(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    """The figures that the project aims at on an H100, as far as they were measured."""
    vitl, vitl_plain, vitl_float8, large, ibot, ibot_plain = (rows.get(name, {}) for name in MEASUREMENTS)

    def ratio(top: dict[str, Any], bottom: dict[str, Any], key: str) -> float | None:
        return top[key] / bottom[key] if key in top and key in bottom else None

    figures = {
        "dinov3_vitl16 images/s (aim: 320 or more)": vitl.get("images_per_s"),
        "dinov3_vitl16 speed over plain (aim: 2 or more)": ratio(vitl, vitl_plain, "images_per_s"),
        "dinov3_vitl16 speed of float8 over bf16": ratio(vitl_float8, vitl, "images_per_s"),
        "dinov3_7b s/step without communication (aim: 0.80 or less)": large.get("step_s"),
        "dinov3_7b s/step of that in fake collectives": large.get("stand_in_s"),
        "dinov3_7b peak MiB (aim: under 73,728)": large.get("peak_memory_mib"),
        "ibot_vits16 speed over plain (aim: 2 or more)": ratio(ibot, ibot_plain, "images_per_s"),
        "ibot_vits16 memory over plain (aim: 0.33 or less)": ratio(ibot, ibot_plain, "peak_memory_mib"),
    }
    return {name: round(figure, 3) for name, figure in figures.items() if figure is not None}


def problems(results: Results) -> list[str]:
    outcomes = {test: result["outcome"] for test, result in results["tests"].items()}
    found = [f"{test}: {outcome}" for test, outcome in outcomes.items() if outcome not in ("passed", "skipped")]
    found += [f"{name}: {result['error']}" for name, result in results["measurements"].items() if "error" in result]
    return found + [f"{name}: has not run" for name, part in results["parts"].items() if not part["finished"]]


def _why_no_gpu() -> str:
    try:
        count_gpus("compute.device")
    except (UserError, OSError) as error:
        return f"nothing was checked: {error}"
    return "PyTorch finds no CUDA device, so nothing was checked"


def _chosen_tests(only: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the tests of the parts that `--only` names, and the problems in collecting them."""
    parts = [name for name in TEST_SHARES if name in only or "tests" in only]
    if not parts:
        return {}, []
    by_part = split_tests(collect_tests(["-m", "gpu"]))
    tests = {name: by_part[name] for name in parts}
    found = uncollected(["-m", "gpu"])
    if not any(tests.values()):
        found.append("pytest collected no GPU test; run `pytest -m gpu` to see why")
    return tests, found


def _print_report(report: dict[str, Any], path: Path) -> None:
    for test, result in report["tests"].items():
        if result["outcome"] == "skipped":
            print(f"{test} was not checked: {result['detail']}")
    print(format_table(report["measurements"]))
    for name, figure in report["targets"].items():
        print(f"{name}: {figure}")
    print(*report["problems"], f"{len(report['problems'])} problems; the report is {path}", sep="\n")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--data", help="a folder of JPEGs to measure on; generated ones by default")
    every = ["tests", *MEASUREMENTS]
    parser.add_argument("--only", nargs="+", choices=[*every, *TEST_SHARES, *ON_REQUEST], default=every)
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="what is unfinished by then is stopped")
    return parser.parse_args()


def main() -> int:
    options = _parse_options()
    started = time.monotonic()
    report: dict[str, Any] = describe() | {"images": "given JPEGs" if options.data else "generated JPEGs"}
    other_problems: list[str] = []

    def write(results: Results) -> None:
        report.update(results, targets=targets(results["measurements"]), problems=problems(results) + other_problems)
        write_text(options.out, json.dumps(report | {"seconds": round(time.monotonic() - started)}, indent=1) + "\n")

    if report["card"] is None:
        other_problems.append(_why_no_gpu())
        check({}, 0, write)
    else:
        tests, collection_problems = _chosen_tests(options.only)
        other_problems += collection_problems
        with tempfile.TemporaryDirectory() as folder:
            data = f"data.path={options.data or write_generated_jpegs(Path(folder) / 'images')}"
            requests = MEASUREMENTS | ON_REQUEST
            chosen = {name: request.plus(data) for name, request in requests.items() if name in options.only}
            parts = plan_parts(tests, chosen, Path(folder))
            check(parts, options.seconds - (time.monotonic() - started), write)
    _print_report(report, options.out)
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
