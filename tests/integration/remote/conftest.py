"""Fixtures for the tests that use object storage."""

import shutil

import fsspec
import pytest

from dinotrain.cli.entry import main
from dinotrain.runs import uploads
from dinotrain.utils import storage
from tests.support.object_storage import URL, Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path / "server")
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    storage._file_system.cache_clear()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    monkeypatch.setattr(uploads, "POLL_S", 0.05)
    monkeypatch.setattr(uploads, "LONGEST_PAUSE_S", 0.5)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def remote(overrides_for, cache):
    def run(*more, recipe="dinov3_vits16", status=0, wiped=True):
        if wiped:
            shutil.rmtree(cache, ignore_errors=True)
        assert main(["train", *overrides_for("unused", f"run.dir={URL}", *more, recipe=recipe)]) == status

    return run
