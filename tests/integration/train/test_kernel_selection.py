"""The start-up check, on the CPU with Triton's interpreter. Faults are planted in the child process as it starts."""

import json
import os
import pickle
import textwrap
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from dinotrain import load_config
from dinotrain.distributed.ranks import World
from dinotrain.train.infra.kernel_selection import check_process, child
from dinotrain.train.infra.kernel_selection.choice import choose_fast_paths
from dinotrain.train.infra.kernel_selection.messages import CheckRequest, CheckResult, Stage
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.utils import stalls
from tests.support.processes import torchrun
from tests.support.run_outputs import losses
from tests.support.toy import AT_PEAK_LR, toy_config

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")
SETTINGS = [*AT_PEAK_LR, "run.steps=3", "model.layer_scale=0.5", "model.drop_path=0.3", "model.depth=1"]
CONTACT = [*SETTINGS, "compute.first_contact=true"]
ONLY_NORM = ["model.position=table", "model.ffn=swiglu", "optim.name=sgd", "compute.attention=sdpa"]
PRELUDE = """
import ctypes, os, sys, time
if any("kernel_selection.child" in word for word in sys.orig_argv):
    from dinotrain.kernels import norm_triton
    from dinotrain.kernels.fused_block import FusedBlock
    from dinotrain.kernels.triton_block import TritonNormBlock
    backward, forward = norm_triton.backward, FusedBlock.forward

    def slow_unless_fused(self, *arguments):
        time.sleep(0 if isinstance(self, TritonNormBlock) else 1)
        return forward(self, *arguments)
"""
HANGING_CHILD = """
import sys, time
from multiprocessing.connection import Connection
connection = Connection(int(sys.orig_argv[-1]))
connection.send_bytes({!r})
time.sleep(3600)
"""
SLOW_REFERENCE = "FusedBlock.forward = slow_unless_fused"
PLANTED = {
    "wrong": ("backward(*arguments, **options), arguments[2].mul_(1.01)", "differs from the reference by"),
    "crashing": ("ctypes.string_at(0)", "it crashed with SIGSEGV"),
    "raising": ("1 / 0", "it failed: ZeroDivisionError"),
    "hanging": ("time.sleep(3600)", "it gave no answer in 30 s"),
    "slow": ("time.sleep(3) or backward(*arguments, **options)", "it is slower"),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return lambda *lines: (site / "sitecustomize.py").write_text(PRELUDE + textwrap.indent("\n".join(lines), "    "))


def choice(run):
    return json.loads((run / "fast_paths.json").read_text())


def log(run):
    return (run / "train.log").read_text()


@on_the_cpu
@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * (name == "hanging")) for name in PLANTED]
)
def test_training_goes_on_by_the_reference_and_says_why(train, plant, fault):
    body, reason = PLANTED[fault]
    plant(
        SLOW_REFERENCE, f"norm_triton.backward = lambda *arguments, **options: ({body})"
    )  # without its fault it would win
    run = train("run", *CONTACT, *ONLY_NORM)
    (line,) = [line for line in log(run).splitlines() if "norm, in the start-up check: not used, because" in line]
    assert reason in line and choice(run)["kernels"] == []
    assert losses(run) == losses(train("plain", *SETTINGS, *ONLY_NORM))


@on_the_cpu
def test_the_other_paths_are_still_tried_after_a_crash(train, plant):
    plant("norm_triton.backward = lambda *arguments, **options: os.abort()")
    reasons = choice(train("run", *CONTACT))["reasons"]
    assert list(reasons) == ["sdpa", "norm", "gelu", "rope", "adamw"] and "SIGABRT" in reasons["norm"]
    assert all("it is slower" in reasons[name] for name in ("gelu", "rope", "adamw"))  # but right, in the interpreter


