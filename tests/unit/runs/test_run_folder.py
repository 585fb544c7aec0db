"""A run deletes and overwrites only what it wrote, and takes links and mount points for folders."""

import subprocess
from contextlib import contextmanager

import pytest

from dinotrain.runs.folder import RunFolder
from tests.support.run_outputs import saved_steps, weights

PRUNING = "checkpoint.every=1", "checkpoint.keep=1", "run.steps=4", "eval.every=1"


@contextmanager
def leading_to(how, path, target):
    path.parent.mkdir(exist_ok=True)
    if how == "link":
        yield path.symlink_to(target)
        return
    path.mkdir()
    if subprocess.run(["mount", "--bind", target, path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield
    finally:
        subprocess.run(["umount", path], check=True)


def test_a_users_files_survive_resuming_and_pruning(train):
    run = train("run", *PRUNING, "run.stop_at=1")
    (run / "pictures/step_00000009").mkdir()
    for folder in ("backbone", "checkpoints/step_00000001", "pictures/step_00000009"):
        (run / folder / "README.md").write_text("mine")
    train("run", *PRUNING)
    assert saved_steps(run) == [4] and RunFolder(run).backbone_step() == 4
    kept = ["backbone", "checkpoints/removed_step_00000001", "pictures/removed_step_00000009"]
    assert sorted(run.rglob("README.md")) == [run / folder / "README.md" for folder in kept]
    assert len(list((run / kept[1]).iterdir())) == 1


@pytest.mark.parametrize("how", ["link", "mount"])
def test_an_archived_checkpoint_is_resumed_from_and_never_pruned(train, tmp_path, how):
    first = train("run", *PRUNING, "run.stop_at=1") / "checkpoints/step_00000001"
    files = sorted((archive := first.rename(tmp_path / "archive")).iterdir())
    with leading_to(how, first, archive):
        assert saved_steps(train("run", *PRUNING)) == [1, 4]
    assert sorted(archive.iterdir()) == files


@pytest.mark.parametrize("how", ["link", "mount"])
@pytest.mark.parametrize("name", ["backbone", "checkpoints"])
def test_a_folder_of_a_run_may_lie_on_other_storage(train, tmp_path, name, how):
    (tmp_path / "scratch/lost+found").mkdir(parents=True)
    with leading_to(how, tmp_path / "run" / name, tmp_path / "scratch"):
        train("run", *PRUNING, "run.stop_at=1")
        assert RunFolder(train("run", *PRUNING)).backbone_step() == 4
    assert weights(tmp_path / "scratch" / ("" if name == "backbone" else "step_00000004"))
    assert (tmp_path / "scratch/lost+found").exists()


def test_a_run_whose_checkpoints_are_out_of_reach_does_not_start_anew(train, refusal, tmp_path):
    run = train("run", "run.stop_at=1")
    (run / "checkpoints").rename(tmp_path / "scratch")
    (run / "checkpoints").symlink_to(tmp_path / "unmounted")
    assert "checkpoints is a link to" in refusal("run") and (run / "metrics.jsonl").read_text()


@pytest.mark.parametrize("name", ["unreadable.jsonl", "backbone/model.safetensors", "pictures/step_00000000/pca.png"])
def test_a_strangers_file_under_one_of_our_names_is_refused(refusal, tmp_path, name):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text("mine")
    assert "is not a run folder but holds" in refusal("run")
