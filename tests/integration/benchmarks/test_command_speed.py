"""That commands skip needless work. No test is timed: they count imports and calls."""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
import webdataset

import dinotrain
from benchmarks.speed import suites
from benchmarks.speed.commands import cli as command_cases
from benchmarks.speed.commands import functions as function_cases
from benchmarks.speed.commands import internals
from benchmarks.speed.request import Request
from dinotrain import cli
from dinotrain.cli.commands import COMMANDS
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.interop.files import tensor_files
from tests.support.paths import ROOT
from tests.support.run_outputs import records
from tests.support.toy import toy_overrides

SLOW_PARTS = ["torch._dynamo", "torch.distributed.tensor", "sympy", "torchvision", "wandb", "transformers", "hydra"]


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speed") / "run"
    settings = toy_overrides("dinov3_vits16", f"data.path={photos}", f"run.dir={folder}", "run.steps=3")
    assert cli.main(["train", *settings, "model.layer_scale=0.5"]) == 0
    return folder


def imported_by(commands, *more_lines):
    """The modules of a new process that has run these commands."""
    lines = ["import sys, dinotrain", "from dinotrain.cli import main"]
    lines += [f"assert main({command.split()!r}) == 0" for command in commands]
    program = "\n".join([*lines, *more_lines, "print(*sys.modules)"])
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return set(ended.stdout.splitlines()[-1].split())


def test_commands_without_tensors_import_neither_pytorch_nor_hydra(run, photos, tmp_path):
    commands = [
        f"status {run}",
        f"stop {run}",
        f"pack data.path={photos} out={tmp_path}/shards workers=1",
        f"index data.path={tmp_path}/shards workers=1",
        f"stats data.path={photos} workers=1",
        f"report {run} out={tmp_path}/report.html",
    ]
    assert [command.split()[0] for command in commands] == [name for name in COMMANDS if not COMMANDS[name].needs_torch]
    assert not imported_by(commands) & {"torch", "hydra"}


def test_inference_imports_no_slow_part_that_it_does_not_use(run, photos, tmp_path):
    commands = [
        f"embed model={run} data.path={photos} out={tmp_path}/features device=cpu",
        f"eval model={run}/backbone data.path={photos} holdout=0.3 out={tmp_path}/scores device=cpu",
        f"predict model={tmp_path}/scores data.path={photos} out={tmp_path}/predicted device=cpu",
        f"search model={run} pool={tmp_path}/features data.path={photos} out={tmp_path}/hits.csv device=cpu",
        f"export model={run} format=official out={tmp_path}/exported",
    ]
    calls = [
        f"dinotrain.load_backbone('{tmp_path}/exported')",
        f"dinotrain.embed(model='{run}', data='{photos}', out='{tmp_path}/again', device='cpu')",
    ]
    assert not imported_by(commands, *calls).intersection(SLOW_PARTS)


def test_a_shard_has_the_bytes_that_webdataset_would_write(photos, tmp_path):
    assert cli.main(["pack", f"data.path={photos}", f"out={tmp_path}/shards", "workers=1"]) == 0
    shard, samples, theirs = tmp_path / "shards/shard-000000.tar", {}, io.BytesIO()
    with tarfile.open(shard) as tar:
        for member in tar:
            key, suffix = member.name.split(".")
            samples.setdefault(key, {"__key__": key})[suffix] = tar.extractfile(member).read()
    with webdataset.TarWriter(theirs, encoder=False, compress=False, mtime=0) as writer:
        for sample in samples.values():
            writer.write(sample)
    assert len(samples) == 24 and shard.read_bytes() == theirs.getvalue()


def test_a_file_of_weights_is_not_opened_again_for_each_tensor(run, monkeypatch):
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda path, **how: opened.append(path) or safe_open(path, **how))
    wanted = dinotrain.load_backbone(run / "backbone").state_dict()
    assert opened.count(run / "backbone/model.safetensors") == 2  # for its header, and for its tensors
    monkeypatch.setattr(tensor_files, "_REOPEN_SAFETENSORS_BYTES", 0)
    torch.testing.assert_close(dinotrain.load_backbone(run / "backbone").state_dict(), wanted, rtol=0, atol=0)
    assert len(opened) > len(wanted)


