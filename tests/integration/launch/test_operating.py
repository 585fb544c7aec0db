"""The work of a long job's operator, on a real SLURM."""

import json
import re
import shutil
import sys

import pytest

from dinotrain.cli.entry import main
from dinotrain.runs.folder import RunFolder
from tests.support.paths import ROOT
from tests.support.run_outputs import alerts, losses, saved_steps
from tests.support.slurm_cluster import TWO_NODES, submitted

pytestmark = pytest.mark.slow
ENDLESS = ["run.steps=100000", "checkpoint.every=100000"]
BAD_NODE = "127.0.1.2"
FAULT = f"""\
import os, sys, threading, time

def die_in_training():
    while not os.path.exists(os.environ["METRICS"]):
        time.sleep(0.05)
    os.kill(os.getpid(), 9)

if os.environ.get("SLURMD_NODENAME") == "{BAD_NODE}" and "SLURM_STEP_ID" in os.environ:
    threading.Thread(target=die_in_training, daemon=True).start()
"""


def test_a_smoke_test_passes_and_leaves_the_run_alone(cluster, overrides_for, photos, tmp_path):
    assert main(["pack", f"data.path={photos}", f"out={tmp_path / 'shards'}"]) == 0
    shutil.rmtree(index := tmp_path / "shards/dinotrain-index")
    (tmp_path / "shards/pack.json").unlink()
    run, more = tmp_path / "run", ["cluster.smoke_steps=4", "cluster.ranks_per_node=2", "batch.size=16"]
    job = cluster.launch(
        *overrides_for("run", *ENDLESS, *more, f"data.path={index.parent}", "cluster.sbatch.hold=true"), "--smoke"
    )
    assert index.exists()
    cluster.run("scontrol", "release", job)
    cluster.wait_for(job, "COMPLETED", restarts=0)
    shown = cluster.status(run)["events"]
    for part in (
        "4 × CPU on 2 hosts",
        "over 4 ranks",
        "within a node",
        "reads the data",
        "reloaded, trained to step 8",
    ):
        assert part in shown
    rate, days = map(
        float, re.search(r"measured ([\d.]+) images/s, the 100,000 steps take ([\d.]+) days", shown).groups()
    )
    assert days == pytest.approx(100_000 * 16 / rate / 86400, abs=0.006, rel=0.02)
    assert sorted(path.name for path in run.glob("compile_cache/*")) == ["node_0", "node_1"]
    assert not (run / "run.json").exists() and not list(run.rglob("*.distcp"))


def test_a_smoke_test_names_unreadable_data_and_holds_back_the_job_behind_it(cluster, overrides_for, photos, tmp_path):
    for image in shutil.copytree(photos, tmp_path / "data").glob("*/*"):
        image.write_bytes(b"no image")
    settings = overrides_for("run", f"data.path={tmp_path / 'data'}")
    smoke = cluster.launch(*settings, "--smoke", "cluster.sbatch.hold=true")
    real = cluster.launch(*settings, f"cluster.after={smoke}")
    cluster.run("scontrol", "release", smoke)
    cluster.wait_for(smoke, "FAILED", restarts=0)
    cluster.wait_for(real, "CANCELLED")
    rows = cluster.status(tmp_path / "run")
    assert rows["state"] == "failed"
    assert re.search(r"rank 0 on 127\S+ cannot read 32 of 32 images of data.path=.*such as .*\.jpg", rows["events"])


def test_a_job_whose_rank_keeps_crashing_on_one_node_finishes_on_the_others(
    cluster, overrides_for, tmp_path, offline_wandb
):
    (fault := tmp_path / "fault").mkdir()
    (fault / "sitecustomize.py").write_text(FAULT)
    run = tmp_path / "run"
    variables = f"cluster.environment.PYTHONPATH={fault}", f"cluster.environment.METRICS={run / 'metrics.jsonl'}"
    job = cluster.launch(*overrides_for("run", "run.steps=20", "wandb.project=tests", *variables))
    assert cluster.wait_for(job, "COMPLETED", restarts=1)["NodeList"] == "127.0.1.[1,3]"
    rows = cluster.status(run)
    assert f"rank 1 on {BAD_NODE} crashed" in rows["events"] and f"{BAD_NODE} is excluded" in rows["events"]
    assert (rows["state"], rows["restarts"]) == ("finished", "1") and BAD_NODE in alerts(run)["Job failed"]


