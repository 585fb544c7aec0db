"""What keeps programs and logs of release 0.1 working: the old names of modules and of what they held, and a reader
for logs that have no `events.jsonl` beside them. No other code uses the old names."""

import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


def _table(text: str) -> dict[str, list[str]]:
    return {old: new.split("+") for old, new in (pair.split(":") for pair in text.split())}


# Each old module, and where its names are now. One that lists itself is still there, and has lost or renamed some.
_MODULES = _table("""
    cli_help:cli.help  host:utils.host  interfaces:utils.interfaces  open_files:utils.open_files
    parallel:utils.processes  stopping:utils.signals  distributed:distributed+utils.torch_internals
    config.ranks:config.ranks  config.schedule:config.schedule
    data.arrays:data.decode.arrays+data.decode.tiff  data.pixels:data.decode.pixels  data.colour:data.augment.colour
    data.colour_draws:data.augment.colour_draws  data.crops:data.augment.crops  data.masks:data.augment.masks
    data.course:data.sampling.progress  data.order:data.sampling.order  data.randomness:data.sampling.randomness
    data.sizes:data.sampling.sizes  data.shards.scan:data.shards.scan+data.shards.samples
    data.shards.storage:utils.storage  eval.monitor:eval.online  objectives.signs:objectives.diagnostics
    objectives.terms:objectives.losses+retired  optim.ema:optim.ema  optim.groups:optim.groups
    optim.schedules:optim.schedules  runs.index:runs.index+retired
    runs.files:utils.files  train.anchor:train.start.gram_teacher  train.compute:train.infra.runtime+devices
    train.health:train.monitor.health  train.learner:train.state  train.loop:train.trainer
    train.out_of_memory:train.infra.out_of_memory  train.pace:train.monitor.throughput
    train.reporter:train.loggers.console  train.resume:train.start.changes  train.scoring:train.monitor.evaluator
    train.sharding:train.infra.parallelize  train.shared_teacher:train.distill.shared_teacher
    train.spikes:train.monitor.spikes  train.step:train.step  train.stragglers:train.monitor.stragglers
    train.teacher_heads:train.distill.teacher_heads  train.teams:train.distill.student_groups
    train.tracking:train.loggers  train.unreadable:train.monitor.bad_images  train.watchdog:train.monitor.watchdog
    train.work:train.infra.flops  launch.awaited:launch.dependencies  launch.blame:launch.bad_nodes
    launch.footprint:launch.memory+launch.hardware  launch.watch:launch.status
""")
_NAMES = _table("""
    Blame:FailureCause  Card:GpuInfo  Compute:Runtime  Course:DataProgress  Curve:Schedule  KnnMonitor:OnlineKnn
    Learner:TrainState  Lesson:TeacherTargets  Loop:Trainer  Meter:Throughput  Monitor:OnlineEvaluation
    Reporter:Console  Role:ParamGroup  Scoring:Evaluator  Span:Duration  Team:StudentGroup  Tracker:Loggers
    UnreadableImages:BadImages  build_monitor:build_evaluation  check_rank_count:check_world_size
    choose_compute:choose_runtime  concatenate_ranks:all_gather  dense_signs:dense_diagnostics
    find_blame:find_failure_cause  find_card:find_gpu  group_by_role:param_groups  in_teams:in_student_groups
    join_ranks:all_gather_rows  join_team:join_student_group  largest_over_teams:max_over_students
    layer_rates:layer_lr_scales  logsumexp_over_ranks:all_reduce_logsumexp  peak_rate:peak_lr  place:parallelize
    plan_teams:plan_student_groups  rank_count:group_world_size  rank_number:group_rank  release:reshard
    sum_over_ranks:all_reduce_sum  sum_over_shards:all_reduce_over_shards  target_signs:target_diagnostics
    teacher_picks:teacher_patch_indices  update_average:update_ema
""")


def keep_old_names() -> None:
    sys.meta_path.insert(0, _Finder())
    for old in _MODULES:  # those that `import dinotrain` has loaded already
        if module := sys.modules.get(f"dinotrain.{old}"):
            _forward(module)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("dinotrain.") or (old := name.removeprefix("dinotrain.")) not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path) if old in _MODULES[old] else ModuleSpec(name, None)
        if spec:
            spec.loader = _Loader(name, spec.origin or "")
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        _forward(module)


def _forward(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_find, module.__name__)


def _find(module: str, name: str) -> Any:
    (new,) = _NAMES.get(name, [name])
    for place in _MODULES[module.removeprefix("dinotrain.")] if not name.startswith("__") else ():
        if new in (names := vars(importlib.import_module(f"dinotrain.{place}"))):
            return names[new]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def events_in_old_log(log: Path) -> Iterator[tuple[str, str, str, int | None, bool]]:
    """The fields of `runs.events.Event`, from the wording of each line but those with a step's figures."""
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for when, what in (
            one.groups() for one in map(re.compile(r"(\d\S+ \d\S+) (?!step \d)(.*)").match, file) if one
        ):
            resumed = re.fullmatch(r"resuming from step (\d+)", what)
            problem = re.match(r"(?:job \d+: )?(warning|error): ", what)
            kind = problem[1] if problem else "resume" if resumed else "stop" if re.match(r"SIG\w+: ", what) else "note"
            yield when, what, kind, int(resumed[1]) if resumed else None, what.endswith("; requeuing")
