"""Measures speed and memory for any recipe, prints a table and writes JSON.

examples:
  python -m benchmarks recipe=dinov3_vitl16
  python -m benchmarks --suite memory recipe=ibot_vits16 batch.micro=32 data.path=photos
  torchrun --nproc-per-node 8 -m benchmarks recipe=dinov3_vitl16

Without data.path it reads generated JPEGs. Without batch.size each rank gets one micro-batch.
"""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.request import ROOT, Request, positive
from benchmarks.speed.suites import SUITES
from benchmarks.support.images import write_generated_jpegs
from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError


def parse() -> argparse.Namespace:
    suites = "suites:\n" + "\n".join(f"  {name:<11} {suite.__doc__}" for name, suite in SUITES.items())
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=suites, formatter_class=formatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--suite", choices=SUITES, default="throughput")
    parser.add_argument("--out", type=Path, help="default: bench-<suite>.json")
    parser.add_argument("--warmup", type=positive, help="steps that are not timed")
    parser.add_argument("--steps", type=positive, help="steps that are timed")
    parser.add_argument("--ranks", type=positive, default=256, help="for the suites `rank`, `plan`, `index`, `latency`")
    parser.add_argument("--limit-mib", type=positive, help="for the suite `memory`: what the micro-batch must fit in")
    parser.add_argument(
        "--most-micro", type=positive, default=1024, help="for `memory`: no larger micro-batch is tried"
    )
    parser.add_argument("--peer-python", type=Path, default=ROOT / ".venv-peer/bin/python", help="has lightly-train")
    return parser.parse_intermixed_args()


def run(options: argparse.Namespace, scratch: Path) -> bool:
    """Run the suite, and return whether every row was measured."""
    world = World.from_environment()
    request = Request(options.overrides, options.warmup, options.steps)
    if world.size > 1 and options.suite not in ("throughput", "saving"):
        raise UserError(f"the suite {options.suite} runs in one process; start it without torchrun")
    path = request.config(world.size).data.path
    generates = path is None or not isinstance(open_source(path, "data.path"), FileSource)
    if generates:
        request = request.plus(f"data.path={write_generated_jpegs(scratch)}")
    rows: dict[str, dict] = {}
    report: dict[str, Any] = describe() | {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "images": "generated JPEGs" if generates else "given files",
        "rows": rows,
    }
    out = options.out or Path(f"bench-{options.suite}.json")
    for label, row in SUITES[options.suite](request, options):
        rows[label] = row
        if world.rank == 0:
            print(f"measured {label}", file=sys.stderr, flush=True)
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(json.dumps(report, indent=1) + "\n")
    if world.rank == 0:
        hardware = report["card"] or f"{report['cores']} cores of {report['processor']}"
        print(f"{hardware}, torch {report['versions']['torch']}, {report['images']}; figures are per rank")
        print(format_table(rows), f"written to {out}", sep="\n")
    return not any("error" in row for row in rows.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        try:
            sys.exit(0 if run(parse(), Path(folder)) else 1)
        except UserError as error:
            sys.exit(f"benchmarks: {error}")
