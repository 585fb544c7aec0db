"""Trains with several seeds in bf16 and in float8 on a CPU, and compares the final losses and k-NN scores.

example:
  python -m benchmarks.quality.float8 runs/float8 recipe=demo
"""

import argparse
import json
import os
import statistics
from pathlib import Path

import dinotrain
from benchmarks.quality import float8_emulation
from benchmarks.support.machine import describe
from dinotrain.runs.records import read_records

_PRECISIONS = {
    "bf16": ["compute.precision=bf16", "compute.float8=none"],
    "float8": ["compute.precision=bf16", "compute.float8=rowwise", "compute.kernels=[rope,float8]"],
}
_FINAL_SHARE = 0.2  # The final loss is the mean over this last share of the logged steps.


def train(folder: Path, overrides: list[str]) -> dict[str, float]:
    dinotrain.fit(dinotrain.load_config(*overrides, "compute.device=cpu", "log.report=false", f"run.dir={folder}"))

    losses = [record["loss"] for record in read_records(folder / "metrics.jsonl")]
    scores = [record["knn"] for record in read_records(folder / "eval.jsonl")]
    final_losses = losses[-max(round(_FINAL_SHARE * len(losses)), 1) :]
    return {"loss": statistics.mean(final_losses), "first_knn": scores[0], "knn": scores[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder for the runs and for results.json")
    parser.add_argument("overrides", nargs="+", help="settings of a run that has a k-NN score")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    os.environ["TRITON_INTERPRET"] = "1"  # A CPU refuses `compute.kernels` without it.
    float8_emulation.install()
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in _PRECISIONS}
    for seed in range(options.seeds):
        for name, precision in _PRECISIONS.items():
            runs[name].append(train(options.out / f"{name}_{seed}", [*options.overrides, *precision, f"seed={seed}"]))

    results = {"machine": describe(), "overrides": options.overrides, "by_seed": runs}
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    for name, seeds in runs.items():
        for metric in seeds[0]:
            print(f"{name}, {metric}:", *(f"{run[metric]:.4f}" for run in seeds))


if __name__ == "__main__":
    main()
