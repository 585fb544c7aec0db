"""Shards on a server that the tests start on loopback."""

import shutil

import pytest

from benchmarks.support.range_server import serving
from dinotrain import UserError
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sources.opening import open_source
from dinotrain.errors import DataOutage
from dinotrain.utils import storage
from tests.support.run_outputs import losses
from tests.support.shards import by_key, opened, pack


@pytest.fixture
def server(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_PAUSES_S", (0,) * 5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pack(photos, tmp_path / "bucket/shards", "workers=1")
    with serving(tmp_path) as started:
        yield started


def shard_requests(server):
    count = sum(path.endswith(".tar") for path in server.requests)
    server.requests.clear()
    return count


def test_a_run_over_http_equals_one_on_the_disk(server, train, tmp_path):
    remote = train("remote", f"data.path={server.url}/bucket/shards/", "data.workers=2", "run.steps=2")
    assert losses(remote) == losses(train("local", f"data.path={tmp_path}/bucket/shards", "run.steps=2"))


def test_shards_without_an_index_are_named_by_a_pattern_and_indexed_once(server, photos, tmp_path):
    shutil.rmtree(tmp_path / "bucket/shards/dinotrain-index")
    (tmp_path / "bucket/shards/shard-000003.tar").rename(tmp_path / "bucket/shards/last one.tar")
    with pytest.raises(UserError, match="cannot be listed"):
        opened(f"{server.url}/bucket/shards")
    url = server.url + "/bucket/shards/{shard-{000000..000002},last one}.tar"
    assert by_key(opened(url)) == by_key(opened(photos))
    shard_requests(server)
    assert len(opened(url)) == 24 and shard_requests(server) == 4  # their sizes


def test_failures_are_retried_and_then_named(server):
    source = open_source(f"{server.url}/bucket/shards", "data.path", SourceConfig(cache_gib=0))
    wanted = source.fetch(0)
    server.faults += [503, "drop", "cut", 429]
    assert source.fetch(0) == wanted
    server.faults += [None, 503, 503]  # after the index, the question of a size
    assert len(opened(f"{server.url}/bucket/shards/shard-000000.tar")) == 7
    for faults, kind, message in (
        ([None, *[500] * 6], OSError, r"shard-000000\.tar in 6 tries"),
        ([None, 404], DataOutage, r"shard-000000\.tar is missing"),
        ([None, 403], DataOutage, "may not be read"),
        (["whole"], UserError, "ignores range requests"),
    ):
        server.faults[:] = faults
        with pytest.raises(kind, match=message):
            source.fetch(0)


def test_the_cache_saves_requests_keeps_its_bound_and_heals(server, cache):
    def read_all(cache_bytes):
        source = open_source(f"{server.url}/bucket/shards", "data.path", SourceConfig(cache_gib=cache_bytes / 2**30))
        shard_requests(server)
        return by_key(source), shard_requests(server)

    (wanted, first), second = read_all(10**6), read_all(10**6)
    assert first == 24 and second == (wanted, 0)
    for path in cache.glob("shards/*/*-*"):
        path.write_bytes(b"x" * path.stat().st_size)
    assert read_all(10**6) == (wanted, 24)
    read_all(40_000)
    assert 0 < sum(path.stat().st_size for path in cache.glob("shards/*/*-*")) <= 40_000
    assert 0 < read_all(40_000)[1] < 24


def test_all_patterns_within_a_folder_share_one_cache(server, cache, tmp_path):
    limit = sum(path.stat().st_size for path in (tmp_path / "bucket/shards").glob("shard-00000[01].tar"))
    settings = SourceConfig(cache_gib=limit / 2**30)
    patterns = [f"{server.url}/bucket/shards/shard-{{00000{first}..000003}}.tar" for first in range(3)]
    for source in [open_source(pattern, "data.path", settings) for pattern in patterns]:
        by_key(source)
    assert 0 < sum(path.stat().st_size for path in cache.glob("shards/*/*-*")) <= limit
    (folder,) = cache.glob("shards/*")
    (former := folder / "0123456789ab").mkdir()
    by_key(latest := open_source(patterns[2], "data.path", settings))
    shard_requests(server)
    by_key(latest)
    assert not shard_requests(server) and not former.exists()


def test_s3(server, photos, tmp_path, monkeypatch):
    pytest.importorskip("s3fs", reason="needs the remote extra").S3FileSystem.clear_instance_cache()
    storage._file_system.cache_clear()  # an earlier test's would have that test's endpoint
    variables = {"ENDPOINT_URL": server.url, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "here"}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    wanted = by_key(opened(photos))
    assert by_key(opened("s3://bucket/shards")) == wanted
    shutil.rmtree(tmp_path / "bucket/shards/dinotrain-index")
    assert by_key(opened("s3://bucket/shards/*.tar")) == wanted
