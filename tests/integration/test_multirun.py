"""Sweeps in Hydra's notation."""

import pytest
import torch

from dinotrain.cli.entry import main
from dinotrain.cli.multirun import sweep
from dinotrain.errors import UserError
from dinotrain.utils.process_state import process_restored
from dinotrain.utils.torch_internals import allow_graphs
from tests.support.run_outputs import losses, saved_steps


def test_each_combination_is_a_run_of_its_own_and_the_same_command_resumes(train, overrides_for, tmp_path, capsys):
    swept = overrides_for("sweep", "seed=0,1", "optim.betas=[0.5,0.9],[0.9,0.999]", "run.steps=3")
    assert main(["train", "--multirun", *swept, "run.stop_at=2"]) == main(["train", *swept, "-m"]) == 0
    names = [f"seed={seed}_optim.betas=-{betas}" for seed in (0, 1) for betas in ("0.5-0.9", "0.9-0.999")]
    assert sorted(path.name for path in (tmp_path / "sweep").iterdir()) == names
    assert capsys.readouterr().out.count("resuming from step 2") == 4
    assert losses(tmp_path / "sweep" / names[3]) == losses(train("alone", "seed=1", "run.steps=3"))
    assert main(["report", str(tmp_path / "sweep")]) == 0


def test_a_bad_combination_is_refused_before_any_job_starts(overrides_for, tmp_path, capsys):
    assert main(["train", "-m", *overrides_for("sweep", "crops.flip=0.5,2")]) == 2
    assert "with crops.flip=2: crops.flip=2.0 must be at most 1" in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_a_launch_has_a_job_for_each(overrides_for, tmp_path, capsys):
    assert main(["launch", "--dry", "-m", *overrides_for("sweep", "seed=range(3)", "cluster.gpus_per_node=0")]) == 0
    assert capsys.readouterr().out.count("#SBATCH --requeue") == 3


@pytest.mark.slow
def test_a_local_launch_runs_them_in_turn(overrides_for, tmp_path):
    assert main(["launch", "-m", *overrides_for("sweep", "seed=0,1", "cluster=local", "run.steps=2")]) == 0
    assert [saved_steps(tmp_path / f"sweep/seed={seed}") for seed in range(2)] == [[2], [2]]


def test_paths_and_folders(tmp_path):
    (tmp_path / "a,b").mkdir()
    first, second = sweep(
        ["recipe=demo", f"data.path={tmp_path / 'a,b'}", "init.weights=x/007,../y", "eps='1,2'"], "run.dir"
    )
    assert first.arguments[1:] == [
        f"data.path={tmp_path / 'a,b'}",
        "init.weights=x/007",
        "eps='1,2'",
        "run.dir=runs/demo-sweep/init.weights=x-007",
    ]
    assert second.arguments[-1] == "run.dir=runs/demo-sweep/init.weights=..-y"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=1"], "needs a setting with several values"),
        (["seed=1,1"], "would share the folder"),
        (["seed=range(1000000000000)"], "at most 1,000 jobs"),
        (["seed=interval(0,1)"], "must list its values"),
        (["run.dir=a,b"], "cannot be swept"),
    ],
)
def test_what_is_no_sweep_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        sweep(overrides, "run.dir")


def test_a_job_leaves_no_switch_set_for_the_next(overrides_for):
    assert main(["train", "-m", *overrides_for("sweep", "compute.deterministic=false,true", "run.steps=1")]) == 0
    assert not torch.are_deterministic_algorithms_enabled()


def test_compiled_jobs_do_not_use_up_each_others_graphs():
    @torch.compile(backend="eager", fullgraph=True, dynamic=False)
    def doubled(x):
        return 2 * x

    for size in range(2, 30):
        with process_restored():
            allow_graphs(1)
            assert doubled(torch.ones(size)).sum() == 2 * size
