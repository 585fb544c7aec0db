"""Trains and scores the runs, and stores each one's commands and figures as JSON. Finished work is skipped."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality.reproduce.claims import Scale
from benchmarks.support.machine import describe
from dinotrain.config.fields import flattened
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import MANIFEST, write_selection
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import read_records
from dinotrain.runs.recovery import newest_listed
from dinotrain.train.infra.flops import flops_per_image
from dinotrain.utils.files import write_text

_LOGGED = ("teacher_entropy_cls", "target_information_cls", "feature_rank")


@dataclass(frozen=True)
class Experiments:
    scale: Scale
    images: dict[str, str]  # the path of each set of images, by its placeholder in the commands
    work: Path
    results: Path
    overrides: Sequence[str]  # for every training
    launcher: Sequence[str] = (sys.executable,)  # what precedes `-m dinotrain`
    own_data: Sequence[str] = ()  # the user's images; results from other images are not reused

    def label(self, name: str, seed: int) -> str:
        return name if self.scale.runs[name].is_shared else f"{name}-{seed}"

    def needs(self, name: str) -> list[str]:
        """The runs whose folders this run's command names."""
        placeholders = re.findall(r"{(\w+)}", self.scale.runs[name].command)
        return [placeholder for placeholder in placeholders if placeholder in self.scale.runs]

    def chain(self, name: str) -> list[str]:
        """The runs that this one builds on, in order, and itself."""
        names = []
        for earlier in self.needs(name):
            names += self.chain(earlier)
        return list(dict.fromkeys([*names, name]))

    def origin(self, name: str, seed: int) -> dict[str, list[str]]:
        """The images and the commands that a run's figures depend on."""
        after = [self.commands(earlier, seed)[0] for earlier in self.chain(name)[:-1]]
        return {"data": list(self.own_data), "after": after, "commands": self.commands(name, seed)}

    def commands(self, name: str, seed: int) -> list[str]:
        """The command that makes the run, then one for each score. Placeholders keep them the same on every machine."""
        run = self.scale.runs[name]
        ending = f"run.dir={{out}} {shlex.join(self.overrides)}" if run.command.startswith("train") else "out={out}"
        lines = [f"{run.command} seed={0 if run.is_shared else seed} {ending}"]
        for score in run.scores:
            overrides, _ = self.scale.scores[score]
            lines.append(f"eval model={{out}} {overrides} out={{out}}/{score}")
        return [" ".join(line.split()) for line in lines]

    def stored(self, name: str, seed: int) -> dict[str, Any] | None:
        """The run's stored results, if the same commands made them from the same images."""
        path = self._results_path(name, seed)
        if not path.exists():
            return None
        content = json.loads(path.read_text())
        is_current = all(content.get(key) == value for key, value in self.origin(name, seed).items())
        return content if is_current else None

    def measure(self, name: str, seed: int) -> None:
        """Make the run, score it, and store its results."""
        if self.stored(name, seed):
            return
        run = self.scale.runs[name]
        folder = self.make(name, seed)
        figures = _training_figures(RunFolder(folder))
        if "{low}" in run.command:  # The high-resolution stage also costs the run that it starts from.
            figures["tflop"] += _training_figures(RunFolder(self.make("low", seed)))["tflop"]
        for score, command in zip(run.scores, self.commands(name, seed)[1:], strict=True):
            self._call(command, name, seed)
            results = json.loads((folder / score / "results.json").read_text())
            _, key = self.scale.scores[score]
            figures[score] = dict(flattened(results))[key]
        curve = [[record["step"], record["dense_miou"]] for record in _dense_scores(RunFolder(folder))]
        content = self.origin(name, seed) | {"figures": figures, "dense_miou_by_step": curve}
        self.results.mkdir(parents=True, exist_ok=True)
        write_text(self._results_path(name, seed), json.dumps(content | describe()) + "\n")

    def make(self, name: str, seed: int) -> Path:
        """Make the run and those that it builds on, and return its folder. An unfinished run resumes."""
        for earlier in self.needs(name):
            self.make(earlier, seed)
        command = self.commands(name, seed)[0]
        if "{random}" in command:
            self._write_random_subset(seed)
        folder = self.work / self.label(name, seed)
        marker = folder / "reproduced.txt"
        made_by = "\n".join([*self.own_data, *self.origin(name, seed)["after"], command])
        if not marker.exists():
            self._call(command, name, seed)
            write_text(marker, made_by)
        elif marker.read_text() != made_by:
            raise SystemExit(f"reproduce: {folder} was made with other settings or images; choose another --work")
        return folder

    def arguments(self, command: str, name: str, seed: int) -> list[str]:
        """Split a command and fill in its placeholders. Of two values for one key, the last is kept."""
        paths = {run: str(self.work / self.label(run, seed)) for run in self.scale.runs} | self.images
        paths |= {"out": paths[name], "random": str(self.work / f"random-{seed}")}
        by_key = {}
        for template in shlex.split(command):
            argument = re.sub(r"{(\w+)}", lambda found: paths[found[1]], template)
            by_key[argument.partition("=")[0]] = argument
        return list(by_key.values())

    def _results_path(self, name: str, seed: int) -> Path:
        return self.results / f"{self.label(name, seed)}.json"

    def _write_random_subset(self, seed: int) -> None:
        folder = self.work / f"random-{seed}"
        if (folder / MANIFEST).exists():
            return
        pool = open_source(self.images["pool"], "POOL")
        chosen = np.random.default_rng(seed).choice(len(pool), self.scale.subset, replace=False)
        write_selection(folder, self.images["pool"], pool, chosen)

    def _call(self, command: str, name: str, seed: int) -> None:
        arguments = self.arguments(command, name, seed)
        print(f"dinotrain {shlex.join(arguments)}", flush=True)
        ended = subprocess.run([*self.launcher, "-m", "dinotrain", *arguments], stdout=subprocess.DEVNULL, check=False)
        if ended.returncode:
            raise SystemExit(f"reproduce: {self.label(name, seed)} failed")


def _training_figures(run: RunFolder) -> dict[str, Any]:
    """The figures that training itself logged, and its cost."""
    last_record = read_records(run.metrics)[-1]
    figures = {name: last_record[name] for name in _LOGGED if name in last_record}

    checkpoint = newest_listed(run)
    assert checkpoint
    images = checkpoint.step * checkpoint.config.batch.size
    figures["tflop"] = images * flops_per_image(checkpoint.config, checkpoint.frozen_teacher) / 1e12

    if dense := _dense_scores(run):
        for name in ("dense_miou", "patch_locality", "cls_patch_similarity"):
            figures[f"first_{name}"] = dense[0][name]
            figures[name] = dense[-1][name]

    alarms = re.findall(r"cls head has collapsed: since step \d+ its targets are (.*?) for all", run.log.read_text())
    figures["alarm"] = alarms[-1] if alarms else "none"
    return figures


def _dense_scores(run: RunFolder) -> list[dict[str, Any]]:
    return [record for record in read_records(run.scores) if "dense_miou" in record]
