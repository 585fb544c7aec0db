"""Which fast paths a run uses: those it had, those that an earlier job found here, or those that win their trials."""

import gc
import hashlib
import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path

import torch

from dinotrain import kernels
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema import ComputeConfig, Config
from dinotrain.distributed import on_all_ranks, on_main_rank_patiently
from dinotrain.errors import UserError, warning
from dinotrain.train.infra.first_contact.messages import Outcome, Question
from dinotrain.train.infra.first_contact.referee import Referee
from dinotrain.train.infra.first_contact.trials import Shapes
from dinotrain.train.infra.runtime import Runtime, find_gpu, triton_obstacle, useful_kernels
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.utils.storage import cache_root

FORMAT = 1
_PACKAGES = ("torch", "triton", "xformers", "torchao")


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
            return cls(**{name: stored[name] for name in cls.__dataclass_fields__})
        except KeyError as error:
            raise UserError(f"{path} is damaged: it lacks {error}") from error


def choose_fast_paths(
    config: Config,
    runtime: Runtime,
    frozen_teacher: NetworkSpec | None = None,
    stored: Path | None = None,
    announce: Callable[[str], None] = lambda line: None,
) -> tuple[Choice | None, list[str]]:
    """The choice, or None if `compute` stays as it is, and lines for the log. Every rank calls it and gets the same.

    `stored` is where a resumed run has its own choice.
    """
    if config.compute.first_contact is False or not (config.compute.first_contact or runtime.device.type == "cuda"):
        return None, []
    machine, shapes = _machine(runtime.device), Shapes.of(config, frozen_teacher)
    is_uniform = all(other == machine for other in on_all_ranks(lambda: machine))

    def choose() -> tuple[Choice | None, list[str]]:
        if not is_uniform:
            return None, [warning("no first contact, because the ranks differ in their GPUs or versions")]
        origin, choice = _find(config, runtime, shapes, machine, stored, announce)
        return choice, [f"{name}, {origin}: {reason}" for name, reason in choice.reasons.items()]

    return on_main_rank_patiently(choose, whole_job=True)


def _find(
    config: Config,
    runtime: Runtime,
    shapes: Shapes,
    machine: dict[str, str | None],
    stored: Path | None,
    announce: Callable[[str], None],
) -> tuple[str, Choice]:
    settings = config.compute
    given = settings.attention, settings.kernels, settings.deterministic
    how = str(runtime.dtype), runtime.float8, runtime.compile, runtime.activation_checkpointing, runtime.world.size == 1
    key = hashlib.sha256(json.dumps([machine, asdict(shapes), given, how]).encode()).hexdigest()[:24]
    kept = Choice.read(stored) if stored and stored.exists() else None
    untried = kept.untried if kept and not settings.deterministic else []
    if kept and kept.key == key and not untried:
        return "as stored with the run", kept
    cached = cache_root() / "first_contact" / f"{key}.json"
    if not kept:
        with suppress(UserError):
            return "as cached", Choice.read(cached)

    backends, names = _candidates(config, runtime, shapes)
    if kept:  # they stay if they are still right, since a faster path would round in another way
        backends = [name for name in dict.fromkeys([kept.attention, "sdpa", *untried]) if name in backends]
        names = [name for name in names if name in (*kept.kernels, *untried)]
    if settings.deterministic:  # a race could end otherwise the next time
        backends = backends[:1]
    timed = [] if settings.deterministic else untried if kept else backends + names
    gc.collect()
    torch.cuda.empty_cache()  # what an earlier phase of the job has left would starve the child
    announce(f"first contact with {machine['gpu']}: trying {', '.join(backends + names) or 'nothing'}")
    best, outcomes = _try_in_turn(backends, names, runtime, shapes, settings, timed)
    used = {best.attention, *best.kernels}
    reasons = {name: _reason(outcome, name in used) for name, outcome in outcomes.items()}
    choice = Choice(
        best.attention,
        list(best.kernels),
        reasons,
        machine,
        key,
        [name for name in outcomes if not outcomes[name].is_final],
    )
    if not kept and not choice.untried:
        with suppress(OSError):  # without a cache, the next job merely tries again
            cached.parent.mkdir(parents=True, exist_ok=True)
            choice.save(cached)
    return "on first contact", choice


def _candidates(config: Config, runtime: Runtime, shapes: Shapes) -> tuple[list[str], list[str]]:
    """The attention back ends and the kernels that the settings leave open."""
    on_gpu, backends = runtime.device.type == "cuda", []
    if config.compute.attention == "auto" and (shapes.student.has_attention or shapes.teacher.has_attention):
        runs = {"sdpa": True, "varlen": on_gpu and runtime.dtype == torch.bfloat16}
        runs["xformers"] = on_gpu and _version("xformers") is not None
        backends = [name for name in runs if runs[name]]
    is_open = config.compute.kernels is None and not triton_obstacle(find_gpu(config.compute, runtime.world))
    return backends, list(useful_kernels(config, runtime)) if is_open else []


def _try_in_turn(
    backends: list[str], names: list[str], runtime: Runtime, shapes: Shapes, settings: ComputeConfig, timed: list[str]
) -> tuple[Runtime, dict[str, Outcome]]:
    """Each is added to the best so far, and must agree with that and beat it. The first meets the plain path."""
    best, outcomes = replace(runtime, attention="math") if backends else runtime, {}
    with closing(Referee()) as referee:
        for name in backends + names:
            if name in backends and best.attention != "math" and name not in timed:
                continue
            fast = replace(best, attention=name) if name in backends else replace(best, kernels=(*best.kernels, name))
            outcome = outcomes[name] = referee.ask(Question(name, fast, best, shapes, settings, name in timed))
            wins = not outcome.fault and outcome.seconds <= outcome.reference_seconds
            # The plain attention is the first to run out of memory, and that says nothing against PyTorch's own.
            if wins or (name == "sdpa" and not outcome.is_final):
                best = fast
    return best, outcomes


def _reason(outcome: Outcome, is_used: bool) -> str:
    if outcome.fault:
        return f"{'used unchecked' if is_used else 'not used'}, because {outcome.fault}"
    times = f"{outcome.seconds * 1e3:.2f} against {outcome.reference_seconds * 1e3:.2f} ms"
    if is_used:
        return "used; it agrees with the reference" + f" and is faster, {times}" * bool(outcome.seconds)
    is_slower = outcome.seconds > outcome.reference_seconds
    return f"not used, because {f'it is slower, {times}' if is_slower else 'another back end is faster'}"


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