@on_the_cpu
def test_a_winner_is_the_same_on_all_ranks_cached_kept_on_resume_and_overridden(train, overrides_for, plant, tmp_path):
    settings, run = [*CONTACT, *ONLY_NORM], tmp_path / "run"
    # The ranks compile at the same time: each one's child goes on only once the other has started too.
    meeting = [
        f"open(f'{tmp_path}/child_{{os.environ[\"RANK\"]}}', 'w').close()",
        f"while not all(os.path.exists(f'{tmp_path}/child_{{rank}}') for rank in range(2)): time.sleep(0.05)",
    ]
    plant(SLOW_REFERENCE, *meeting)
    torchrun(
        2, "-m", "tests.support.fast_paths_script", tmp_path, "train", *overrides_for("run", *settings, "run.stop_at=1")
    )
    assert [(tmp_path / f"rank_{rank}").read_text() for rank in range(2)] == ["sdpa norm"] * 2
    assert "norm, in the start-up check: used; it agrees with the reference and is faster" in log(run)

    plant()  # from here on it would lose a race
    train("run", *settings, "run.stop_at=2")
    assert log(run).count("norm, in the start-up check: used; it agrees with the reference\n") == 1  # on fewer ranks
    plant("os._exit(1)")  # and from here on any trial would fail
    train("run", *settings)
    assert "norm, as stored with the run: used" in log(run) and log(run).count("kernels: norm") == 3

    torchrun(2, "-m", "dinotrain", "train", *overrides_for("second", *settings, "run.steps=1"))
    assert "norm, as cached: used" in log(tmp_path / "second")
    assert choice(train("overridden", *settings, "compute.kernels=[]"))["kernels"] == []


@on_the_cpu
def test_what_could_not_be_tried_is_not_cached_and_is_tried_on_resume(train, plant, cache, monkeypatch):
    plant("time.sleep(3600)")
    monkeypatch.setattr(check_process, "TOTAL_S", 1)
    found = choice(train("run", *CONTACT))
    assert (found["attention"], found["kernels"]) == ("sdpa", []) and not list(cache.glob("first_contact/*"))
    assert found["reasons"]["sdpa"] == "used unchecked, because the reference gave no answer in 1 s"
    assert found["reasons"]["adamw"] == "not used, because the 1 s for the start-up check were spent"
    plant()
    monkeypatch.setattr(check_process, "TOTAL_S", 120)
    found = choice(train("run", *CONTACT))
    assert not found["untried"] and "it is slower" in found["reasons"]["adamw"]


@on_the_cpu
@pytest.mark.parametrize(("compiles", "limit_s"), [(False, 1), (True, 2)], ids=["running", "compiling"])
def test_a_timeout_comes_before_the_watchdogs_and_is_no_verdict(plant, tmp_path, cache, monkeypatch, compiles, limit_s):
    (tmp_path / "site/sitecustomize.py").write_text(HANGING_CHILD.format(pickle.dumps(Stage(compiles))))
    monkeypatch.setattr(check_process, "STAGE_S", 1)
    monkeypatch.setattr(stalls, "BEAT_S", 0.1)
    config, shown = toy_config("dinov3_vits16", *CONTACT, "compute.kernels=[]", "health.timeout_s=3"), []
    found, _ = choose_fast_paths(config, choose_runtime(config, World(), None), announce=shown.append)
    assert found.reasons == {"sdpa": f"used unchecked, because it gave no answer in {limit_s} s"}
    assert (found.attention, found.untried) == ("sdpa", ["sdpa"]) and not list(cache.glob("first_contact/*"))
    assert shown[1] == "checking sdpa (1 of 1)" and shown[2].startswith("still checking sdpa, after")


@pytest.fixture
def trials(monkeypatch):
    """Answers in place of the child, from a table of each path's times in rounds where the reference takes 1 s."""
    times = {}

    def ask(self, question):
        seconds = times.get(question.name, (2.0,))
        return CheckResult(None, seconds, (1.0,) * len(seconds)) if question.is_timed else CheckResult()

    def choose(*overrides, stored=None, **given):
        times.update(given)
        config = toy_config("dinov3_vits16", "compute.first_contact=true", *overrides)
        return choose_fast_paths(config, choose_runtime(config, World(), None), stored=stored)[0]

    monkeypatch.setattr(check_process.CheckProcess, "check", ask)
    return choose