def test_status_and_stop_of_a_pending_running_requeued_and_finished_job(cluster, overrides_for, tmp_path):
    run, settings = tmp_path / "run", overrides_for("run", *ENDLESS, "cluster.nodes=1")
    job = cluster.launch(*settings, "cluster.sbatch.hold=true")
    rows = cluster.status(run)
    assert rows["state"] == "pending" and rows["job"].startswith(f"{job} PENDING (JobHeld")
    assert f"in use by SLURM job {job}" in cluster.dinotrain("launch", *settings, check=False).stderr
    assert "no job" in cluster.dinotrain("stop", shutil.copytree(run, tmp_path / "copy"))
    assert f"cancelled job {job}" in cluster.dinotrain("stop", run)
    cluster.wait_for(job, "CANCELLED")

    cluster.wait_for_steps(job := cluster.launch(*settings), run, attempt=1)
    rows = cluster.status(run)
    assert rows["state"] == "running" and rows["job"].startswith(f"{job} RUNNING on 127.0.1.")
    assert "of 100,000" in rows["step"] and "images/s" in rows["speed"] and "about" in rows["time left"]
    cluster.run("scancel", "--signal=STOP", job)
    cluster.wait_for(job, "STOPPED")
    rows = cluster.status(run)
    assert rows["state"] == "running" and rows["job"].startswith(f"{job} STOPPED on 127.0.1.")
    assert "cannot save now" in cluster.dinotrain("stop", run, check=False).stderr
    RunFolder(run).stop_request.unlink()
    cluster.run("scancel", "--signal=CONT", job)
    cluster.wait_for(job, "RUNNING")
    cluster.run("scontrol", "requeuehold", job)
    cluster.wait_for(job, "PENDING", restarts=1)
    rows = cluster.status(run)
    assert rows["state"] == "requeued" and rows["checkpoint"].startswith(f"step {len(losses(run))},")
    assert rows["restarts"] == "1" and f"cancelled job {job}" in cluster.dinotrain("stop", run)
    assert cluster.status(run)["state"] == "stopped"

    cluster.wait_for_steps(job := cluster.launch(*settings, "cluster.nodes=2"), run, attempt=2, restarts=0)
    assert cluster.dinotrain("stop", run).endswith(f"step_{len(losses(run)):08d}\n")
    assert saved_steps(run)[-1] == len(losses(run)) and cluster.status(run)["state"] == "stopped"
    cluster.wait_for(job, "CANCELLED", restarts=0)

    job = cluster.launch(*settings, f"run.steps={len(losses(run)) + 1}", "run.accept_changes=true")
    cluster.wait_for(job, "COMPLETED")
    assert cluster.status(run)["state"] == "finished" and "no job" in cluster.dinotrain("stop", run)


def test_a_chained_stage_waits_out_a_requeue(cluster, overrides_for, tmp_path):
    one, first = ["cluster.nodes=1", "checkpoint.snapshot_every=10"], tmp_path / "first"
    job = cluster.launch(*overrides_for("first", *one, "run.steps=150", "seed=7", "cluster.sbatch.hold=true"))
    settings = overrides_for("second", *one, f"init.weights={first}", f"cluster.after={job}", recipe="dinov3_7b_gram")
    later = cluster.launch(*(word for word in settings if not word.startswith(("model.", "heads."))))
    cluster.run("scontrol", "release", job)
    cluster.wait_for_steps(job, first, attempt=1)
    cluster.run("scancel", "--signal=USR2", job)
    cluster.wait_for_steps(job, first, attempt=2)
    assert f"PENDING (afterok:{job}" in cluster.status(tmp_path / "second")["job"]
    cluster.wait_for(later, "COMPLETED")
    stored = json.loads((tmp_path / "second/checkpoints/step_00000006/checkpoint.json").read_text())
    assert stored["config"]["init"]["first_step"] == 150 and stored["config"]["seed"] == 7


def test_the_scaling_benchmark_has_a_row_for_each_size(cluster, overrides_for, tmp_path):
    settings = [
        word for word in overrides_for("unused")[1:] if not word.startswith(("batch.size", "data.path", "run.dir"))
    ]
    arguments = " ".join(f"'{word}'" for word in [*settings, *TWO_NODES[1:], f"--out={tmp_path}"])
    shown = cluster.run("make", "-s", "bench", "NODES=2", f"PYTHON={sys.executable}", f"ARGS={arguments}", cwd=ROOT)
    cluster.wait_for(submitted(shown)[1], "COMPLETED")
    rows = json.loads((tmp_path / "scaling.json").read_text())["rows"]
    assert [row["ranks"] for row in rows.values()] == [1, 2] and "of the first row" in (
        tmp_path / "scaling.md"
    ).read_text()
