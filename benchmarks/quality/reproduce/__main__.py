"""Runs the papers' claims as experiments. After an interruption, the same command goes on.

examples:
  python -m benchmarks.quality.reproduce distill
  python -m benchmarks.quality.reproduce masks --split val --seeds 0 --work runs/tuning schedule.lr.peak=1e-3
  python -m benchmarks.quality.reproduce --scale imagenet --gpus 8 --data imagenet --dense ade20k --pool imagenet22k

Choose settings with `--split val --seeds 0`. KEY=VALUE goes to every training, and needs a --work of its own.
"""

import argparse
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.quality.reproduce.claims import CLAIMS, SCALES
from benchmarks.quality.reproduce.images import write_images
from benchmarks.quality.reproduce.running import Experiments
from benchmarks.quality.reproduce.summary import summarise


def parse(arguments: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quality.reproduce", description=__doc__, formatter_class=formatter
    )
    parser.add_argument("words", nargs="*", metavar="CLAIM|KEY=VALUE", help=f"out of {', '.join(CLAIMS)}; default: all")
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--split", choices=("val", "test"), default="test", help="of the scale cpu")
    parser.add_argument(
        "--seeds", type=lambda text: list(map(int, text.split(","))), default=[1, 2, 3], help="like 1,2,3"
    )
    parser.add_argument("--work", type=Path, default=Path("runs/reproduce"), help="for images and run folders")
    parser.add_argument("--results", type=Path, help="for JSON and plots; default: <work>/<scale>-<split>/results")
    parser.add_argument("--data", type=Path, help="a folder with train/ and val/; the scale imagenet needs it")
    parser.add_argument("--dense", help="images and masks, with --data")
    parser.add_argument("--pool", help="a long-tailed pool to curate, with --data")
    parser.add_argument("--gpus", type=int, help="on this machine, for each run")
    parser.add_argument("--dry", action="store_true", help="only print the commands, as for `dinotrain launch`")
    options = parser.parse_intermixed_args(arguments)
    options.claims = [word for word in options.words if "=" not in word] or list(CLAIMS)
    for claim in set(options.claims) - set(CLAIMS):
        parser.error(f"there is no claim {claim}; choose from {', '.join(CLAIMS)}")
    if options.scale == "imagenet" and not options.data:
        parser.error("the scale imagenet needs --data")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    scale, name = SCALES[options.scale], f"{options.scale}-{options.split}"
    arms = list(dict.fromkeys(arm for claim in options.claims for arm in CLAIMS[claim].arms))
    if options.data:
        images = {"images": f"{options.data}/train", "bank": f"{options.data}/train", "scored": f"{options.data}/val"}
        images |= {role: path for role in ("dense", "pool") if (path := getattr(options, role))}
    else:
        images = write_images(options.work / "images", options.split)
    starter = [
        sys.executable,
        *["-m", "torch.distributed.run", f"--nproc-per-node={options.gpus}"] * bool(options.gpus),
    ]
    work, overrides = options.work / name, [word for word in options.words if "=" in word]
    own_data = [f"{role}={path}" for role, path in images.items() if options.data]
    experiments = Experiments(scale, images, work, options.results or work / "results", overrides, starter, own_data)
    needed = list(dict.fromkeys(one for arm in arms for one in experiments.chain(arm)))
    for role, mark in (("dense", "{dense}"), ("pool", "{pool}"), ("pool", "{random}")):
        if role not in images and any(mark in scale.runs[one].command for one in needed):
            sys.exit(f"reproduce: these claims need --{role}")
    if options.dry:
        runs = [(one, seed) for seed in options.seeds for one in needed]
        lines = (experiments.words(line, one, seed) for one, seed in runs for line in experiments.commands(one, seed))
        print(*dict.fromkeys(f"dinotrain {shlex.join(words)}" for words in lines), sep="\n")
        return
    if not options.gpus:
        os.environ["OMP_NUM_THREADS"] = "1"  # a seed on each core is faster than one on all
    is_pending = not all(experiments.stored(arm, seed) for arm in arms for seed in options.seeds)
    for shared in (one for one in needed if scale.runs[one].is_shared and is_pending):
        experiments.make(shared, 0)
        experiments.measure(shared, 0)
    # More seeds than cores at once, or the odd one would leave a core idle.
    with ThreadPoolExecutor(1 if options.gpus else 2 * len(os.sched_getaffinity(0))) as pool:
        for arm in arms:
            list(pool.map(experiments.measure, [arm] * len(options.seeds), options.seeds))
    print(summarise(experiments, options.seeds))


if __name__ == "__main__":
    main()
