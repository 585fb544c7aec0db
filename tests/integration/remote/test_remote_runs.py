"""Runs at a URL, against a real S3 server. Each machine has a cache of its own for a disk."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch
import yaml

from dinotrain.cli.entry import main
from dinotrain.resolve.training import load_config
from dinotrain.runs import lock
from dinotrain.runs.remote import fetch, located, working_copy
from dinotrain.train.trainer import Trainer
from dinotrain.utils import storage
from dinotrain.utils.cache import cache_root
from tests.support import faulty_rank
from tests.support.object_storage import NAME, URL, free_port, needs_server
from tests.support.paths import ROOT
from tests.support.processes import ONE_THREAD, wait_until
from tests.support.run_outputs import losses, status_rows, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

# The second machine sends the first half of its shard of step 6, and no more.
HALTING = """
import sys, time
from dinotrain import cli
from dinotrain.utils import storage
put = storage.Store.put
def halting(store, file, name, *more, **named):
    if name.endswith("00000006/__1_0.distcp"):
        import fsspec
        upload = fsspec.filesystem("s3").open(store.locate(name), "wb", block_size=5 << 20)
        upload.write(file.read_bytes()[: 6 << 20])
        open(sys.argv[1], "w").close()
        time.sleep(600)
    put(store, file, name, *more, **named)
