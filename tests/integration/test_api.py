"""The Python interface does what the commands do, and leaves the caller's process as it was."""

import ast
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hydra import compose, initialize

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from tests.support.faulty_rank import Trainer, with_faults
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, saved_steps
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

SOURCES = [path for folder in ("dinotrain", "launch") for path in (ROOT / folder).rglob("*.py")]
IN_A_FRESH_PROCESS = """
import ctypes, gc, os, random, resource, signal, sys, threading
import numpy as np, torch, torch._dynamo, torch.distributed as dist
from PIL import Image, PngImagePlugin

def uses_mmap():
    class Info(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in "a b c mapped d e f g h i".split()]
    (info := ctypes.CDLL(None).mallinfo2).restype = Info
    before, block = info().mapped, bytearray(1 << 28)
    return info().mapped > before

def found():
    return (
        dict(os.environ), os.getcwd(), list(sys.path), sys.stdout, resource.getrlimit(resource.RLIMIT_NOFILE),
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, [signal.getsignal(one) for one in signal.Signals],
        signal.pthread_sigmask(signal.SIG_BLOCK, []), dist.is_initialized(), dist.distributed_c10d.default_pg_timeout,
        torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist(), random.getstate(),
        np.random.get_state()[1].tolist(), torch.is_grad_enabled(), torch.get_num_threads(), gc.isenabled(),
        uses_mmap(), sys.excepthook,
    )

resource.setrlimit(resource.RLIMIT_NOFILE, (1000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
signal.signal(signal.SIGTERM, print)
torch.set_grad_enabled(False)
before = found()
import dinotrain
run = dinotrain.fit(dinotrain.load_config(*sys.argv[1:]))
dinotrain.embed(model=run, data="sample:test", out=run / "features")
assert not (changed := [(one, other) for one, other in zip(before, found()) if one != other]), changed
"""


def test_fit_and_the_command_give_the_same_bits_also_in_a_later_stage(train, overrides_for, tmp_path):
    command = train("command", *AT_PEAK_LR)
    config = dinotrain.load_config(*overrides_for("called", *AT_PEAK_LR))
    with ThreadPoolExecutor() as pool:  # as some notebooks run their cells
        run = pool.submit(dinotrain.fit, config).result()
    assert run == tmp_path / "called"
    assert_same(stored_state(run), stored_state(command))

    stage = ["recipe=continue", f"init.weights={run}", f"data.path={config.data.path}", "run.steps=2", "batch.size=4"]
    stage += ["crops.global_size=16", "crops.local_size=8", "heads.cls.prototypes=20", "heads.patch.prototypes=20"]
    assert main(["train", *stage, f"run.dir={tmp_path / 'by_command'}"]) == 0
    config = dinotrain.load_config(*stage, f"run.dir={tmp_path / 'by_call'}")
    assert config.model.dim == 32
    assert_same(stored_state(dinotrain.fit(config)), stored_state(tmp_path / "by_command"))


def test_fit_leaves_the_process_as_it_found_it(overrides_for):
    settings = overrides_for("run", "compute.deterministic=true", "data.workers=1", "run.steps=2")
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    command = [sys.executable, "-c", IN_A_FRESH_PROCESS, *settings]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("whose", ["own", pytest.param("ours", marks=pytest.mark.slow)])
def test_several_calls_under_torchrun_with_or_without_the_callers_process_group(train, overrides_for, tmp_path, whose):
    assert (
        torchrun(
            2, "-m", "tests.support.api_script", whose, tmp_path / "two", *overrides_for("unused", *AT_PEAK_LR)
        ).count("refused")
        == 2
    )
    wanted = [loss for _, loss in losses(train("one", *AT_PEAK_LR))]
    assert [loss for _, loss in losses(tmp_path / "two")] == pytest.approx(wanted, abs=1e-4)


def test_a_stop_signal_saves_and_then_reaches_the_callers_handler(overrides_for, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_take_step", with_faults({2: "signal"}))
    heard, before = [], signal.signal(signal.SIGTERM, lambda *_: heard.append(saved_steps(tmp_path / "run")))
    try:
        dinotrain.fit(dinotrain.load_config(*overrides_for("run")))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [[2]]


def test_a_config_that_the_caller_has_changed_is_checked_and_a_hydra_app_may_call(overrides_for):
    with initialize(version_base="1.3", config_path=None):
        config = dinotrain.load_config(*overrides_for("run"))
        assert compose(overrides=["+own=1"]).own == 1
    config.batch.micro = 3
    with pytest.raises(dinotrain.UserError, match="must be a multiple"):
        dinotrain.fit(config)


def test_a_class_of_the_callers_own_needs_no_file_and_its_change_is_noticed(overrides_for):
    def define(factor):
        source = f"class Own(dinotrain.Loss):\n    def __call__(self, cls):\n        return {factor} * cls.mean()"
        exec(source, names := {"dinotrain": dinotrain, "__name__": "cell"})  # as in a notebook, which keeps no source
        dinotrain.register("in_a_cell")(names["Own"])

    settings = overrides_for("run", "ext.in_a_cell.weight=1")
    for stop in (1, 2):
        define(2)
        dinotrain.fit(dinotrain.load_config(*settings, f"run.stop_at={stop}"))
    define(3)
    with pytest.raises(dinotrain.UserError, match="the code of the plug-in 'in_a_cell' has changed"):
        dinotrain.fit(dinotrain.load_config(*settings))


def test_keywords_are_as_good_as_words(tmp_path):
    overrides = dinotrain.load_config("recipe=demo", "run.steps=20", "optim.betas=[0.5,0.9]", f"data.path={tmp_path}")
    assert (
        dinotrain.load_config(recipe="demo", run={"steps": 20}, optim={"betas": (0.5, 0.9)}, data=tmp_path) == overrides
    )


def test_the_version_and_the_page_of_public_names(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"dinotrain {dinotrain.__version__}\n"
    page = (ROOT / "docs/reference/python.md").read_text()
    assert not [name for name in dinotrain.__all__ if f"`{name}" not in page]


def test_importing_the_package_does_not_import_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import dinotrain.cli, sys; assert 'torch' not in sys.modules"], check=True, cwd=ROOT
    )


def test_private_names_of_other_libraries_are_used_in_one_module():
    ours = {"self", "cls", "launch", "os", "sys"}
    for path in (path for path in SOURCES if path.name != "torch_internals.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                assert "._" not in ".".join([node.module, *(alias.name for alias in node.names)]), path
            elif isinstance(node, ast.Attribute) and re.match(r"_(?!_|replace$|asdict$|fields$)", node.attr):
                assert ast.unparse(node.value) in {*ours, "super()"}, f"{path}: {ast.unparse(node)}"


def test_every_package_that_is_imported_is_declared():
    declared = set(
        re.findall(r"^    ([\w-]+)", (ROOT / "setup.cfg").read_text().lower().replace("_", "-"), re.MULTILINE)
    )
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    packages = importlib.metadata.packages_distributions()
    for name in {name.partition(".")[0] for name in names} - {
        *sys.stdlib_module_names,
        "dinotrain",
        "triton",
    }:  # torch brings Triton
        assert declared & {one.lower().replace("_", "-") for one in packages.get(name, [name])}, name
