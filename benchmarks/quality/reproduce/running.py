"""Makes a run and what it needs, scores it, and keeps its commands and figures as JSON. What is done is not redone."""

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
    images: dict[str, str]
    work: Path
    results: Path
    overrides: Sequence[str]  # for every training
    starter: Sequence[str] = (sys.executable,)
    own_data: Sequence[str] = ()  # the user's images, which results of other images must not stand for

    def label(self, name: str, seed: int) -> str:
        return name if self.scale.runs[name].is_shared else f"{name}-{seed}"

    def needs(self, name: str) -> list[str]:
        return [one for one in re.findall(r"{(\w+)}", self.scale.runs[name].command) if one in self.scale.runs]

    def chain(self, name: str) -> list[str]:
        """The runs that this one builds on, in order, and itself."""
        return list(dict.fromkeys([*(one for earlier in self.needs(name) for one in self.chain(earlier)), name]))

    def origin(self, name: str, seed: int) -> dict[str, list[str]]:
        """All that its figures depend on."""
        after = [self.commands(one, seed)[0] for one in self.chain(name)[:-1]]
        return {"data": list(self.own_data), "after": after, "commands": self.commands(name, seed)}

    def commands(self, name: str, seed: int) -> list[str]:
        """With the folders still as names, so that they are the same on every machine."""
        run = self.scale.runs[name]
        own = f"run.dir={{out}} {shlex.join(self.overrides)}" if run.command.startswith("train") else "out={out}"
        scoring = (f"eval model={{out}} {self.scale.scores[one][0]} out={{out}}/{one}" for one in run.scores)
        lines = f"{run.command} seed={0 if run.is_shared else seed} {own}", *scoring
        return [" ".join(line.split()) for line in lines]

    def stored(self, name: str, seed: int) -> dict[str, Any] | None:
        path = self.results / f"{self.label(name, seed)}.json"
        content = json.loads(path.read_text()) if path.exists() else {}
        return content if all(content.get(key) == own for key, own in self.origin(name, seed).items()) else None

    def measure(self, name: str, seed: int) -> None:
        if self.stored(name, seed):
            return
        folder, (_, *scoring) = self.make(name, seed), self.commands(name, seed)
        figures = _of_training(RunFolder(folder))
        if "{low}" in self.scale.runs[name].command:  # a finish costs its start too
            figures["tflop"] += _of_training(RunFolder(self.make("low", seed)))["tflop"]
        for score, command in zip(self.scale.runs[name].scores, scoring, strict=True):
            self._call(command, name, seed)
            results = json.loads((folder / score / "results.json").read_text())
            figures[score] = dict(flattened(results))[self.scale.scores[score][1]]
        curves = [
            [one["step"], one["dense_miou"]] for one in read_records(RunFolder(folder).scores) if "dense_miou" in one
        ]
        content = self.origin(name, seed) | {"figures": figures, "dense_miou_by_step": curves}
        self.results.mkdir(parents=True, exist_ok=True)
        write_text(self.results / f"{self.label(name, seed)}.json", json.dumps(content | describe()) + "\n")

    def make(self, name: str, seed: int) -> Path:
        """The command resumes by itself, and ends at once if it has finished."""
        for earlier in self.needs(name):
            self.make(earlier, seed)
        folder, command = self.work / self.label(name, seed), self.commands(name, seed)[0]
        if "{random}" in command and not (self.work / f"random-{seed}" / MANIFEST).exists():
            pool = open_source(self.images["pool"], "POOL")
            chosen = np.random.default_rng(seed).choice(len(pool), self.scale.subset, replace=False)
            write_selection(self.work / f"random-{seed}", self.images["pool"], pool, chosen)
        made_by = "\n".join([*self.own_data, *self.origin(name, seed)["after"], command])
        if not (done := folder / "reproduced.txt").exists():
            self._call(command, name, seed)
            write_text(done, made_by)
        elif done.read_text() != made_by:
            raise SystemExit(f"reproduce: {folder} was made with other settings or images; choose another --work")
        return folder

    def words(self, command: str, name: str, seed: int) -> list[str]:
        paths = {one: str(self.work / self.label(one, seed)) for one in self.scale.runs} | self.images
        paths |= {"out": paths[name], "random": str(self.work / f"random-{seed}")}
        words = [re.sub(r"{(\w+)}", lambda found: paths[found[1]], word) for word in shlex.split(command)]
        return list({word.partition("=")[0]: word for word in words}.values())  # the last value holds

    def _call(self, command: str, name: str, seed: int) -> None:
        words = self.words(command, name, seed)
        print(f"dinotrain {shlex.join(words)}", flush=True)
        if subprocess.run(
            [*self.starter, "-m", "dinotrain", *words], stdout=subprocess.DEVNULL, check=False
        ).returncode:
            raise SystemExit(f"reproduce: {self.label(name, seed)} failed")


def _of_training(run: RunFolder) -> dict[str, Any]:
    saved, logged = newest_listed(run), read_records(run.metrics)[-1]
    assert saved
    figures = {name: logged[name] for name in _LOGGED if name in logged}
    figures["tflop"] = saved.step * saved.config.batch.size * flops_per_image(saved.config, saved.frozen_teacher) / 1e12
    alarms = re.findall(r"cls head has collapsed: since step \d+ its targets are (.*?) for all", run.log.read_text())
    if dense := [one for one in read_records(run.scores) if "dense_miou" in one]:
        for name in ("dense_miou", "patch_locality", "cls_patch_similarity"):
            figures |= {f"first_{name}": dense[0][name], name: dense[-1][name]}
    return figures | {"alarm": alarms[-1] if alarms else "none"}
