"""Adapts the model to one set in one way, and stores the scores and the CPU time. Finished work is skipped."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from benchmarks.quality.adapting.scoring import score_model
from benchmarks.quality.adapting.sets import write_set
from benchmarks.support.machine import describe
from dinotrain.utils.files import write_text

START = "start"
OURS = "continue_quick"
_TRAIN = "dinotrain train --config-dir {conf} init.weights={weights} data.path={images} run.dir={out} seed={seed}"
ARMS = {  # what follows `python -m`
    "baseline": "benchmarks.quality.adapting.baseline {weights} {images} {out} {seed}",
    "frozen_first": f"{_TRAIN} recipe=frozen_first",
    OURS: f"{_TRAIN} recipe={OURS}",
}


@dataclass(frozen=True)
class Adaptations:
    weights: str
    sources: Path  # holds the public sets
    split: str
    work: Path
    results: Path
    overrides: Sequence[str] = ()  # for `continue_quick`

    def command(self, arm: str) -> str:
        """What the arm's results depend on. An edit of our recipe outdates them."""
        if arm == START:
            return ""
        command = f"{ARMS[arm]} {shlex.join(self._overrides_of(arm))}".strip()
        if arm != OURS:
            return command
        recipe = yaml.safe_load(resources.files("dinotrain.conf").joinpath(f"recipe/{OURS}.yaml").read_text())
        return f"{command} with {json.dumps(recipe)}"

    def arguments(self, set_name: str, arm: str, seed: int) -> list[str]:
        values = {
            "conf": Path(__file__).with_name("conf"),
            "weights": self.weights,
            "images": self.work / "sets" / set_name / "unlabelled",
            "out": self.work / _label(set_name, arm, seed),
            "seed": seed,
        }
        return [word.format_map(values) for word in shlex.split(ARMS[arm])] + self._overrides_of(arm)

    def stored(self, set_name: str, arm: str, seed: int) -> dict[str, Any] | None:
        """The stored results, if the same command made them from the same weights."""
        path = self._results_path(set_name, arm, seed)
        if not path.exists():
            return None
        content = json.loads(path.read_text())
        is_current = content["command"] == self.command(arm) and content["weights"] == self.weights
        return content if is_current else None

    def measure(self, set_name: str, arm: str, seed: int) -> None:
        if self.stored(set_name, arm, seed):
            return
        images = write_set(set_name, self.sources, self.work / "sets")
        model = self.weights
        figures = {}
        if arm != START:
            out = self.work / _label(set_name, arm, seed)
            shutil.rmtree(out, ignore_errors=True)  # A resumed run would not show its whole time.
            figures["cpu_seconds"] = _run(self.arguments(set_name, arm, seed))
            model = str(out)
        figures |= score_model(model, images / "train", images / self.split)
        content = {"command": self.command(arm), "weights": self.weights, "figures": figures} | describe()
        self.results.mkdir(parents=True, exist_ok=True)
        write_text(self._results_path(set_name, arm, seed), json.dumps(content) + "\n")

    def _overrides_of(self, arm: str) -> list[str]:
        return list(self.overrides) if arm == OURS else []

    def _results_path(self, set_name: str, arm: str, seed: int) -> Path:
        return self.results / f"{_label(set_name, arm, seed)}.json"


def _label(set_name: str, arm: str, seed: int) -> str:
    return f"{set_name}-{arm}" if arm == START else f"{set_name}-{arm}-{seed}"


def _run(arguments: list[str]) -> float:
    """Run a module on one thread. Return the CPU time of the whole command, with its start-up and its loader."""
    print(shlex.join(arguments), flush=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"reproduce: {shlex.join(arguments)} failed")
    return usage.ru_utime + usage.ru_stime
