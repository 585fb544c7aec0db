"""A URL's password or token goes to its server, and nowhere else."""

import base64
import os
import subprocess
import traceback

import pytest

from benchmarks.support import range_server
from dinotrain import fit, load_config
from dinotrain.cli.entry import main
from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.urls import strip_url_secrets
from dinotrain.data.sources.opening import open_source
from dinotrain.launch.slurm.container import interpreter
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder
from dinotrain.utils import storage
from dinotrain.utils.url_secrets import VARIABLE, secret_of, split_secret, take_secret, without_secrets
from tests.support.run_outputs import alerts, losses
from tests.support.shards import pack

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    def again():
        monkeypatch.setenv(VARIABLE, "")

    again()
    return again


@pytest.fixture
def server(photos, tmp_path, monkeypatch):
    """It answers only a request that has the password or the token."""
    answer = range_server._Handler.do_GET
    login = "Basic " + base64.b64encode(f"ann:{SECRET}/@".encode()).decode()

    def guarded(handler):
        if handler.headers.get("Authorization") == login or handler.path.endswith(f"?v=1&sig={SECRET}%3D"):
            answer(handler)
        else:
            handler._send(401, b"")

    monkeypatch.setattr(range_server._Handler, "do_GET", guarded)
    monkeypatch.setattr(range_server._Handler, "do_HEAD", guarded)
    monkeypatch.setattr(storage, "RETRY_PAUSES_S", ())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pack(photos, tmp_path / "shards", "workers=1")
    with range_server.serving(tmp_path) as started:
        started.with_password = started.url.replace("://", f"://ann:{SECRET}%2F@@") + "/shards"
        started.with_token = f"{started.url}/shards/shard-{{000000..000003}}.tar?v=1&sig={SECRET}%3D"
        yield started


def files_with(text, *folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in paths if text in str(path) or text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ("https://ann:p@ss@host:8/a@b", "https://host:8/a@b"),
        ("https://ann:p/s?s@host/a", "https://host/a"),
        ("https://token@[::1]:8/a", "https://[::1]:8/a"),
        ("https://host:8/a@b", "https://host:8/a@b"),
        ("https://host/s-0?.tar", "https://host/s-0?.tar"),
        ("https://host/s-0?.tar?a=b&c=d/e.tar", "https://host/s-0?.tar"),
        ("https://host?mail=a@b", "https://host"),
        ("https://host/s.tar?token", "https://host/s.tar"),
        ("s3://bucket/run?", "s3://bucket/run?"),
        ("photos/a:b@c?d=e", "photos/a:b@c?d=e"),
    ],
)
def test_only_the_secret_is_taken_off(given, plain):
    assert split_secret(given)[0] == plain


def test_a_secret_serves_only_its_own_folder_and_the_newest_holds():
    for url in ("https://h/a/1.tar?sig=1", "https://h/a/2.tar?sig=2", "https://h/b?sig=old", "https://h/b?sig=new"):
        take_secret(url)
    take_secret("https://h/b?sig=stored", was_stored=True)
    wanted = {"a/1.tar": "?sig=1", "a/2.tar": "?sig=2", "a/index": "?sig=2", "b/c": "?sig=new", "bc": "", "": ""}
    assert {path: secret_of(f"https://h/{path}").query for path in wanted} == wanted


def test_a_run_stores_none_and_a_resume_asks_again(
    server, overrides_for, tmp_path, cache, forget, capsys, offline_wandb, monkeypatch
):
    run = tmp_path / "run"
    given = f"data.path={server.with_password}", f"eval.train={server.with_token}", "eval.holdout=0.3"
    command = ["train", *overrides_for("run", *given, "run.stop_at=1", "log.report=true", "wandb.project=tests")]
    monkeypatch.setattr("sys.argv", ["dinotrain", *command])
    assert main() == 0
    forget()
    resume = ["train", f"run.dir={run}", "run.stop_at=2", "wandb.project=null"]
    assert main(resume) == 2
    said = "".join(capsys.readouterr())
    assert "give the whole URL again" in said
    os.environ[VARIABLE] = server.with_password
    assert main(resume) == 0 and len(losses(run)) == 2
    assert SECRET not in said + "".join(capsys.readouterr())
    assert not files_with(SECRET, run, cache)
    assert list(run.glob("pictures/*/*.png")) and not list(run.glob("wandb/**/*.png"))


def test_the_password_that_an_older_release_stored_is_used_and_then_dropped(server, train, tmp_path, forget):
    run = train("run", f"data.path={server.with_password}", "run.stop_at=1")
    settings = run / "config.yaml"
    settings.write_text(settings.read_text().replace(f"{server.url}/shards", server.with_password))
    forget()
    assert main(["report", str(run)]) == 0 and files_with(SECRET, run) == [settings]
    assert main(["train", f"run.dir={run}", "run.stop_at=2"]) == 0
    assert not files_with(SECRET, run)


def test_a_recipe_a_variable_and_a_python_caller_are_sources_too(server, overrides_for, tmp_path, monkeypatch):
    (tmp_path / "conf/recipe").mkdir(parents=True)
    recipe = f"defaults: [demo, _self_]\neval: {{val: '{server.with_token}'}}\ndata: {{path: null}}"
    (tmp_path / "conf/recipe/own.yaml").write_text(recipe)
    monkeypatch.setenv("DINOTRAIN_DATA", server.with_password)
    config = load_config("recipe=own", config_dir=tmp_path / "conf")
    assert config.data.path == f"{server.url}/shards" and SECRET not in repr(config)
    config = load_config(*overrides_for("run", "run.steps=1"))
    config.data.path = server.with_token
    assert not files_with(SECRET, fit(config))


