"""The package as pip installs it, run outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, records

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


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_demo_runs_outside_the_checkout(form, repository, tmp_path):
    pip, site, source = [sys.executable, "-m", "pip"], tmp_path / "site", f"git+{repository.as_uri()}"
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, source)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import dinotrain; print(dinotrain.__file__)", **outside).startswith(str(site))
    assert "k-NN before" in run(site / "bin/dinotrain", "train", "recipe=demo", "run.steps=3", **outside)
    assert records(tmp_path / "runs/demo/metrics.jsonl")[-1]["step"] == 3
    assert (site / "dinotrain/data/sample/LICENSE.txt").exists()
