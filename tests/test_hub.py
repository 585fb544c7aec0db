"""The Hugging Face hub behind a firewall, and a mirror of it that lists no files. Both are servers on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download
from safetensors.torch import load_file

import dinotrain
from dinotrain.cli.entry import main
from tests.helpers import ONE_THREAD, ROOT, assert_same, torchrun_command, weights
from tests.test_weights_in import saved

OLD, NEW = "a" * 40, "b" * 40
MEAN = (0.1, 0.2, 0.3)


class Mirror(BaseHTTPRequestHandler):
    """Serves files by name, and answers anything else with a plain 404."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if self.server.throttled_requests:
            self.server.throttled_requests -= 1
            self.send_error(429)
            return
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = self.server.main if revision == "main" else revision
        found = (path := self.server.root / commit / name).is_file()
        body = path.read_bytes() if found else b""
        self.send_response(200 if found else 404)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()} if found else {}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def point_at(url, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def name(tmp_path):
    """A process remembers a model's commit, so each test has a model of its own."""
    return f"someone/{tmp_path.name}"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = saved("v2 registers", tmp_path / "hub" / OLD)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": 0.5}))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.root, server.main, server.requests = tmp_path / "hub", OLD, []
        server.throttled_requests = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(f"http://127.0.0.1:{server.server_port}", monkeypatch)
        yield server
        server.shutdown()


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


def put_in_cache(name, *files, **options):
    for file in files:
        hf_hub_download(name, file, **options)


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