def test_a_mixture_reads_with_them_and_no_traceback_has_them(server, tmp_path):
    mixture = tmp_path / "mix.yaml"
    mixture.write_text(f"sources: {{a: {{path: '{server.with_password}'}}, b: {{path: '{server.with_token}'}}}}")
    source = open_source(str(mixture), "data.path")
    assert len(source) == 48 and SECRET not in source.locate(0) + source.locate(47)
    for fault in (403, 404, 500):
        server.faults[:] = [fault] * 2
        with pytest.raises(OSError) as caught:
            source.fetch(47)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("status s3://key:{secret}/x@bucket/run", "takes its keys from the environment"),
        ("export model=https://ann:{secret}@127.0.0.1/run out=o", "cannot hold a run"),
        ("stats data.pth=https://127.0.0.1/a?token={secret}", "unknown setting"),
        ("stats data.path=ftp://ann:{secret}@127.0.0.1/a", "must start with"),
        ("stats data.path=list.txt", "is a URL"),
        ("stats data.path=broken.yaml", "is not YAML"),
        ("train recipe=demo ext.own.url=db://ann:{secret}@127.0.0.1", "export it"),
        ("launch --dry recipe=demo cluster.environment.http_proxy=http://a:{secret}@127.0.0.1", "export it"),
    ],
)
def test_no_refusal_repeats_one(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.txt").write_text(f"https://127.0.0.1/a.png?sig={SECRET}\n")
    (tmp_path / "broken.yaml").write_text(f"sources: [https://127.0.0.1/a?sig={SECRET}: : }}")
    assert main(command.format(secret=SECRET).split()) == 2
    said = capsys.readouterr().err
    assert message in said and SECRET not in said


def test_a_launch_hands_them_on_by_the_environment_alone(tmp_path, capsys):
    url = f"https://ann:{SECRET}@127.0.0.1/shards"
    assert main(["launch", "--dry", "index", f"data.path={url}"]) == 0
    assert SECRET not in capsys.readouterr().out and os.environ[VARIABLE] == url
    config = load_config("recipe=demo", "cluster.environment.WANDB_API_KEY=k")
    assert not LaunchFolder.create(RunFolder(tmp_path), config).path.stat().st_mode & 0o077


def test_a_wrapper_that_fails_leaves_none_in_the_launch(tmp_path, monkeypatch):
    url = f"https://ann:{SECRET}@127.0.0.1/shards"
    for name in (VARIABLE, "DINOTRAIN_DATA"):
        monkeypatch.setenv(name, url)
    (runtime := tmp_path / "apptainer").write_text(f"#!/bin/sh\nprintenv APPTAINERENV_{VARIABLE}\nexit 1")
    runtime.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (launch := tmp_path / "run/launches/one").mkdir(parents=True)
    cluster = ClusterConfig(launcher="slurm", container="image", container_runtime="apptainer")
    ended = subprocess.run(interpreter(cluster, LaunchFolder(launch)).command, capture_output=True, text=True)
    assert ended.stdout.strip() == url
    assert list(launch.iterdir()) and not files_with(SECRET, launch)


def test_each_url_of_a_list_loses_its_own():
    first, second = "http://127.0.0.1/a", "http://127.0.0.1/b"
    given = f"{first}?sig={SECRET}", f"{second}?sig={SECRET}2"
    assert strip_url_secrets(["data={{path: {}}}".format(*given)]) == [f"data={{path: {first}}}"]
    assert strip_url_secrets(["seeds=[{},{}]".format(*given)]) == [f"seeds=[{first},{second}]"]
    assert [secret_of(url).added_to(url) for url in (first, second)] == list(given)
    assert without_secrets(f"{first}::http://ann:{SECRET}@127.0.0.1/b") == f"{first}::{second}"


def test_wandb_gets_pictures_when_asked_and_no_images_name(train, offline_wandb, tmp_path, photos):
    for number in range(8):
        (tmp_path / f"scans/Jane Doe {number}").mkdir(parents=True)
        (tmp_path / f"scans/Jane Doe {number}/ct.png").write_bytes(b"damaged")
    run = train("run", "wandb.project=tests", "wandb.pictures=true", "run.steps=1")
    assert list(run.glob("wandb/**/*.png"))
    (tmp_path / "scans/good.jpg").write_bytes(next(photos.rglob("*.jpg")).read_bytes())
    run = train("bad", "wandb.project=tests", f"data.path={tmp_path / 'scans'}", "data.max_unreadable=0", status=2)
    assert "could not be read" in alerts(run)["Run failed"] and "Jane" in (run / "train.log").read_text()
    assert not files_with("Jane", run / "wandb")


def test_mirrored_shards_and_their_index_are_private(server, tmp_path, cache):
    (tmp_path / "shards/dinotrain-index/index.json").unlink()
    open_source(server.with_token, "data.path").fetch(0)
    folders = [*cache.glob("shards/*"), *cache.glob("indexes/*")]
    assert len(folders) == 2 and not any(folder.stat().st_mode & 0o077 for folder in folders)
    folders[0].chmod(0o755)  # as an older release left it
    open_source(server.with_token, "data.path")
    assert not folders[0].stat().st_mode & 0o077
