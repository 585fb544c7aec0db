"""However a run is ended, it saves, and `status` says how it stands."""

import errno
import multiprocessing
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from contextlib import redirect_stdout

import pytest

from dinotrain.cli.entry import main
from dinotrain.data import loader_failures as together
from dinotrain.data.sources.files import FileSource
from dinotrain.errors import DataOutage
from dinotrain.inference.views import Viewing
from dinotrain.launch.slurm.bad_nodes import find_failure_cause
from dinotrain.launch.slurm.task import run_rank
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import SMOKE, Ending, LaunchFolder
from dinotrain.train.trainer import Trainer
from dinotrain.utils.signals import FROM_TERMINAL, STOP_SIGNALS
from tests.support import faulty_rank
from tests.support.faulty_rank import with_faults
from tests.support.paths import ROOT
from tests.support.processes import ONE_THREAD, torchrun, wait_until
from tests.support.run_outputs import losses, records, saved_steps, status
from tests.support.shapes import draw_shapes

LONG = "run.steps=500", "checkpoint.every=500", "eval.holdout=0"


@pytest.fixture
def at_step_2(monkeypatch):
    def plant(action):
        monkeypatch.setitem(faulty_rank.FAULTS, "planted", lambda raws, state: action())
        monkeypatch.setattr(Trainer, "_take_step", with_faults({2: "planted"}))

    return plant


