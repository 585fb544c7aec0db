"""Submits the throughput benchmark to SLURM on 1, 2, 4 ... nodes, up to cluster.nodes.

examples:
  make bench NODES=32 RECIPE=dinov3_vitl16
  python -m benchmarks.speed.scaling recipe=dinov3_7b cluster.nodes=32 --least 4 --out /scratch/scaling

Each rank gets one micro-batch. The jobs run one after another, and each adds its row to scaling.json and scaling.md.
"""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.speed.measure import measure
from benchmarks.speed.request import ROOT, Request, positive
from benchmarks.support.images import write_generated_jpegs
from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.data.sources.opening import open_data
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import ranks_per_node
from dinotrain.launch.slurm.submit import hand_over, preview, require_launcher
from dinotrain.resolve.training import load_config


def submit(overrides: list[str], out: Path, least: int, dry: bool) -> None:
    config = load_config(["cluster.hours=1", *overrides, f"run.dir={out}"])
    cluster = config.cluster
    node_ranks = ranks_per_node(config)
    if dry:
        print(f"jobs on {node_counts(least, cluster.nodes)} nodes, the last like this:")
        print(preview(config, node_ranks))
        return
    if cluster.launcher != "slurm":
        raise UserError("the scaling benchmark needs SLURM; on one machine, use `make bench GPUS=N`")
    require_launcher(config, overrides)
    if config.data.path is None:
        (out / "images").mkdir(parents=True, exist_ok=True)
        config.data.path = str(write_generated_jpegs(out / "images"))
    open_data(config)  # indexes it before any GPU is held
    (out / "scaling.json").unlink(missing_ok=True)
    command = ["benchmarks.speed.scaling", "--measure", f"--out={out}", *overrides, f"data.path={config.data.path}"]
    for nodes in node_counts(least, cluster.nodes):
        config.cluster = replace(cluster, nodes=nodes, max_crashes=0, after=config.cluster.after)
        config.cluster.after = int(hand_over(config, node_ranks, command, [ROOT / "benchmarks"]))
    print(f"results:  {out / 'scaling.md'}")


def node_counts(least: int, most: int) -> list[int]:
    """Double from `least`, and end with `most`."""
    counts = []
    count = least
    while count < most:
        counts.append(count)
        count *= 2
    return [*counts, most]


def add_row(overrides: list[str], out: Path) -> None:
    """Measure as one rank of a job. Rank 0 adds the figures to the results in `out`."""
    world = World.from_environment()
    row = measure(Request(overrides))
    if world.rank:
        return
    stored = out / "scaling.json"
    report = json.loads(stored.read_bytes()) if stored.exists() else describe() | {"settings": overrides, "rows": {}}
    rows: Any = report["rows"]
    rows[f"{world.size // world.local_size} × {world.local_size} ranks"] = row
    if "error" not in row:
        first = next(other for other in rows.values() if "error" not in other)
        row["efficiency"] = row["images_per_s"] / first["images_per_s"]
    stored.write_text(json.dumps(report, indent=1) + "\n")
    table = f"Figures are per rank.\n\n{format_table(rows)}\n"
    (out / "scaling.md").write_text(table)
    print(table)


def run_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/scaling"), help="a folder that all nodes see")
    parser.add_argument("--least", type=positive, default=1, help="the fewest nodes that the model fits on")
    parser.add_argument("--config-dir", help="your own recipe/ and cluster/")
    parser.add_argument("--dry", action="store_true", help="print the batch script, and stop")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)  # be a rank of one of the jobs
    options = parser.parse_intermixed_args(arguments)
    if options.config_dir:
        os.environ["DINOTRAIN_CONF"] = options.config_dir  # the jobs inherit it
    if options.measure:
        add_row(options.overrides, options.out)
    else:
        submit(options.overrides, options.out.expanduser().absolute(), options.least, options.dry)


if __name__ == "__main__":
    try:
        run_command(sys.argv[1:])
    except UserError as error:
        sys.exit(f"benchmarks: {error}")
