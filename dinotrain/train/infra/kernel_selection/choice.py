"""Chooses a run's fast paths: those stored with the run, those in the cache, or those that pass the start-up check."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.distributed.calls import on_all_ranks, on_main_rank_patiently
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import warning
from dinotrain.train.infra.kernel_selection.check_process import CheckProcess
from dinotrain.train.infra.kernel_selection.messages import CheckRequest, CheckResult
from dinotrain.train.infra.kernel_selection.selection import (
    Choice,
    Machine,
    describe_machine,
    read_from_cache,
    selection_key,
    write_to_cache,
)
from dinotrain.train.infra.kernel_selection.verdicts import describe_verdict, has_passed
from dinotrain.train.infra.kernel_selection.workloads import WorkloadShapes
from dinotrain.train.infra.runtime import Runtime, find_gpu, triton_obstacle, useful_kernels
from dinotrain.utils.stalls import heartbeat

Announce = Callable[[str], None]  # shows a line of progress


class _Reuse(NamedTuple):
    """An earlier selection that still holds."""

    origin: str  # for the log
    selection: Choice


class _CheckList(NamedTuple):
    """The fast paths that must be checked."""

    backends: list[str]  # of attention
    kernels: list[str]
    timed: list[str]  # These must also be faster. The others need only agree with their reference.
    may_be_cached: bool  # False for a resume, which checks only some paths


def choose_fast_paths(
    config: Config,
    runtime: Runtime,
    frozen_teacher: NetworkSpec | None = None,
    stored: Path | None = None,
    announce: Announce = lambda line: None,
    shapes: WorkloadShapes | None = None,
) -> tuple[Choice | None, list[str]]:
    """Return the selection, or None if `runtime` stays as it is, and lines for the log.

    Every rank calls this and gets the same answer. `stored` is the file with a resumed run's selection. `shapes`
    defaults to those of the config's training step.
    """
    is_wanted = config.compute.first_contact
    if is_wanted is None:
        is_wanted = runtime.device.type == "cuda"
    if not is_wanted:
        return None, []

    machine = describe_machine(runtime.device)
    check = _StartupCheck(
        config,
        runtime,
        shapes or WorkloadShapes.of(config, frozen_teacher),
        machine,
        CheckProcess(config.health.timeout_s),
    )
    ranks_are_alike = all(other == machine for other in on_all_ranks(lambda: machine))
    # The ranks of other students wait in both of these collective calls, so every group must make both.
    plan = on_main_rank_patiently(lambda: check.plan(stored) if ranks_are_alike else None, whole_job=True)
    with ExitStack() as background:
        if isinstance(plan, _CheckList):
            gc.collect()
            torch.cuda.empty_cache()  # The child needs the memory that an earlier phase of the job has left cached.
            if not is_main():
                background.enter_context(check.warming_compiler_cache(plan))
        return on_main_rank_patiently(lambda: check.carry_out(plan, announce), whole_job=True)


@dataclass(frozen=True)
class _StartupCheck:
    """The start-up check on one rank. Only the main rank's results count."""

    config: Config
    runtime: Runtime
    shapes: WorkloadShapes
    machine: Machine
    process: CheckProcess

    @property
    def key(self) -> str:
        return selection_key(self.config.compute, self.runtime, self.shapes, self.machine)

    def plan(self, stored: Path | None) -> _Reuse | _CheckList:
        previous = Choice.read(stored) if stored and stored.exists() else None
        plan = self._plan_resume(previous) if previous else self._plan_new_run()
        if isinstance(plan, _CheckList) and self.config.compute.deterministic:
            # Timing could choose differently the next time, so a deterministic run takes whatever agrees.
            return plan._replace(backends=plan.backends[:1], timed=[])
        return plan

    def carry_out(self, plan: _Reuse | _CheckList | None, announce: Announce) -> tuple[Choice | None, list[str]]:
        if plan is None:
            return None, [warning("there is no start-up check, because the ranks differ in their GPUs or versions")]
        if isinstance(plan, _Reuse):
            origin, selection = plan
        else:
            origin = "in the start-up check"
            selection = self._select(plan, announce)
        return selection, [f"{name}, {origin}: {reason}" for name, reason in selection.reasons.items()]

    @contextmanager
    def warming_compiler_cache(self, check_list: _CheckList) -> Iterator[None]:
        """Run the main rank's checks on this rank too, because the compiler's cache has entries for each GPU.

        Otherwise this rank would only begin to compile when the main rank has finished.
        """
        thread = threading.Thread(target=self._check_in_turn, args=(check_list, lambda line: None), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.process.cancel()
            thread.join()

    def _plan_new_run(self) -> _Reuse | _CheckList:
        cached = read_from_cache(self.key)
        if cached:
            return _Reuse("as cached", cached)
        backends = self._candidate_backends()
        kernels = self._candidate_kernels()
        return _CheckList(backends, kernels, timed=backends + kernels, may_be_cached=True)

    def _plan_resume(self, previous: Choice) -> _Reuse | _CheckList:
        """The run keeps its paths as long as they are correct, because a faster path would round differently."""
        untried = [] if self.config.compute.deterministic else previous.untried
        if previous.key == self.key and not untried:
            return _Reuse("as stored with the run", previous)
        candidates = self._candidate_backends()
        backends = [name for name in dict.fromkeys([previous.attention, "sdpa", *untried]) if name in candidates]
        kernels = [name for name in self._candidate_kernels() if name in (*previous.kernels, *untried)]
        return _CheckList(backends, kernels, timed=untried, may_be_cached=False)

    def _candidate_backends(self) -> list[str]:
        """The attention back ends that can run here, unless the settings name one."""
        has_attention = self.shapes.student.has_attention or self.shapes.teacher.has_attention
        if self.config.compute.attention != "auto" or not has_attention:
            return []
        backends = ["sdpa"]
        if self.runtime.device.type == "cuda":
            if self.runtime.dtype == torch.bfloat16:
                backends.append("varlen")
            if self.machine["xformers"] is not None:
                backends.append("xformers")
        return backends

    def _candidate_kernels(self) -> list[str]:
        """The kernels that can run here and have work to do, unless the settings list some."""
        settings = self.config.compute
        if settings.kernels is not None or triton_obstacle(find_gpu(settings, self.runtime.world)):
            return []
        return list(useful_kernels(self.config, self.runtime, self.shapes.trains))

    def _select(self, check_list: _CheckList, announce: Announce) -> Choice:
        names = ", ".join(check_list.backends + check_list.kernels) or "nothing"
        line = f"start-up check on {self.machine['gpu']}: trying {names}"
        if self.runtime.compile:
            line += "; each compiles a block, which takes minutes in all unless the compiler's cache has them"
        announce(line)

        best, results = self._check_in_turn(check_list, announce)
        used = {best.attention, *best.kernels}
        reasons = {name: describe_verdict(result, name in used) for name, result in results.items()}
        untried = [name for name, result in results.items() if not result.is_final]
        selection = Choice(best.attention, list(best.kernels), reasons, self.machine, self.key, untried)
        if check_list.may_be_cached and not untried:
            write_to_cache(selection)
        return selection

    def _check_in_turn(self, check_list: _CheckList, announce: Announce) -> tuple[Runtime, dict[str, CheckResult]]:
        """Add each fast path to the best runtime so far, which is its reference, and keep it if it passes."""
        best = replace(self.runtime, attention="math") if check_list.backends else self.runtime
        names = check_list.backends + check_list.kernels
        results = {}
        with closing(self.process):
            for number, name in enumerate(names, 1):
                is_timed = name in check_list.timed
                if name not in check_list.backends:
                    fast = replace(best, kernels=(*best.kernels, name))
                elif is_timed or best.attention == "math":
                    fast = replace(best, attention=name)
                else:
                    continue  # An untimed back end is only a fallback, and an earlier one has passed.
                announce(f"checking {name} ({number} of {len(names)})")
                request = CheckRequest(name, fast, best, self.shapes, self.config.compute, is_timed)
                with heartbeat(f"checking {name}", announce):
                    results[name] = self.process.check(request)
                if has_passed(name, results[name]):
                    best = fast
        return best, results
