"""Trains with several seeds in bf16 and in float8 on a CPU, and compares the final losses and k-NN scores.

example:
  python -m benchmarks.quality.float8 runs/float8 sample:train sample:test recipe=demo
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
    "torchao": ["compute.precision=bf16", "compute.float8=rowwise", "compute.kernels=[]"],
}
_FINAL_SHARE = 0.2  # The final loss is the mean over this last share of the logged steps.


def train_and_score(folder: Path, overrides: list[str], train: str, val: str) -> dict[str, float]:
    """Every backbone is scored in float32, so that the scores differ only by what was learned."""
    run = "compute.device=cpu", "log.report=false", f"data.path={train}", f"run.dir={folder}"
    dinotrain.fit(dinotrain.load_config(*overrides, *run))
    losses = [record["loss"] for record in read_records(folder / "metrics.jsonl")]
    final_losses = losses[-max(round(_FINAL_SHARE * len(losses)), 1) :]
    scores = dinotrain.evaluate(task="knn", model=folder, train=train, val=val, crop_share=1.0, out=f"{folder}_scores")
    return {"loss": statistics.mean(final_losses), "knn": scores["accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder for the runs and for results.json")
    parser.add_argument("train", help="labelled images to train on, and to find neighbours among")
    parser.add_argument("val", help="labelled images to score")
    parser.add_argument("overrides", nargs="+", help="the settings of the runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precisions", nargs="+", choices=_PRECISIONS, default=["bf16", "float8"])
    options = parser.parse_args()

    os.environ["TRITON_INTERPRET"] = "1"  # A CPU refuses `compute.kernels` without it.
    float8_emulation.install()
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in options.precisions}
    for seed in range(options.seeds):
        for name, seeds in runs.items():
            overrides = [*options.overrides, *_PRECISIONS[name], f"seed={seed}"]
            seeds.append(train_and_score(options.out / f"{name}_{seed}", overrides, options.train, options.val))

    results = {"machine": describe(), "overrides": options.overrides, "by_seed": runs}
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    for name, seeds in runs.items():
        for metric in seeds[0]:
            print(f"{name}, {metric}:", *(f"{run[metric]:.4f}" for run in seeds))


if __name__ == "__main__":
    main()
