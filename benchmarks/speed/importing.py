"""Measures the peak memory and the time of `import` and `export` on a synthetic output folder of official DINOv3.

The default size, a ViT-g, needs 50 GB of disk below the working directory.

example:
  python -m benchmarks.speed.importing --out bench-importing.json
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import yaml

from benchmarks.support.machine import describe
from benchmarks.support.table import format_table
from dinotrain.config.network import BackboneSpec, HeadSpec, HeadsSpec
from dinotrain.interop.layouts import official
from dinotrain.interop.layouts.official_heads import head_shapes, official_names
from dinotrain.interop.official.settings.equivalents import VITS


def write_output_folder(folder: Path, arch: str, blocks: int | None = None, prototypes: int = 65536) -> int:
    """Write an official run, and return its student's number of parameters. A tensor's four copies share memory."""
    dim, depth, heads, ratio = VITS[arch]
    depth = blocks or depth
    spec = BackboneSpec(dim=dim, depth=depth, heads=heads, ffn_ratio=ratio, layer_scale=1e-5, mask_token=True)
    head = HeadSpec(2048, 256, prototypes, "plain")
    both_heads = HeadsSpec(head, head, "separate")
    layout = official.layout_for(spec)
    layout.link("mask_token", "mask_token")
    shapes = {f"backbone.{name}": tuple(tensor.shape) for name, tensor in layout.their_templates().items()}
    shapes |= {official_names(both_heads)[name]: shape for name, shape in head_shapes(dim, both_heads).items()}
    network = {name: torch.rand(shape) / 100 for name, shape in shapes.items()}
    network["backbone.rope_embed.periods"] = 100 ** torch.arange(0, 1, 4 * heads / dim)
    moments = {
        f"student.{name}": {"step": torch.tensor(100.0), "exp_avg": tensor, "exp_avg_sq": tensor}
        for name, tensor in network.items()
    }
    content = {"iteration": 99, "model": {"student": network, "model_ema": network}, "optimizer": {"state": moments}}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(content, checkpoint_id=folder / "ckpt/99", no_dist=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"student": {"arch": arch}, "optim": {"lr": 1e-3}}))
    return sum(tensor.numel() for tensor in network.values())


def measure_command(*arguments: str) -> dict[str, Any]:
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "dinotrain", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"benchmarks: `dinotrain {arguments[0]}` failed")
    return {"peak_memory_mib": usage.ru_maxrss / 1024, "seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=VITS, default="vit_giant2")
    parser.add_argument("--out", type=Path, default=Path("bench-importing.json"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        theirs, run, back = (Path(scratch) / name for name in ("theirs", "run", "back"))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # a child's peak starts at its parent's
            parameters = pool.submit(write_output_folder, theirs, options.arch).result()
        rows = {"import": measure_command("import", str(theirs), f"out={run}", "gpus=1")}
        for label, model, kind in (
            ("export for the official evaluation", run, "official_teacher"),
            ("export of their ckpt/N, for transformers", theirs / "ckpt/99", "huggingface"),
        ):
            rows[label] = measure_command("export", f"model={model}", f"out={back}", f"format={kind}")
            shutil.rmtree(back)
    command = shlex.join(["python", "-m", "benchmarks.speed.importing", *sys.argv[1:]])
    report = describe() | {"command": command, "parameters": parameters, "rows": rows}
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{parameters:,} parameters", format_table(rows), f"written to {options.out}", sep="\n")


if __name__ == "__main__":
    main()
