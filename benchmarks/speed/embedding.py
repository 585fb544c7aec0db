"""Times `dinotrain embed` and a plain transformers loop on a CPU, as whole processes run in turn.

example:
  python -m benchmarks.speed.embedding photos --images 750 --out benchmarks/results/cpu-embedding.json
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.request import positive, run_python
from benchmarks.support.machine import describe


def compare(model: str, images: Path, precision: str, rounds: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {"dinotrain": [], "transformers": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            ours = Path(folder) / "features"
            theirs = Path(folder) / "features.npy"
            settings = [f"model={model}", f"data.path={images}", f"precision={precision}", f"out={ours}", "device=cpu"]
            plain_arguments = [model, str(images), precision, str(theirs)]
            commands = {
                "dinotrain": ["-m", "dinotrain", "embed", *settings],
                "transformers": ["-m", "benchmarks.speed.embedding_program", *plain_arguments],
            }
            for name, command in commands.items():
                started = time.perf_counter()
                if error := run_python(command, None):
                    sys.exit(f"{name}: {error}")
                seconds[name].append(round(time.perf_counter() - started, 2))
            features = np.concatenate([np.load(shard) for shard in sorted(ours.glob("cls-*.npy"))])
            cosine = _mean_cosine(features, np.load(theirs))
    speed_up = statistics.median(seconds["transformers"]) / statistics.median(seconds["dinotrain"])
    return {"seconds": seconds, "speed_up": round(speed_up, 2), "mean_cosine": round(cosine, 4)}


def _mean_cosine(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.mean((left * right).sum(1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with JPEGs at any depth")
    parser.add_argument("--images", type=positive, default=750)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--precisions", nargs="+", choices=("bf16", "float32"), default=["bf16", "float32"])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.jpg"))[: options.images]
    if len(paths) < options.images:
        parser.error(f"{options.folder} has only {len(paths)} files named *.jpg")
    results = {"machine": describe(), "model": options.model, "images": options.images}
    with tempfile.TemporaryDirectory() as images:
        for number, path in enumerate(paths):
            shutil.copy(path, Path(images) / f"{number:08d}.jpg")
        for precision in options.precisions:
            results[precision] = compare(options.model, Path(images), precision, options.rounds)
            print(precision, results[precision], flush=True)
    if options.out:
        options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
