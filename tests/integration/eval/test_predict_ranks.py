"""Heads and predictions do not depend on the number of ranks."""

import json

import pytest

from tests.support.predictions import (
    TASKS,
    eval_command,
    predict_command,
    reported_scores,
    scores_of_table,
    write_sets,
)
from tests.support.processes import torchrun


def test_on_two_ranks_predict_reproduces_the_score_of_each_task(model, tmp_path):
    sets = write_sets(tmp_path / "sets")
    commands = []
    for task in TASKS:
        commands.append(eval_command(task, model, sets, tmp_path / task))
        commands.append(predict_command(task, tmp_path / task, sets, tmp_path / f"{task}-predicted"))
    torchrun(2, "-m", "tests.support.eval_script", json.dumps(commands))

    for task in TASKS:
        reported = reported_scores(task, json.loads((tmp_path / task / "results.json").read_text()))
        for folder in (task, f"{task}-predicted"):
            scores = scores_of_table(task, tmp_path / folder / "predictions.csv", sets)
            assert {name: scores[name] for name in reported} == pytest.approx(reported, rel=1e-4), folder