storage.Store.put = halting
cli.main(sys.argv[2:])
"""


@pytest.fixture
def plant(monkeypatch):
    def at_steps(actions):
        for step, action in actions.items():
            monkeypatch.setitem(faulty_rank.FAULTS, f"at {step}", lambda raws, state, action=action: action())
        monkeypatch.setattr(Trainer, "_take_step", faulty_rank.with_faults({step: f"at {step}" for step in actions}))

    return at_steps


def remote_losses():
    fetch([located(URL) / "metrics.jsonl"])
    return losses(located(URL))


@needs_server
def test_a_run_resumes_on_an_empty_machine_and_every_command_reads_it(server, remote, train, tmp_path, capsys):
    settings = [*AT_PEAK_LR, "checkpoint.every=1", "checkpoint.keep=2", "schedule.gram_weight.peak=1"]
    settings += ["gram.start_step=4", "gram.anchor_step=2"]
    remote(*settings, "run.stop_at=3")
    shutil.rmtree(cache_root())
    assert main(["train", f"run.dir={URL}"]) == 0
    assert f"the backbone is in {URL}/backbone" in capsys.readouterr().out
    local = train("local", *settings)
    assert remote_losses() == losses(local) and server.whole_steps(NAME) == [5, 6]
    assert not list(working_copy(URL).rglob("*.distcp")) and not list(tmp_path.glob("s3:*"))
    for part in ("", "/backbone", "/checkpoints/step_00000006"):
        assert_same(weights(URL + part), weights(local))
    later = [train(name, f"init.weights={start}", "run.steps=2") for name, start in (("a", URL), ("b", local))]
    assert losses(later[0]) == losses(later[1])
    assert main(["train", f"run.from={URL}/checkpoints/step_00000005", f"run.dir={tmp_path / 'fork'}"]) == 0
    assert losses(tmp_path / "fork") == losses(local)
    assert main(["export", f"model={URL}", f"out={tmp_path / 'exported'}", "format=official"]) == 0
    assert main(["report", URL, f"out={tmp_path / 'page.html'}"]) == 0
    capsys.readouterr()
    assert main(["status", URL]) == 0 and status_rows(capsys.readouterr().out)["state"] == "finished"


@needs_server
def test_a_teachers_heads_and_a_damaged_checkpoint(server, remote, train, capsys, finished_run):
    settings = f"distill.teacher={finished_run / 'backbone'}", "checkpoint.every=3"
    remote(*settings, recipe="dinov3_distill")
    storage.Store(URL).write("checkpoints/step_00000006/__0_0.distcp", b"damaged")
    remote(*settings, recipe="dinov3_distill")
    assert "resuming from step 3" in capsys.readouterr().out
    assert "checkpoints/damaged_step_00000006/checkpoint.json" in server.names(NAME)
    assert_same(weights(URL), weights(train("local", *settings, recipe="dinov3_distill")))


@needs_server
@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=pytest.mark.slow)])
def test_training_goes_on_while_the_server_is_down_and_catches_up(server, remote, plant, train, seconds):
    def back():
        wait_until(lambda: "Training goes on" in (working_copy(URL) / "train.log").read_text(), "the warning")
        assert len(losses(working_copy(URL))) >= 9
        time.sleep(seconds)
        server.start()

    settings = "run.steps=12", "checkpoint.every=2", "checkpoint.keep=2"
    wanted = losses(train("local", *settings))
    plant({2: server.stop, 10: back})
    remote(*settings)
    assert remote_losses() == wanted and server.whole_steps(NAME)[-2:] == [10, 12]
    assert "work again" in storage.Store(URL).read_all("train.log").decode()


@needs_server
def test_what_could_not_be_sent_is_named_and_sent_by_the_next_start(server, remote, plant, capsys):
    plant({2: server.stop})
    remote("run.stop_at=3", "health.timeout_s=3", status=2)
    assert "the same command sends it" in capsys.readouterr().err
    server.start()
    remote("health.timeout_s=900", wiped=False)
    assert "resuming from step 3" in capsys.readouterr().out and len(remote_losses()) == 6


@needs_server
def test_other_files_and_a_newer_job_are_left_alone(server, remote, plant, capsys):
    storage.Store(URL).write("metrics.jsonl", b"mine")
    remote(status=2)
    assert "is not a run folder but holds metrics.jsonl" in capsys.readouterr().err
    storage.Store(URL).remove(["metrics.jsonl"])
    plant({2: lambda: storage.Store(URL).write(".start", b"another job's")})
    remote(status=2)
    assert "another job has begun" in capsys.readouterr().err and not server.whole_steps(NAME)


@needs_server
def test_a_refusal_disturbs_no_job_and_a_users_copy_of_a_checkpoint_stays(server, remote, monkeypatch, capsys):
    remote("run.stop_at=1")
    store, copies = storage.Store(URL), ["step_00000001.bak/checkpoint.json", "step_00000001/copy/__0_0.distcp"]
    token = store.read_all(".start")
    remote("data.path=nowhere", status=2)
    assert store.read_all(".start") == token
    for name in copies:
        store.write(f"checkpoints/{name}", b"mine")
    remote("checkpoint.keep=1", "run.stop_at=3")
    assert {f"checkpoints/{name}" for name in copies} <= set(server.names(NAME))
    store.write(".start", b"another job's")
    monkeypatch.setenv("DINOTRAIN_IS_RESTART", "1")
    remote(status=2, wiped=False)
    assert "does not restart" in capsys.readouterr().err


@needs_server
@pytest.mark.slow
def test_two_machines_vanish_in_mid_upload_and_one_resumes(
    server, remote, train, overrides_for, tmp_path, capsys, monkeypatch
):
    settings = [*AT_PEAK_LR, "model.dim=256", "run.steps=12", "checkpoint.every=3", "compute.sharding=full"]
    command = [
        sys.executable,
        "-c",
        HALTING,
        tmp_path / "halted",
        "train",
        *overrides_for("", *settings, f"run.dir={URL}"),
    ]
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as held:
        for rank in range(2):
            own = {"RANK": str(rank), "DINOTRAIN_CACHE": str(tmp_path / f"disk{rank}")}
            held.callback(held.enter_context(subprocess.Popen(command, env=os.environ | ONE_THREAD | job | own)).kill)
        wait_until((tmp_path / "halted").exists, "the upload")
        wait_until(lambda: "checkpoints/step_00000006/__0_0.distcp" in server.names(NAME), "the other shard")
        wait_until(lambda: server.whole_steps(NAME) == [3], "the earlier checkpoint")
    for rank in range(2):
        shutil.rmtree(tmp_path / f"disk{rank}")
    monkeypatch.setattr(lock, "EXPIRY_S", 1)
    remote(*settings)
    assert "resuming from step 3" in capsys.readouterr().out
    torch.testing.assert_close(remote_losses(), losses(train("local", *settings)), atol=1e-4, rtol=0)
    assert not any("__1_" in name for name in server.names(NAME))


@needs_server
@pytest.mark.slow
def test_the_script_for_several_machines_restarts_them_and_saves_on_sigterm(server, overrides_for, tmp_path):
    settings = overrides_for("", f"run.dir={URL}", "run.steps=100000", "checkpoint.every=20")
    job = {"NODES": "2", "GPUS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PAUSE_S": "1"}
    nodes = []
    try:
        for rank in range(2):
            own = {"NODE_RANK": str(rank), "DINOTRAIN_CACHE": str(tmp_path / f"disk{rank}"), "PYTHON": sys.executable}
            environment = os.environ | ONE_THREAD | job | own
            nodes.append(subprocess.Popen([ROOT / "deploy/node.sh", *settings], env=environment, process_group=0))
        wait_until(lambda: server.whole_steps(NAME), "a checkpoint", pause=0.5)
        psutil.Process(nodes[1].pid).children()[0].children()[0].kill()
        log = tmp_path / "disk0/remote/work/s3/bucket" / NAME / "train.log"
        wait_until(lambda: log.exists() and " loss " in log.read_text().partition("resuming from")[2], "the restart")
        for node in nodes:
            node.terminate()
        assert all(node.wait(120) for node in nodes)
    finally:
        for node in nodes:
            for child in psutil.Process(node.pid).children(recursive=True) if node.poll() is None else ():
                child.kill()
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)
    assert server.whole_steps(NAME)[-1] == remote_losses()[-1][0]


@pytest.mark.parametrize("url", ["memory://bucket/run", "s3://bucket", "s3://bucket/../run", "https://host/run"])
def test_a_url_that_cannot_hold_a_run_is_refused(refusal, url):
    assert "write s3://BUCKET/FOLDER" in refusal("run", f"run.dir={url}")


def test_the_kubernetes_job_names_real_settings_and_as_many_nodes_as_it_starts():
    _, job = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    nodes = int(container["env"][0]["value"])
    assert nodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert load_config(container["args"]).micro_batches % (8 * nodes) == 0


def test_the_kubernetes_job_asks_for_cores_memory_and_rdma():
    _, job = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    requests, limits = container["resources"]["requests"], container["resources"]["limits"]
    assert requests["cpu"] >= 8 * limits["nvidia.com/gpu"] and "cpu" not in limits
    assert requests["memory"] == limits["memory"]
    assert any(name.startswith("rdma/") for name in limits)
    assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
