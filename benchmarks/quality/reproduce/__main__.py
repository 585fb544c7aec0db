"""Tests the papers' claims by training and scoring runs. After an interruption, the same command resumes.

examples:
  python -m benchmarks.quality.reproduce distill
  python -m benchmarks.quality.reproduce masks --split val --seeds 0 --work runs/tuning schedule.lr.peak=1e-3
  python -m benchmarks.quality.reproduce adapt --sets public-sets
  python -m benchmarks.quality.reproduce --scale imagenet --gpus 8 --data imagenet --dense ade20k --pool imagenet22k

Choose settings with `--split val --seeds 0`. KEY=VALUE goes to every training, and needs a --work of its own.
"""

import argparse
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.quality.adapting.claim import ADAPT, WEIGHTS, measure_adapting
from benchmarks.quality.reproduce.claims import CLAIMS, SCALES
from benchmarks.quality.reproduce.images import write_images
from benchmarks.quality.reproduce.running import Experiments
from benchmarks.quality.reproduce.summary import summarise


def parse(arguments: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quality.reproduce", description=__doc__, formatter_class=formatter
    )
    parser.add_argument(
        "arguments", nargs="*", metavar="CLAIM|KEY=VALUE", help=f"out of {', '.join(CLAIMS)}; default: all; or {ADAPT}"
    )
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
    parser.add_argument("--sets", type=Path, help=f"for {ADAPT}: a folder with clothes/, cifar/ or cells/")
    parser.add_argument("--weights", help=f"for {ADAPT}: the model to start from; default: {WEIGHTS}")
    parser.add_argument("--gpus", type=int, help="on this machine, for each run")
    parser.add_argument("--dry", action="store_true", help="only print the commands, as for `dinotrain launch`")
    options = parser.parse_intermixed_args(arguments)
    options.overrides = [argument for argument in options.arguments if "=" in argument]
    options.claims = [argument for argument in options.arguments if "=" not in argument] or list(CLAIMS)
    if ADAPT in options.claims:
        _check_adapting_options(parser, options)
        return options
    if options.sets or options.weights:
        parser.error(f"--sets and --weights are for the claim {ADAPT}")
    for claim in options.claims:
        if claim not in CLAIMS:
            parser.error(f"there is no claim {claim}; choose from {', '.join(CLAIMS)}")
    if options.scale == "imagenet" and not options.data:
        parser.error("the scale imagenet needs --data")
    return options


def _check_adapting_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    has_other_options = options.data or options.dense or options.pool or options.gpus or options.scale != "cpu"
    if len(options.claims) > 1 or has_other_options:
        parser.error(f"the claim {ADAPT} runs alone on a CPU, and takes its images from --sets")


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    if options.claims == [ADAPT]:
        measure_adapting(options)
        return
    experiments = _set_up(options)
    arms = list(dict.fromkeys(arm for claim in options.claims for arm in CLAIMS[claim].arms))
    runs = list(dict.fromkeys(name for arm in arms for name in experiments.chain(arm)))  # with those they build on
    _check_images(experiments, runs)
    if options.dry:
        _print_commands(experiments, runs, options.seeds)
        return

    if options.gpus:
        parallel_seeds = 1
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # A seed on each core is faster than one seed on all cores.
        parallel_seeds = 2 * len(os.sched_getaffinity(0))  # With one for each core, an odd seed leaves a core idle.
    if not all(experiments.stored(arm, seed) for arm in arms for seed in options.seeds):
        _make_shared_runs(experiments, runs)
    with ThreadPoolExecutor(parallel_seeds) as pool:
        for arm in arms:
            list(pool.map(partial(experiments.measure, arm), options.seeds))
    print(summarise(experiments, options.seeds))


def _set_up(options: argparse.Namespace) -> Experiments:
    if options.data:
        images = _given_images(options)
        own_data = [f"{role}={path}" for role, path in images.items()]
    else:
        images = write_images(options.work / "images", options.split)
        own_data = []
    launcher = [sys.executable]
    if options.gpus:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={options.gpus}"]
    work = options.work / f"{options.scale}-{options.split}"
    results = options.results or work / "results"
    return Experiments(SCALES[options.scale], images, work, results, options.overrides, launcher, own_data)


def _given_images(options: argparse.Namespace) -> dict[str, str]:
    images = {"images": f"{options.data}/train", "bank": f"{options.data}/train", "scored": f"{options.data}/val"}
    if options.dense:
        images["dense"] = options.dense
    if options.pool:
        images["pool"] = options.pool
    return images


def _check_images(experiments: Experiments, runs: list[str]) -> None:
    commands = " ".join(experiments.scale.runs[name].command for name in runs)
    for role, placeholder in (("dense", "{dense}"), ("pool", "{pool}"), ("pool", "{random}")):
        if placeholder in commands and role not in experiments.images:
            sys.exit(f"reproduce: these claims need --{role}")


def _print_commands(experiments: Experiments, runs: list[str], seeds: list[int]) -> None:
    lines = []
    for seed in seeds:
        for name in runs:
            for command in experiments.commands(name, seed):
                lines.append(f"dinotrain {shlex.join(experiments.arguments(command, name, seed))}")
    print(*dict.fromkeys(lines), sep="\n")  # All seeds repeat the commands of a shared run.


def _make_shared_runs(experiments: Experiments, runs: list[str]) -> None:
    """These come first, or the seeds that run in parallel would each start them."""
    for name in runs:
        if experiments.scale.runs[name].is_shared:
            experiments.make(name, 0)
            experiments.measure(name, 0)


if __name__ == "__main__":
    main()
