"""The Hugging Face hub behind a firewall, and a mirror of it that lists no files. Both are servers on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import load_file

import dinotrain
from dinotrain.cli.entry import main
from tests.support.foreign_models import saved
from tests.support.hub_mirror import MEAN, NEW, OLD, point_at, put_in_cache
from tests.support.paths import ROOT
from tests.support.processes import ONE_THREAD, torchrun_command
from tests.support.run_outputs import weights
from tests.support.tensors import assert_same


@contextmanager
def firewall(monkeypatch):
    """Never answers, but hangs up after a while so that a failing test ends. It lists the callers."""
    callers, done = [], threading.Event()

    def accept():
        while not done.is_set():
            try:
                callers.append(listener.accept()[0])
            except TimeoutError:
                continue
            done.wait(30)
            callers[-1].close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.05)
        point_at(f"http://127.0.0.1:{listener.getsockname()[1]}", monkeypatch)
        (thread := threading.Thread(target=accept)).start()
        try:
            yield callers
        finally:
            done.set()
            thread.join()


@pytest.mark.parametrize("form", ["whole", "shards", "pickle"])
def test_a_mirror_without_listings_gives_a_model_and_is_not_asked_again(mirror, name, form):
    folder = mirror.root / OLD
    if form == "shards":
        (folder / "model.safetensors").unlink()
        saved("v2 registers", folder, max_shard_size="20KB")
    elif form == "pickle":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        for file in ("model.safetensors", "README.md"):
            (folder / file).unlink()
    assert dinotrain.load_backbone(name).mean == MEAN
    mirror.requests.clear()
    assert_same(weights(name), weights(folder))
    assert not mirror.requests


def test_what_another_library_left_out_of_the_cache_is_fetched(mirror, name):
    put_in_cache(name, "config.json", "model.safetensors")
    assert dinotrain.load_backbone(name).mean == MEAN


def test_a_model_without_weights_or_with_a_wrong_name_is_one_error(mirror, name):
    (mirror.root / OLD / "model.safetensors").unlink()
    with pytest.raises(dinotrain.UserError, match=r"neither model\.safetensors nor"):
        dinotrain.load_backbone(name)
    with pytest.raises(dinotrain.UserError, match="did not give it"):
        dinotrain.load_backbone("someone/not--allowed")


def test_a_cached_model_does_not_knock_at_the_firewall(mirror, name, monkeypatch):
    put_in_cache(name, *(path.name for path in (mirror.root / OLD).iterdir()))
    with firewall(monkeypatch) as callers:
        assert dinotrain.load_backbone(name).mean == MEAN
    assert not callers


def test_a_model_cached_without_its_card_warns_once_and_is_not_asked_for(mirror, name, monkeypatch, capsys):
    put_in_cache(name, "config.json", "model.safetensors", "preprocessor_config.json")
    with firewall(monkeypatch) as callers:
        for _ in range(2):
            assert_same(weights(name), weights(mirror.root / OLD))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "README.md" in line]
    assert not callers and "licence" in warning and f"hf download {name}" in warning


def test_the_next_command_warns_again_without_asking(mirror, name, monkeypatch):
    put_in_cache(name, "config.json", "model.safetensors", "preprocessor_config.json")
    command = sys.executable, "-c", f"import dinotrain; dinotrain.load_backbone({name!r})"
    with firewall(monkeypatch) as callers:
        dinotrain.load_backbone(name)
        shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert not callers and "without the README.md" in shown


@pytest.mark.parametrize("cached", [(), ("config.json", "model.safetensors")])
def test_behind_a_firewall_a_missing_file_is_one_error_without_retries(mirror, name, monkeypatch, cached):
    put_in_cache(name, *cached)
    pauses = []
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.2)
    monkeypatch.setattr(time, "sleep", pauses.append)
    with firewall(monkeypatch), pytest.raises(dinotrain.UserError, match=r"did not give it: .*timed out"):
        dinotrain.load_backbone(name)
    assert not pauses


def test_offline_an_uncached_model_is_an_error_without_a_request(mirror, name, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(dinotrain.UserError, match=r"did not give it: .*offline mode"):
        dinotrain.load_backbone(name)
    assert not mirror.requests


def test_a_throttled_request_is_tried_again(mirror, name):
    mirror.throttled_requests = 2
    assert dinotrain.load_backbone(name).mean == MEAN
    assert mirror.throttled_requests == 0


def on_two_ranks(*command):
    done = subprocess.run(
        torchrun_command(2, *command), cwd=ROOT, env=os.environ | ONE_THREAD, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def from_the_hub(name, photos, run):
    crops = "crops.global_size=16", "crops.local_size=8", "batch.size=4", "batch.micro=2", "eval.holdout=0"
    heads = (f"heads.{head}={{hidden:8,bottleneck:8,prototypes:8}}" for head in ("cls", "patch"))
    own = f"init.weights={name}", f"data.path={photos}", f"run.dir={run}", "run.steps=1", "log.report=false"
    return "-m", "dinotrain", "train", "recipe=continue", "compute.device=cpu", *crops, *heads, *own


@pytest.mark.slow
def test_the_ranks_of_a_job_ask_for_each_file_once(mirror, name, photos, tmp_path):
    on_two_ranks(*from_the_hub(name, photos, tmp_path / "run"))
    about_weights = [method for method, path in mirror.requests if path.endswith("model.safetensors")]
    assert about_weights == ["HEAD", "GET"]


@pytest.fixture
def own_cache(mirror, name, tmp_path):
    """Starts Python with a cache for each rank. That of rank 0 has the older commit."""
    files = [path.name for path in (mirror.root / OLD).iterdir()]
    put_in_cache(name, *files, cache_dir=tmp_path / "cache0")
    saved("v2 registers", shutil.copytree(mirror.root / OLD, mirror.root / NEW))
    mirror.main = NEW
    put_in_cache(name, *files, cache_dir=tmp_path / "cache1")
    return "--no-python", "bash", "-c", 'HF_HUB_CACHE=$HF_HUB_CACHE$RANK exec "$@"', "rank", sys.executable


@pytest.mark.slow
def test_nodes_with_caches_of_their_own_embed_with_the_same_commit(mirror, name, own_cache, photos, tmp_path):
    settings = f"data.path={photos}", "device=cpu", "images_per_shard=12"
    on_two_ranks(*own_cache, "-m", "dinotrain", "embed", f"model={name}", f"out={tmp_path / 'found'}", *settings)
    assert main(["embed", f"model={mirror.root / OLD}", f"out={tmp_path / 'wanted'}", *settings]) == 0
    found, wanted = (np.load(tmp_path / out / "cls-000001.npy") for out in ("found", "wanted"))  # by rank 1
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.slow
def test_nodes_with_caches_of_their_own_load_the_same_commit(mirror, name, own_cache, photos, tmp_path):
    on_two_ranks(*own_cache, *from_the_hub(name, photos, tmp_path / "run"), "compute.sharding=full")
    found, wanted = weights(tmp_path / "run"), weights(mirror.root / OLD)
    torch.testing.assert_close({key: found[key] for key in wanted}, wanted, atol=1e-3, rtol=0)
