import os
import signal
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

from dinotrain.cli.entry import main
from tests.support.gpu_rounding import convert_like_a_gpu
from tests.support.slurm_cluster import obstacle, slurm_cluster
from tests.support.toy import toy_overrides

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in ("DINOTRAIN_DATA", "DINOTRAIN_CONF"):
    os.environ.pop(name, None)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup, which the runs would inherit and obey
    signal.signal(signal.SIGHUP, lambda *unused: None)
torch.set_num_threads(1)  # toy sizes gain nothing from more, and threads crawl on a busy machine


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        for extra, package in {"xformers": "xformers", "float8": "torchao"}.items():
            if extra in item.name and not find_spec(package):
                item.add_marker(pytest.mark.skip(reason=f"needs the {extra} extra"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DINOTRAIN_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def gpu_rounding(device, monkeypatch):
    """For tests of the float8 kernels."""
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("float8 needs an H100")
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_like_a_gpu)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """24 JPEGs of several sizes in three class folders, each class with its own tint."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for tint, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir()
        for number in range(8):
            pixels = rng.integers(0, 100, (6, 6, 3), dtype=np.uint8)
            pixels[..., tint] += 150
            size = rng.integers(40, 90, 2).tolist()
            Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(root / name / f"{number}.jpg")
    return root


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny random DINOv2 of four blocks, as transformers stores it."""
    import transformers

    from tests.support.foreign_models import SMALL

    torch.manual_seed(0)
    config = transformers.Dinov2Config(**SMALL | {"num_hidden_layers": 4}, initializer_range=0.1)
    folder = tmp_path_factory.mktemp("model")
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def finished_run(photos, tmp_path_factory):
    """The run that `train` makes with no overrides. Tests share it, so they may only read it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DINOTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        assert main(["train", *toy_overrides("dinov3_vits16", f"data.path={photos}", f"run.dir={run}")]) == 0
    written = modification_times(run)
    yield run
    assert modification_times(run) == written, "a test has changed the shared run"


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def overrides_for(photos, tmp_path):
    """The overrides of a toy run in a folder of this test."""

    def make(folder, *more, recipe="dinov3_vits16"):
        return toy_overrides(recipe, f"data.path={photos}", f"run.dir={tmp_path / folder}", *more)

    return make


@pytest.fixture
def train(overrides_for, tmp_path):
    def run(folder, *more, recipe="dinov3_vits16", status=0):
        assert main(["train", *overrides_for(folder, *more, recipe=recipe)]) == status
        return tmp_path / folder

    return run


@pytest.fixture
def refusal(train, capsys):
    def run(*arguments, **keywords):
        capsys.readouterr()
        train(*arguments, **keywords, status=2)
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    import wandb

    wandb.teardown()


@pytest.fixture(scope="module")
def three_nodes():
    if reason := obstacle():
        pytest.skip(reason)
    with slurm_cluster(3) as cluster:
        yield cluster


@pytest.fixture
def cluster(three_nodes):
    yield three_nodes
    three_nodes.clear()