@pytest.mark.parametrize(
    ("overrides", "stops", "looks"),
    [
        ([], [4], 2),  # at the start, and after the first step that moves the backbone
        ([], [2, 4], 3),  # and once after the resume
        (["adapt.patch_embed=true"], [4], 5),
        (["init.carry=everything"], [4], 5),  # the EMA goes on moving towards the frozen student
    ],
)
def test_a_frozen_backbone_is_scored_only_once(train, run, monkeypatch, overrides, stops, looks):
    found, look = [], OnlineEvaluation.look
    monkeypatch.setattr(OnlineEvaluation, "look", lambda *arguments: found.append(look(*arguments)) or found[-1])
    settings = [f"init.weights={run}", "schedule.backbone_freeze.steps=3", "eval.every=1", "eval.holdout=0.3"]
    settings += ["model.layer_scale=0.5", "schedule.momentum.peak=0.5", "schedule.lr.warmup.steps=0", *overrides]
    for stop in stops:
        folder = train("run", *settings, f"run.stop_at={stop}")
    scores = records(folder / "eval.jsonl")
    assert len(found) == looks
    assert [record.pop("step") for record in scores] == [0, 1, 2, 3, 4]
    assert len(list(folder.glob("pictures/step_*/pca.png"))) == 5
    assert "knn" in scores[0] and scores[4] != scores[3]
    assert (scores[0] == scores[3]) == (not overrides)


def test_the_memory_suite_is_bounded_and_says_what_it_measures(monkeypatch, capsys):
    sizes = []

    def run_in_subprocess(request):
        sizes.append(int(dict(override.split("=") for override in request.overrides).get("batch.micro", 64)))
        return {"peak_memory_mib": 800 + 0.3 * sizes[-1], "precision": "float32", "device": "cpu"}

    monkeypatch.setattr(Request, "run_in_subprocess", run_in_subprocess)
    options = argparse.Namespace(limit_mib=12_000, most_micro=1024)
    labels = [label for label, _ in suites.memory(Request(["recipe=demo"]), options)]
    assert max(sizes) == 1024
    assert labels[-1] == "batch.micro=1024 fits in 12000 MiB; --most-micro allows more"
    assert capsys.readouterr().err.count("measuring ") == len(sizes)


def test_each_command_and_function_has_a_case():
    assert {case.name.split()[0] for case in command_cases.CASES} == set(COMMANDS)
    functions = {name for name in dinotrain.__all__ if name.islower()} - {"setting"}  # which register() times
    assert {case.name for case in function_cases.CASES} == {f"{name}()" for name in (*functions, "check_plugin")}


def test_the_private_modules_of_the_cases_are_found_under_their_former_names(tmp_path, monkeypatch):
    find = internals.private_module.__wrapped__  # without its cache
    for name in internals._FORMER_MODULES:
        assert find(name).__name__ == f"dinotrain.{name}"
    (tmp_path / "config").mkdir()
    (tmp_path / "config/schema.py").touch()
    monkeypatch.setattr(dinotrain, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setitem(sys.modules, "dinotrain.data.reading", argparse)
    assert find("data.read_ahead") is argparse


def test_the_harness_times_the_checkout_that_it_is_given(tmp_path):
    package = shutil.copytree(ROOT / "dinotrain", tmp_path / "checkout/dinotrain")
    (package / "__main__.py").write_text("ballast = b'x' * (200 << 20)")
    command = [
        sys.executable,
        "-m",
        "benchmarks.speed.commands",
        "--code",
        package.parent,
        "--out",
        tmp_path / "out.json",
    ]
    ended = subprocess.run([*command, "index"], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "| index | tarfile | 1,000 images |" in ended.stdout
    rows = json.loads((tmp_path / "out.json").read_text())["cases"]["index"]["rows"]
    assert [row["size"] for row in rows] == [1000, 10_000]
    for row in rows:
        assert row["plain"]["peak_mib"] < 100 < 200 < row["ours"]["peak_mib"]
        assert row["ours"]["seconds"] > 0 and row["ours"]["cpu_seconds"] > 0


def test_the_console_script_and_launched_commands_find_their_entry_points():
    assert "dinotrain = dinotrain.cli:main" in (ROOT / "setup.cfg").read_text()
    assert cli.main(["status", "--settings"]) == 0
    assert cli.run_command(["status", "--settings"]) == 0
