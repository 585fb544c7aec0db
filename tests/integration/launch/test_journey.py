"""docs/tutorials/foundation-model.md at toy size, on a real SLURM: from a raw pool to two scored students."""

import json
import shutil

import pytest

from dinotrain.cli.entry import main
from tests.support.processes import wait_until
from tests.support.run_outputs import losses, records
from tests.support.toy import AT_PEAK_LR

pytestmark = pytest.mark.slow
ONE_NODE = "cluster.nodes=1"


def test_from_a_raw_pool_to_two_scored_students(cluster, finished_run, overrides_for, photos, tmp_path):
    def launch(*settings, after=None):
        return cluster.launch(*settings, *[f"cluster.after={after}"] * bool(after))

    pool, curated, shards = shutil.copytree(photos, tmp_path / "pool"), tmp_path / "curated", tmp_path / "shards"
    shutil.copy(pool / "red/0.jpg", pool / "red/copy.jpg")
    judge = f"model={finished_run}", "duplicates.threshold=0.9999"
    job = launch("curate", f"data.path={pool}", *judge, "size=16", f"out={curated}")
    job = launch("pack", f"data.path={curated}", f"out={shards}", "images_per_shard=6", ONE_NODE, after=job)
    cluster.wait_for(job, "COMPLETED")
    assert "red/" in (curated / "removed.tsv").read_text() and len(list(shards.glob("*.tar"))) == 3
    (mixture := tmp_path / "mix.yaml").write_text(
        f"sources: {{curated: {{path: shards}}, clean: {{path: {photos}, own_steps: 0.1}}}}"
    )

    first, data = tmp_path / "first", f"data.path={mixture}"
    settings = overrides_for(
        "first", *AT_PEAK_LR, data, "run.steps=200", "checkpoint.snapshot_every=40", recipe="dinov3_7b"
    )
    cluster.wait_for_steps(job := launch(*settings), first, attempt=1)
    cluster.preempt(hold_s=600)
    wait_until(lambda: cluster.status(first)["state"] == "requeued", "the preemption", pause=1)
    cluster.dinotrain("stop", first)
    cluster.clear()
    saved = len(losses(first))
    job = launch(*settings, ONE_NODE)

    def stage(name, recipe, *more):
        own = f"run.dir={tmp_path / name}", data, "log.every=1", "run.steps=4", "compute.float8=none"
        return launch(f"recipe={recipe}", *own, *more, after=job)

    job = stage("gram", "dinov3_7b_gram", f"init.weights={first}")
    sizes = "crops.sizes=[[16,8,24,1],[24,12,32,1]]", "crops.global_size=16", "crops.local_count=2"
    batch = "batch.size=8", "batch.micro=4"
    job = stage("high", "dinov3_7b_highres", f"init.weights={tmp_path / 'gram'}", *sizes, *batch, "loss.koleo_group=8")
    small = "model.depth=1", "model.heads=2", "heads.cls.hidden=8", "heads.patch.hidden=8", *batch
    small += "crops.global_size=16", "crops.local_size=8", "students.vit_s_plus=null", "students.vit_l=null"
    for name, width in (("vit_s", 16), ("vit_b", 24)):
        small += f"students.{name}.model.dim={width}", f"students.{name}.batch.micro=4"
    job = stage("students", "dinov3_multidistill", f"distill.teacher={tmp_path / 'high'}", *small)
    sets = f"train={photos}", "holdout=0.25", ONE_NODE
    scoring = [
        launch("eval", f"model={tmp_path / 'students' / name}", *sets, f"out={tmp_path / name}", after=job)
        for name in ("vit_s", "vit_b")
    ]
    for job in scoring:
        cluster.wait_for(job, "COMPLETED", seconds=600)

    log = (first / "train.log").read_text()
    assert log.index("2 × cpu") < log.index(f"SIGTERM: saved and stopped at step {saved}") < log.index("1 × cpu")
    assert [step for step, _ in losses(first)] == list(range(1, 201))
    ended, carried_on = records(first / "metrics.jsonl")[-1], records(tmp_path / "gram/metrics.jsonl")[-1]
    assert (ended["images/curated"], ended["images/clean"]) == (180 * 8, 20 * 8)
    assert carried_on["images/curated"] + carried_on["images/clean"] == 204 * 8 and "gram" in carried_on
    for name in ("vit_s", "vit_b"):
        assert (
            main(["eval", f"model={tmp_path / 'students' / name}", *sets[:2], f"out={tmp_path / 'here' / name}"]) == 0
        )
        launched, here = (
            json.loads((out / name / "results.json").read_text()) for out in (tmp_path, tmp_path / "here")
        )
        assert launched["top1"] == here["top1"] and launched["scored"] == 6
    assert cluster.status(tmp_path / "students")["state"] == "finished"
    cluster.dinotrain("report", *(tmp_path / name for name in ("first", "gram", "high", "students")))
    page = (first / "report.html").read_text()
    assert all(
        part in page for part in ("students/vit_b", "is preempted", "passes/clean", "dinov3_7b_highres at step 4")
    )
