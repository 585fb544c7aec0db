"""The claim `adapt` of `make reproduce`: in the same CPU time, `continue_quick` gains more than its two rivals."""

import argparse
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.quality.adapting.running import ARMS, START, Adaptations
from benchmarks.quality.adapting.sets import SETS, available_sets, write_set
from benchmarks.quality.adapting.summary import summarise
from dinotrain.utils.files import write_text

ADAPT = "adapt"
WEIGHTS = "facebook/dinov2-small"


def measure_adapting(options: argparse.Namespace) -> None:
    work = options.work / f"{ADAPT}-{options.split}"
    sources = options.sets or work / "sources"
    results = options.results or work / "results"
    adaptations = Adaptations(options.weights or WEIGHTS, sources, options.split, work, results, options.overrides)
    set_names = available_sets(sources)
    for name in SETS:
        if name not in set_names:
            print(f"reproduce: the images of the set {name} were not found, so it is left out", file=sys.stderr)
    if not set_names:
        sys.exit("reproduce: there is no set; give --sets")

    runs = [(name, arm, seed) for seed in options.seeds for name in set_names for arm in ARMS]
    if options.dry:
        for run in runs:
            print(f"python -m {shlex.join(adaptations.arguments(*run))}")
        return

    for name in set_names:
        write_set(name, sources, work / "sets")
    runs += [(name, START, 0) for name in set_names]
    torch.set_num_threads(1)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda run: adaptations.measure(*run), runs))
    summary = summarise(adaptations, set_names, options.seeds)
    write_text(results / "summary.md", summary)
    print(summary)
