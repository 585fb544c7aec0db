"""The package as pip installs it, run outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from benchmarks.quality.soak import stored_state
from tests.support.paths import ROOT
from tests.support.plugged import write_users_file
from tests.support.processes import ONE_THREAD, torchrun_command
from tests.support.run_outputs import losses, records
from tests.support.tensors import assert_same

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted work is tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=copy)
    return copy


def installed(form, repository, folder):
    pip, site, source = [sys.executable, "-m", "pip"], folder / "site", f"git+{repository.as_uri()}"
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, repository)
        (source,) = folder.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, source)
    return site


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_demo_runs_outside_the_checkout(form, repository, tmp_path):
    site = installed(form, repository, tmp_path)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import dinotrain; print(dinotrain.__file__)", **outside).startswith(str(site))
    assert "verdict against" in run(site / "bin/dinotrain", "train", "recipe=demo", "run.steps=3", **outside)
    assert records(tmp_path / "runs/demo/metrics.jsonl")[-1]["step"] == 3
    assert (site / "dinotrain/data/sample/LICENSE.txt").exists() and (site / "dinotrain/py.typed").exists()


def test_a_job_of_the_wheel_with_a_users_plug_ins_outlives_their_file(
    cluster, repository, overrides_for, photos, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(installed("wheel", repository, tmp_path)))
    mine, folder = [*write_users_file(tmp_path, photos), "run.steps=60", "data.workers=1"], tmp_path / "launched"
    mine.append("compute.sharding=full")  # so that two nodes are laid out as torchrun's two ranks
    run(
        *torchrun_command(2, "-m", "dinotrain", "train", *overrides_for("two", *mine)),
        cwd=tmp_path,
        env=os.environ | ONE_THREAD,
    )
    run(sys.executable, "-m", "dinotrain", "train", *overrides_for("one", *mine, "run.stop_at=10"), cwd=tmp_path)
    one, two = ([loss for _, loss in losses(tmp_path / name)[:10]] for name in ("one", "two"))
    print(f"one rank and two differ by {max(abs(a - b) for a, b in zip(one, two, strict=True)):.2g}")
    assert one == pytest.approx(two, abs=1e-4)

    job = cluster.launch(*overrides_for(folder.name, *mine), cwd=tmp_path)
    (tmp_path / "mine.py").unlink()
    cluster.wait_for_steps(job, folder, attempt=1)
    cluster.run("scancel", "--signal=USR2", job)
    cluster.wait_for(job, "COMPLETED", restarts=1)
    assert losses(folder) == losses(tmp_path / "two") and (folder / "metrics.csv").exists()
    assert_same(stored_state(folder), stored_state(tmp_path / "two"))