@on_the_cpu
def test_a_path_must_win_by_a_margin_in_most_rounds(trials):
    found = trials(sdpa=(1.005,) * 4, norm=(0.995,) * 4, gelu=(0.9, 1.05, 0.9, 1.05), rope=(0.97, 0.98, 1.3, 0.97))
    assert (found.attention, found.kernels) == ("sdpa", ["rope"])
    assert found.reasons["norm"] == "not used, because it is not clearly faster, 995.00 against 1000.00 ms"


@on_the_cpu
@pytest.mark.parametrize("winner", ["float8", "float8_cublas"])
def test_both_forms_of_the_float8_products_are_timed(trials, winner):
    found = trials("compute.precision=bf16", "compute.float8=rowwise", **{winner: (0.9,)})
    assert found.kernels == [winner] and {"float8", "float8_cublas"} <= set(found.reasons)


@on_the_cpu
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_timeout_that_an_earlier_release_stored_as_a_verdict_is_tried_again(trials, cache, is_resumed):
    trials()
    (path,) = cache.glob("first_contact/*")
    stored = json.loads(path.read_text())
    assert (stored["attention"], stored["untried"]) == ("math", [])
    assert trials(sdpa=(0.5,)).attention == "math"  # a true verdict stays
    stored["reasons"]["sdpa"] = "not used, because it gave no answer in 30 s"
    path.write_text(json.dumps(stored))
    assert trials(stored=path if is_resumed else None).attention == "sdpa"


def test_the_first_step_says_that_it_compiles(train, monkeypatch):
    monkeypatch.setattr(stalls, "BEAT_S", 0.001)
    with torch.compiler.set_stance("force_eager"):
        shown = log(train("run", "compute.compile=true", "run.steps=2"))
    assert shown.count("compiling step 1, which takes minutes") == 1 and "still compiling step 1" in shown
    assert "compiling step 2" not in shown


@on_the_cpu
def test_a_deterministic_run_takes_what_agrees_and_an_update_that_forgets_its_moments_does_not(train, plant):
    plant(
        "from dinotrain.kernels import adamw_triton",
        "update = adamw_triton.update",
        "adamw_triton.update = lambda columns, *rest: [one.zero_() for one in columns[1]] and update(columns, *rest)",
    )
    try:
        found = choice(train("run", *CONTACT, "compute.deterministic=true", "run.steps=1"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert found["kernels"] == ["norm", "gelu", "rope"] and "differs from the reference" in found["reasons"]["adamw"]


@pytest.mark.gpu
def test_every_fast_path_is_right_on_this_gpu(train):
    overrides = "compute.device=cuda", "compute.compile=false", "model.dim=128", "crops.global_size=56"
    overrides += ("compute.precision=bf16",)  # varlen is a candidate only in bf16
    reasons = choice(train("run", *CONTACT, *overrides))["reasons"]
    assert {"sdpa", "varlen", "norm", "gelu", "rope", "adamw"} <= set(reasons)
    assert all("faster" in reason or "slower" in reason for reason in reasons.values()), reasons


def test_the_eager_workloads_are_freed_before_the_compiled_ones_are_built(monkeypatch):
    alive = weakref.WeakSet()
    alive_at_each_build = []

    def build(shapes, runtime):
        def workload():
            return {"output": torch.ones(1)}

        alive_at_each_build.append(len(alive))
        alive.add(workload)
        return workload

    monkeypatch.setattr(child, "block_workload", build)
    config = load_config("recipe=demo")
    runtime = replace(choose_runtime(config, World(), None), compile=True)
    request = CheckRequest("norm", runtime, runtime, None, config.compute, is_timed=True)
    result = child.run_check(request, Mock())
    assert result.fault is None and result.seconds
    assert alive_at_each_build == [0, 1, 0, 1]
