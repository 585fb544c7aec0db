"""Which fast paths a run uses: those it had, those that an earlier job found here, or those that win their trials."""

import gc
import hashlib
import json
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from dinotrain import kernels
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.distributed.calls import on_all_ranks, on_main_rank_patiently
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError, warning
from dinotrain.train.infra.kernel_selection.messages import Outcome, Question
from dinotrain.train.infra.kernel_selection.referee import TIMED_OUT, Referee
from dinotrain.train.infra.kernel_selection.trials import Shapes
from dinotrain.train.infra.runtime import Runtime, find_gpu, triton_obstacle, useful_kernels
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.utils.heartbeat import heartbeat
from dinotrain.utils.storage import cache_root

FORMAT = 1
_PACKAGES = ("torch", "triton", "xformers", "torchao")
_MARGIN, _ROUNDS_TO_WIN = 0.01, 0.75  # a path must save more than this share of the time in this share of the rounds


@dataclass(frozen=True)
class Choice:
    attention: str
    kernels: list[str]
    reasons: dict[str, str]  # by fast path
    machine: dict[str, str | None]  # the GPU and the versions
    key: str  # of all that the trials depend on
    untried: list[str] = field(default_factory=list)  # for lack of time or memory, which a later start may have

    def applied_to(self, runtime: Runtime) -> Runtime:
        return replace(runtime, attention=self.attention, kernels=tuple(self.kernels))

    def save(self, path: Path) -> None:
        write_manifest(path, FORMAT, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Choice":
        stored = read_manifest(path, FORMAT)
        stored.setdefault("untried", [])
        try:
            choice = cls(**{name: stored[name] for name in cls.__dataclass_fields__})
        except KeyError as error:
            raise UserError(f"{path} is damaged: it lacks {error}") from error
        # Earlier releases stored some timeouts as verdicts.
        timed_out = [name for name, reason in choice.reasons.items() if TIMED_OUT in reason]
        return replace(choice, untried=list(dict.fromkeys(choice.untried + timed_out)))


class _Known(NamedTuple):
    origin: str
    choice: Choice


class _Trials(NamedTuple):
    """What the main rank has found it must try."""

    backends: list[str]
    names: list[str]  # of kernels
    timed: list[str]  # the others need only agree
    may_be_cached: bool  # a resume tries only some paths


class _TrialSetup(NamedTuple):
    """Where one rank runs them."""

    referee: Referee
    runtime: Runtime
    shapes: Shapes
    settings: ComputeConfig


def choose_fast_paths(
    config: Config,
    runtime: Runtime,
    frozen_teacher: NetworkSpec | None = None,
    stored: Path | None = None,
    announce: Callable[[str], None] = lambda line: None,
    shapes: Shapes | None = None,
) -> tuple[Choice | None, list[str]]:
    """The choice, or None if `compute` stays as it is, and lines for the log. Every rank calls it and gets the same.

    `stored` is where a resumed run has its own choice. `shapes` are those of the config's step, unless given.
    """
    if config.compute.first_contact is False or not (config.compute.first_contact or runtime.device.type == "cuda"):
        return None, []
    machine, shapes = _machine(runtime.device), shapes or Shapes.of(config, frozen_teacher)
    is_uniform = all(other == machine for other in on_all_ranks(lambda: machine))
    key = _key(config.compute, runtime, shapes, machine)
    # The other student groups wait in both calls, so each group must make both.
    plan = on_main_rank_patiently(
        lambda: _plan(config, runtime, shapes, key, stored) if is_uniform else None, whole_job=True
    )
    setup = _TrialSetup(Referee(config.health.timeout_s), runtime, shapes, config.compute)

    def choose() -> tuple[Choice | None, list[str]]:
        if plan is None:
            return None, [warning("no first contact, because the ranks differ in their GPUs or versions")]
        if isinstance(plan, _Known):
            origin, choice = plan
        else:
            origin, choice = "on first contact", _choose_by_trials(plan, setup, machine, key, announce)
        return choice, [f"{name}, {origin}: {reason}" for name, reason in choice.reasons.items()]

    if isinstance(plan, _Trials):
        gc.collect()
        torch.cuda.empty_cache()  # what an earlier phase of the job has left would starve the child
    with _compiling_along(plan, setup) if isinstance(plan, _Trials) and not is_main() else nullcontext():
        return on_main_rank_patiently(choose, whole_job=True)


def _key(settings: ComputeConfig, runtime: Runtime, shapes: Shapes, machine: dict[str, str | None]) -> str:
    given = settings.attention, settings.kernels, settings.deterministic
    how = str(runtime.dtype), runtime.float8, runtime.compile, runtime.activation_checkpointing, runtime.world.size == 1
    return hashlib.sha256(json.dumps([machine, asdict(shapes), given, how]).encode()).hexdigest()[:24]


def _cache_path(key: str) -> Path:
    return cache_root() / "first_contact" / f"{key}.json"


def _plan(config: Config, runtime: Runtime, shapes: Shapes, key: str, stored: Path | None) -> _Known | _Trials:
    settings = config.compute
    kept = Choice.read(stored) if stored and stored.exists() else None
    untried = kept.untried if kept and not settings.deterministic else []
    if kept and kept.key == key and not untried:
        return _Known("as stored with the run", kept)
    if not kept:
        with suppress(UserError):
            cached = Choice.read(_cache_path(key))
            if not cached.untried:
                return _Known("as cached", cached)

    backends, names = _candidates(config, runtime, shapes)
    if kept:  # they stay if they are still right, since a faster path would round in another way
        backends = [name for name in dict.fromkeys([kept.attention, "sdpa", *untried]) if name in backends]
        names = [name for name in names if name in (*kept.kernels, *untried)]
    if settings.deterministic:  # a race could end otherwise the next time
        backends = backends[:1]
    timed = [] if settings.deterministic else untried if kept else backends + names
    return _Trials(backends, names, timed, may_be_cached=not kept)


def _choose_by_trials(
    trials: _Trials, setup: _TrialSetup, machine: dict[str, str | None], key: str, announce: Callable[[str], None]
) -> Choice:
    line = f"first contact with {machine['gpu']}: trying {', '.join(trials.backends + trials.names) or 'nothing'}"
    if setup.runtime.compile:
        line += "; each compiles a block, which takes minutes in all unless the compiler's cache has them"
    announce(line)
    best, outcomes = _try_in_turn(trials, setup, announce)
    used = {best.attention, *best.kernels}
    reasons = {name: _reason(outcome, name in used) for name, outcome in outcomes.items()}
    untried = [name for name, outcome in outcomes.items() if not outcome.is_final]
    choice = Choice(best.attention, list(best.kernels), reasons, machine, key, untried)
    if trials.may_be_cached and not untried:
        with suppress(OSError):  # without a cache, the next job merely tries again
            _cache_path(key).parent.mkdir(parents=True, exist_ok=True)
            choice.save(_cache_path(key))
    return choice


@contextmanager
def _compiling_along(trials: _Trials, setup: _TrialSetup) -> Iterator[None]:
    """Runs the main rank's trials here too, only to fill the compiler's cache, which has entries for each GPU.

    Otherwise this rank would begin to compile when the main rank has finished.
    """
    thread = threading.Thread(target=_try_in_turn, args=(trials, setup, lambda line: None), daemon=True)
    thread.start()
    try:
        yield
    finally:
        setup.referee.cancel()
        thread.join()


def _candidates(config: Config, runtime: Runtime, shapes: Shapes) -> tuple[list[str], list[str]]:
    """The attention back ends and the kernels that the settings leave open."""
    on_gpu, backends = runtime.device.type == "cuda", []
    if config.compute.attention == "auto" and (shapes.student.has_attention or shapes.teacher.has_attention):
        runs = {"sdpa": True, "varlen": on_gpu and runtime.dtype == torch.bfloat16}
        runs["xformers"] = on_gpu and _version("xformers") is not None
        backends = [name for name in runs if runs[name]]
    is_open = config.compute.kernels is None and not triton_obstacle(find_gpu(config.compute, runtime.world))
    return backends, list(useful_kernels(config, runtime, shapes.trains)) if is_open else []


def _try_in_turn(
    trials: _Trials, setup: _TrialSetup, announce: Callable[[str], None]
) -> tuple[Runtime, dict[str, Outcome]]:
    """Each is added to the best so far, and must agree with that and beat it. The first meets the plain path."""
    best = replace(setup.runtime, attention="math") if trials.backends else setup.runtime
    paths = trials.backends + trials.names
    outcomes = {}
    with closing(setup.referee):
        for number, name in enumerate(paths, 1):
            is_backend, is_timed = name in trials.backends, name in trials.timed
            if is_backend and best.attention != "math" and not is_timed:
                continue
            fast = replace(best, attention=name) if is_backend else replace(best, kernels=(*best.kernels, name))
            announce(f"checking {name} ({number} of {len(paths)})")
            with heartbeat(f"checking {name}", announce):
                outcomes[name] = setup.referee.ask(Question(name, fast, best, setup.shapes, setup.settings, is_timed))
            if _wins(name, outcomes[name]):
                best = fast
    return best, outcomes


def _wins(name: str, outcome: Outcome) -> bool:
    if outcome.fault:  # the plain attention is the first to run out of memory, which says nothing against PyTorch's own
        return name == "sdpa" and not outcome.is_final
    if not outcome.seconds:
        return True
    if name == "sdpa":  # it needs far less memory, so the margin is on its side
        return not _is_clearly_faster(outcome.reference_seconds, outcome.seconds)
    return _is_clearly_faster(outcome.seconds, outcome.reference_seconds)


def _is_clearly_faster(seconds: Sequence[float], other_seconds: Sequence[float]) -> bool:
    rounds_won = sum(own < (1 - _MARGIN) * other for own, other in zip(seconds, other_seconds, strict=True))
    return rounds_won >= _ROUNDS_TO_WIN * len(seconds)


def _reason(outcome: Outcome, is_used: bool) -> str:
    if outcome.fault:
        return f"{'used unchecked' if is_used else 'not used'}, because {outcome.fault}"
    if not outcome.seconds:
        return "used; it agrees with the reference" if is_used else "not used, because another back end is faster"
    own, reference = statistics.median(outcome.seconds), statistics.median(outcome.reference_seconds)
    times = f"{own * 1e3:.2f} against {reference * 1e3:.2f} ms"
    is_faster = _is_clearly_faster(outcome.seconds, outcome.reference_seconds)
    if is_used:
        return f"used; it agrees with the reference and is {'faster' if is_faster else 'not clearly slower'}, {times}"
    if is_faster:
        return "not used, because another back end is faster"
    return f"not used, because it is {'slower' if own > reference else 'not clearly faster'}, {times}"


def _machine(device: torch.device) -> dict[str, str | None]:
    sources = b"".join(path.read_bytes() for path in sorted(Path(kernels.__file__).parent.glob("*.py")))
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        "cuda": torch.version.cuda,
        "cudnn": str(torch.backends.cudnn.version()) if device.type == "cuda" else None,
        **{package: _version(package) for package in _PACKAGES},
        "kernels": hashlib.sha256(sources).hexdigest()[:12],
    }


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
