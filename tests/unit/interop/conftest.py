"""Fixtures for the tests that download models."""

import json
import threading
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.support.foreign_models import saved
from tests.support.hub_mirror import MEAN, OLD, Mirror, point_at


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
