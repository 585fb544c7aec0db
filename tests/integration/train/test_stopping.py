"""Signals, hung ranks, and two jobs that want one folder."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from dinotrain.cli.entry import main
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import LaunchFolder
from dinotrain.train.monitor.watchdog import diagnose_stall
from dinotrain.train.trainer import Trainer
from dinotrain.utils.signals import StopRequests
from tests.support.faulty_rank import with_faults
from tests.support.paths import ROOT
from tests.support.processes import ONE_THREAD, torchrun, wait_until
from tests.support.run_outputs import alerts, losses, saved_steps, status, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

ENDLESS = [*AT_PEAK_LR, "run.steps=100000", "checkpoint.every=100000"]


@contextmanager
def running(overrides, run):
    """A job with a process group of its own, as a shell or SLURM gives it, once it has logged some steps."""
    command, before = [sys.executable, "-m", "dinotrain", "train", *overrides], len(losses(run))
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | ONE_THREAD, process_group=0) as job:
        try:
            wait_until(lambda: job.poll() is not None or len(losses(run)) > before + 1, "the first steps")
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.slow
def test_each_stop_signal_saves_even_when_the_workers_get_it_too(train, overrides_for, tmp_path):
    run = tmp_path / "run"
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        with running(overrides_for("run", *ENDLESS, "data.workers=2"), run) as job:
            os.killpg(job.pid, number)
            assert job.wait(120) == 128 + number
        assert saved_steps(run)[-1] == len(losses(run))
    unbroken = train("unbroken", *ENDLESS, f"run.stop_at={len(losses(run))}")
    assert losses(run) == losses(unbroken)
    assert_same(weights(run), weights(unbroken))


def test_a_signal_to_one_rank_stops_all_at_that_step(overrides_for, tmp_path):
    torchrun(2, "-m", "tests.support.faulty_rank", "signal", "3", *overrides_for("run"), fails=True)
    assert saved_steps(tmp_path / "run") == [3]
    assert "SIGTERM: saved and stopped at step 3" in (tmp_path / "run/train.log").read_text()


def test_a_second_ctrl_c_does_not_wait_and_handlers_are_put_back():
    requests, before = StopRequests(), signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt), requests.listening():
        signal.raise_signal(signal.SIGINT)
        assert requests.received == {signal.SIGINT}
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_live_job_keeps_others_out_and_a_dead_one_does_not(train, refusal, overrides_for, tmp_path):
    with running(overrides_for("run", *ENDLESS, "data.workers=1"), tmp_path / "run") as job:
        assert f"in use by process {job.pid}" in refusal("run", *ENDLESS)
        assert job.poll() is None
        job.kill()  # its worker lives on
        job.wait()
        assert saved_steps(train("run", *ENDLESS, "run.stop_at=2")) == [2]


def test_status_and_stop_without_slurm(train, overrides_for, tmp_path, capsys):
    run, settings = tmp_path / "run", [*ENDLESS, "schedule.lr.end=null", "schedule.weight_decay.end=null"]
    with running(overrides_for("run", *settings), run) as job:
        rows = status(run, capsys)
        assert rows["state"].startswith(f"running as process {job.pid}") and rows["checkpoint"] == "none"
        assert "images/s" in rows["speed"] and rows["time left"].startswith("about")
        assert main(["stop", str(run)]) == 0
        (step,) = saved_steps(run)
        assert f"step_{step:08d}" in capsys.readouterr().out and job.wait(120) == 130
    assert status(run, capsys)["state"] == "stopped" and (run / "backbone").exists()
    (run / ".stop").touch()  # as if `stop` had been interrupted
    train("run", *settings, f"run.steps={step + 2}", "run.accept_changes=true")
    rows = status(run, capsys)
    assert (rows["state"], rows["restarts"], rows["time left"]) == ("finished", "1", "none")
    assert main(["stop", str(run)]) == 0 and "no job" in capsys.readouterr().out


def test_a_run_within_another_runs_folder_is_one_of_its_own(train, overrides_for, tmp_path, capsys):
    outer = train("outer", "run.steps=1")
    train("outer/inner", "run.stop_at=1")
    LaunchFolder.create(RunFolder(outer / "queued"), load_config(overrides_for("outer/queued")))
    states = [status(outer / name, capsys)["state"] for name in ("", "inner", "queued")]
    assert states == ["finished", "stopped", "not begun"]


def test_status_names_why_a_run_failed(refusal, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Trainer, "_take_step", with_faults({2: "crops"}))
    refusal("run", "health.max_skips=1")
    rows = status(tmp_path / "run", capsys)
    assert (rows["state"], rows["warnings"]) == ("failed", "2") and "the run diverged" in rows["events"]


@pytest.mark.slow
def test_a_hung_rank_is_named_and_ends_the_job(overrides_for, tmp_path, offline_wandb):
    settings = overrides_for("run", "health.timeout_s=10", "wandb.project=tests")
    shown = torchrun(2, "-m", "tests.support.faulty_rank", "hang", "2", *settings, fails=True)
    assert "the others wait for rank 1 on " in shown and "wait for rank 1" in alerts(tmp_path / "run")["Stall"]
    stalls = tmp_path / "run/stalls"
    assert "time.sleep(600)" in (stalls / "rank_1.json").read_text()
    assert pickle.loads((stalls / "flight_0").read_bytes())["entries"]


@pytest.mark.parametrize(
    ("counts", "verdict", "blamed"),
    [
        ([9, None, 9], "no answer from rank 1 on node1", ["node1"]),
        ([9, 8, 7], "the others wait for rank 2 on node2", ["node2"]),
        ([9, 9, 9], "no rank is behind", []),
    ],
)
def test_who_is_blamed_for_a_stall(tmp_path, counts, verdict, blamed):
    for rank, count in enumerate(counts):
        if count:
            (tmp_path / f"rank_{rank}.json").write_text(json.dumps({"host": f"node{rank}", "collectives": count}))
    stall = diagnose_stall(tmp_path, ["node0", "node1", "node2"])
    assert stall.cause.startswith(verdict) and stall.hosts == blamed
