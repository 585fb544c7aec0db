"""Launched jobs on a real SLURM."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.quality.soak import stored_state
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, saved_steps
from tests.support.slurm_cluster import TWO_NODES, logs, obstacle, slurm_cluster, submitted
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(obstacle()), reason=obstacle() or "")]
CANCELLED_AFTER_THE_DECISION = """\
import sys
from dinotrain.launch.slurm.requeue import FailureCause, _requeue_after_crash
_requeue_after_crash(None, None, sys.argv[1], None, FailureCause("a crash"))
"""


def rank_pid(run, rank):
    """The oldest process of that rank of this run's job; the others are its workers."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command, variables = (process / "cmdline").read_bytes(), (process / "environ").read_bytes().split(b"\0")
        except OSError:
            continue
        is_rank = command.startswith(os.fsencode(sys.executable)) and os.fsencode(run) in command
        if is_rank and f"SLURM_PROCID={rank}".encode() in variables:
            found.append(int(process.name))
    return min(found, key=lambda pid: psutil.Process(pid).create_time())


def test_time_limit_preemption_and_a_killed_rank_change_no_bit(cluster, overrides_for, tmp_path):
    settings = [*AT_PEAK_LR, "run.steps=100", "checkpoint.every=20", "data.workers=1", "compute.sharding=full"]
    run = tmp_path / "it's a run; #1"
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "dinotrain", checkout / "dinotrain")
    job = cluster.launch(*overrides_for(run.name, *settings), cwd=checkout)
    (checkout / "dinotrain/train/step.py").write_text("raise SystemExit('the job ran the edited checkout')")

    cluster.wait_for_steps(job, run, attempt=1)
    cluster.run("scancel", "--signal=USR2", job)
    cluster.wait_for_steps(job, run, attempt=2)
    cluster.preempt()
    cluster.wait_for_steps(job, run, attempt=3)
    os.kill(rank_pid(run, 1), signal.SIGKILL)
    cluster.wait_for(job, "COMPLETED", restarts=3)

    for line in ("SIGUSR2: saved", "time limit is near", "SIGTERM: saved", "is preempted", "crashed: Killed"):
        assert line in logs(run)
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("unbroken", *settings))
    assert losses(run) == losses(tmp_path / "unbroken")
    assert_same(stored_state(run), stored_state(tmp_path / "unbroken"))


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, overrides_for, tmp_path):
    settings, run = overrides_for("run", "run.steps=100000", "checkpoint.every=100000"), tmp_path / "run"
    job = cluster.launch(*settings)
    cluster.wait_for_steps(job, run, attempt=1)
    second = cluster.dinotrain("launch", *settings, *TWO_NODES, check=False)
    assert f"(SLURM job {job})" in second.stderr
    cluster.run("scancel", job)
    cluster.wait_for(job, "CANCELLED", restarts=0)
    assert saved_steps(run) == [len(losses(run))]
    assert "not requeuing" in logs(run)
    cluster.run(sys.executable, "-c", CANCELLED_AFTER_THE_DECISION, job, cwd=ROOT)
    assert cluster.job(job)["JobState"] == "CANCELLED"


def test_a_frozen_rank_is_named_and_requeues_are_bounded(cluster, overrides_for, tmp_path):
    settings = "run.steps=100000", "checkpoint.every=100000", "health.timeout_s=10", "cluster.max_crashes=1"
    job, run = cluster.launch(*overrides_for("run", *settings)), tmp_path / "run"
    cluster.wait_for_steps(job, run, attempt=1)
    os.kill(rank_pid(run, 1), signal.SIGSTOP)
    cluster.wait_for_steps(job, run, attempt=2)
    assert "no answer from rank 1" in logs(run)
    os.kill(rank_pid(run, 0), signal.SIGKILL)
    cluster.wait_for(job, "FAILED", restarts=1)


def test_an_error_of_the_users_is_not_requeued(cluster, overrides_for, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    job = cluster.launch(*overrides_for("run", f"data.path={data}", "cluster.sbatch.hold=true"))
    shutil.rmtree(data)
    data.write_text("no folder any more")
    cluster.run("scontrol", "release", job)
    cluster.wait_for(job, "FAILED", restarts=0)
    rows = cluster.status(tmp_path / "run")
    assert rows["state"] == "failed" and f"data.path={data}" in rows["events"]


def test_what_slurm_refuses_is_one_line(cluster, overrides_for, tmp_path):
    (line,) = cluster.dinotrain(
        "launch", *overrides_for("run", *TWO_NODES, "cluster.partition=absent"), check=False
    ).stderr.splitlines()
    assert "SLURM refused the job" in line and "partition" in line
    assert not list(tmp_path.glob("run/launches/*"))


def test_32_nodes_of_8_gpus_accept_the_7b_job(photos, tmp_path):
    command = ["make", "-s", "launch", "RECIPE=dinov3_7b", "NODES=32", f"DATA={photos}", f"PYTHON={sys.executable}"]
    # The job gets its nodes, but its set-up ends it before 256 ranks start on this machine.
    command.append(f"ARGS=run.dir={tmp_path} 'cluster.setup=[exit]'")
    with slurm_cluster(32) as cluster:
        shown = cluster.run(*command, cwd=ROOT)
        job = cluster.wait_for(submitted(shown)[0], "COMPLETED")
    assert (job["NumNodes"], job["NumTasks"], job["TresPerNode"].rpartition(":")[2]) == ("32", "256", "8")
    assert "4096 images" in shown and "3.70M patch tokens a step" in shown and "6.7B parameters" in shown


def test_another_command_runs_on_two_nodes(cluster, finished_run, photos, tmp_path):
    overrides = (
        f"model={finished_run}",
        f"train={photos}",
        "holdout=0.25",
        "batch=4",
        f"out={tmp_path / 'knn'}",
    )
    cluster.wait_for(cluster.launch("eval", *overrides), "COMPLETED", restarts=0)
    assert cluster.status(tmp_path / "knn.job")["state"] == "finished"
    assert '"scored": 6' in (tmp_path / "knn/results.json").read_text()