@pytest.fixture
def launched(overrides_for, tmp_path, monkeypatch):
    """Runs a launch's only rank in this process."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))

    def run(*more, command=()):
        launch = LaunchFolder.create(RunFolder(tmp_path / "run"), load_config(overrides_for("run", *more)), command)
        run_rank(launch)
        return launch

    return run


@pytest.fixture
def largest_file():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("number", [one for one in STOP_SIGNALS if one != signal.SIGPIPE], ids=lambda one: one.name)
def test_every_stop_signal_saves(train, at_step_2, number):
    at_step_2(lambda: signal.raise_signal(number))
    run = train("run", *LONG, status=128 + number)
    assert saved_steps(run) == [2] and RunFolder(run).backbone_step() == (2 if number in FROM_TERMINAL else None)


def test_under_nohup_a_hang_up_changes_nothing(train, at_step_2):
    at_step_2(lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert saved_steps(train("run", "run.steps=3")) == [3]
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("ends", "exit_status", "step"), [(os.pipe, 141, 3), (pty.openpty, 0, 4)])
def test_a_closed_pipe_stops_the_run_and_a_lost_terminal_does_not(train, at_step_2, ends, exit_status, step):
    theirs, own = ends()
    at_step_2(lambda: os.close(theirs))
    with open(own, "w") as output, redirect_stdout(output):  # noqa: PTH123
        run = train("run", "run.steps=4", status=exit_status)
    assert saved_steps(run) == [step] == [RunFolder(run).backbone_step()]


@pytest.mark.parametrize(
    ("fault", "cause"), [("kill_worker", "worker was killed by SIGKILL"), ("freeze_worker", "no batch came for 4 s")]
)
def test_a_lost_worker_gives_one_line_and_a_checkpoint(refusal, monkeypatch, tmp_path, capsys, fault, cause):
    monkeypatch.setattr(Trainer, "_take_step", with_faults({2: fault}))
    assert cause in refusal("run", *LONG, "data.workers=1", "health.timeout_s=4.5")
    assert saved_steps(tmp_path / "run") == [len(losses(tmp_path / "run"))]
    assert status(tmp_path / "run", capsys)["state"] == "failed" and not multiprocessing.active_children()


def test_a_signal_ends_the_wait_for_storage_that_hangs(train, at_step_2, monkeypatch):
    fetch, is_back = FileSource.fetch, threading.Event()

    def hang(source, index):
        if not signalled:
            signalled.append(threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)))
            signalled[0].start()
        is_back.wait(120)
        return fetch(source, index)

    signalled = []
    at_step_2(lambda: monkeypatch.setattr(FileSource, "fetch", hang))
    try:
        run = train("run", *LONG, status=128 + signal.SIGTERM)
    finally:
        is_back.set()
    assert saved_steps(run) == [len(losses(run))]


def test_all_ranks_save_when_the_worker_of_one_is_killed(overrides_for, tmp_path):
    settings = overrides_for("run", *LONG, "data.workers=1", "log.every=500")
    shown = torchrun(2, "-m", "tests.support.faulty_rank", "kill_worker", "2", *settings, fails=True)
    (step,) = saved_steps(tmp_path / "run")
    assert 2 < step < 20 and f"try fewer workers. Step {step} is saved" in shown


@pytest.mark.parametrize(
    ("fault", "layout"),
    [
        ("lose_scored", "students.one.model.depth=1"),
        ("lose_masks", "compute.sharding=full"),
        ("hang_scored", "compute.sharding=replicate"),
    ],
)
def test_all_ranks_save_when_one_cannot_read_what_is_scored(finished_run, overrides_for, tmp_path, fault, layout):
    scoring = "eval.every=3", "eval.holdout=0.3", f"eval.dense={draw_shapes(tmp_path / 'shapes', 21, 32)}"
    settings = overrides_for("run", *LONG[:2], *scoring, layout)
    if layout.startswith("students"):
        teacher = f"distill.teacher={finished_run}"
        settings = overrides_for("run", *LONG[:2], *scoring, layout, teacher, recipe="dinov3_distill")
    shown = torchrun(2, "-m", "tests.support.faulty_rank", fault, "2", *settings, fails=True)
    (run,) = (file.parent for file in (tmp_path / "run").rglob("metrics.jsonl"))
    assert saved_steps(run) == [3] and len(losses(run)) == 3
    assert ("dinotrain: the share is away" in shown) == (fault != "hang_scored")


def test_a_signal_cuts_scoring_short_and_the_resumed_run_scores_that_step(train, at_step_2, monkeypatch):
    read, settings = Viewing.read, ("run.steps=4", "checkpoint.every=500", "eval.every=3", "eval.holdout=0.3")
    at_step_2(lambda: monkeypatch.setattr(Viewing, "read", signal_and_read))

    def signal_and_read(*arguments):
        monkeypatch.setattr(Viewing, "read", read)
        os.kill(os.getpid(), signal.SIGTERM)
        return read(*arguments)

    run = train("run", *settings, status=128 + signal.SIGTERM)
    assert saved_steps(run) == [3] and [record["step"] for record in records(run / "eval.jsonl")] == [0]
    assert [record["step"] for record in records(train("run", *settings) / "eval.jsonl")] == [0, 3, 4]


@pytest.mark.parametrize(
    ("error", "all_tried", "blamed"), [(DataOutage, True, ["a"]), (DataOutage, False, []), (OSError, False, ["a"])]
)
def test_a_host_is_blamed_for_an_outage_only_if_others_could_read(monkeypatch, error, all_tried, blamed):
    monkeypatch.setattr(together, "on_all_ranks", lambda own: [("a", own()[1]), ("b", None)])
    assert together.shared_failure(error("lost"), all_tried=all_tried).hosts == blamed


def test_storage_that_hangs_at_the_start_times_out(overrides_for, tmp_path):
    program = "import time; from dinotrain.data.sources import opening;"
    program += "opening.files_below = lambda *_, gaps: time.sleep(99);"
    command = [sys.executable, "-c", program + "import runpy; runpy.run_module('dinotrain', run_name='__main__')"]
    command += ["train", *overrides_for("run", "health.timeout_s=3")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "no progress for 3 s (health.timeout_s)" in done.stderr


@pytest.mark.parametrize("size", [3000, 100_000, 150_000], ids=["settings", "checkpoint", "later in the checkpoint"])
def test_a_write_that_finds_no_room_is_named_and_not_requeued(launched, largest_file, at_step_2, size):
    at_step_2(lambda: largest_file(size))
    launch = launched("model.dim=128")
    ((cause, _),) = launch.failures("refusal").values()
    assert launch.ending() == Ending.REFUSED and os.strerror(errno.EFBIG) in cause and str(launch.run.path) in cause


@pytest.mark.parametrize("is_running", [False, True])
def test_vanished_data_is_requeued_and_no_host_is_blamed(launched, at_step_2, photos, tmp_path, is_running):
    if is_running:
        shutil.copytree(photos, tmp_path / "data")
        at_step_2(lambda: (tmp_path / "data").rename(tmp_path / "away"))
    launch = launched(*LONG, f"data.path={tmp_path / 'data'}")
    failure = find_failure_cause(launch, "srun: error: node1: task 0: Exited with exit code 2")
    assert launch.ending() == Ending.CRASHED and str(tmp_path / "data") in failure.cause and not failure.hosts
    assert len(saved_steps(launch.run.path)) == is_running


def test_a_run_is_finished_only_when_its_last_backbone_is_written(train, at_step_2, capsys):
    train("run", "run.steps=2", "run.stop_at=1")
    at_step_2(lambda: signal.raise_signal(signal.SIGTERM))
    rows = status(train("run", "run.steps=2", status=128 + signal.SIGTERM), capsys)
    assert rows["state"] == "stopped" and "not that of the last step" in rows["backbone"]
    assert status(train("run", "run.steps=2"), capsys)["state"] == "finished"


def test_a_local_smoke_test_that_fails_shows_in_status(launched, tmp_path, capsys):
    launched("cluster=local", "data.path=nowhere", command=SMOKE)
    rows = status(tmp_path / "run", capsys)
    assert rows["state"] == "failed" and "nowhere does not exist" in rows["events"]


@pytest.mark.slow
def test_a_local_smoke_test_shows_in_status_and_can_be_stopped(overrides_for, tmp_path, capsys):
    run, settings = tmp_path / "run", overrides_for("run", "cluster=local", "cluster.smoke_steps=10000")
    command = [sys.executable, "-m", "dinotrain", "launch", "--smoke", *settings]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | ONE_THREAD) as job:
        try:
            wait_until(lambda: list(run.glob("launches/*/run/train.log")), "the smoke test")
            assert status(run, capsys)["state"] == f"running as process {job.pid} on {os.uname()[1]}, a smoke test"
            assert main(["stop", str(run)]) == 0 and job.wait(120)
        finally:
            job.kill()


def test_status_and_a_resume_do_not_hold_all_metrics(train, capsys):
    run = RunFolder(train("run", "run.stop_at=1"))
    row = run.metrics.read_text().split(",", 1)[1]
    run.metrics.write_text("".join(f'{{"step": {step},{row}' for step in range(1, 30_001)) + '{"note": "mine"}\r\n')
    config = load_config(["recipe=demo", "run.steps=30000"])
    tracemalloc.start()
    try:
        assert status(run.path, capsys)["step"].startswith("30,000 of")
        run.begin(config, 29_999)
        assert tracemalloc.get_traced_memory()[1] < run.metrics.stat().st_size / 10
    finally:
        tracemalloc.stop()
    assert run.metrics.read_text().endswith(f'{{"step": 29999,{row}{{"note": "mine"}}\n')
