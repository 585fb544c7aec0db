"""A careless user gets one line that names the cause, and an exit status that is not 0."""

import shlex
import subprocess
import sys

import pytest

from dinotrain.cli.commands import COMMANDS
from dinotrain.cli.entry import main
from tests.support.paths import ROOT
from tests.support.toy import toy_overrides

MISTAKES = {
    "train": "recipe=NAME",
    "train recipe=dinov4": "did you mean",
    "train recipe=dinov3_vits16": "data.path=FOLDER",
    "train recipe=demo data.path=absent": "data.path=absent does not exist",
    "train recipe=demo data.path=empty": "holds no images",
    "train recipe=demo batch.sise=8": "did you mean batch.size",
    "train recipe=demo lr=0.1": "did you mean schedule.lr.peak",
    "train recipe=demo --steps 5": "key=value; did you mean run.steps",
    "train recipe=demo batch.size=many": "batch.size=many must be a whole number",
    "train recipe=demo batch.size=0": "at least 1",
    "train recipe=demo batch.size=100": "try batch.micro=50",
    "train recipe=demo crops.global_size=30": "such as 35",
    "train recipe=demo run.dir=notes.txt": "is not a folder",
    "train recipe=demo run.dir=run data.path={photos}": "networks cannot change",
    "train recipe=continue data.path={photos}": "needs init.weights=",
    "train recipe=continue data.path={photos} init.weights=runs/absent": "does not exist",
    "train recipe=continue data.path={photos} init.weights=run model=vit_b": "it needs model.dim=32",
    "train recipe=dinov3_7b_gram data.path={photos} init.weights=run/backbone": "must be a checkpoint",
    "train run.from=run": "give run.dir=",
    "train run.from=empty run.dir=fork": "is not a checkpoint",
    "train recipe=demo run.skip=[5,2]": "earlier step first",
    "train recipe=demo run.skip=5": "must be a list",
    "train recipe=demo data.path=~photos": "write ~/photos",
    "train recipe=demo run.dir=notes.txt/run": "which is a file",
    "train recipe=demo data.path={photos} run.dir={photos}": "is the folder of the images",
    "train recipe=demo model=facebook/dinov2-small": "use init.weights=facebook",
    "plan recipe=dinov3_multidistill students.vitb.batch.micro=40": "did you mean vit_b",
    "launch evall model=run": "nor a command",
    "status ~runs": "write ~/runs",
    "report run outt=page.html": "nor a setting of report",
    "eval model=run train={photos} holdout=0.2 out=scores lr=3": "no effect on task=knn",
    "eval model=run train={photos} holdout=0.2 out=scores batch=100000000000000": "must be at most 1,048,576",
    "eval task=finetune model=run train={photos} holdout=0.2 out=tuned steps=3 step_batch=4 lr=1e30": "try a lower lr",
    "visualize model=run data.path={photos} out={photos}/red/0.jpg": "would overwrite an image",
    "plan recipe=dinov3_7b cluster.nodes=31": "batch.size=3968",
    "launch recipe=demo cluster=local cluster.after=5": "needs SLURM",
    "launch recipe=demo cluster.after=yesterday": "cluster.after",
    "launch pack data.path={photos} out=shards --smoke": "tests a training run",
    "status": "name one or more run folders",
    "status absent": "absent does not exist",
    "stop empty": "is not a run folder",
    "report empty": "is not a run folder",
    "pack data.path={photos}": "give out=",
    "pack data.path={photos} out=shards quality=high": "quality=high must be a whole number",
    "stats data.path=notes.txt": "notes.txt",
    "eval model=run train={photos} out=scores": "val",
    "eval task=knnn model=run train={photos} holdout=0.2 out=scores": "one of knn",
    "eval model=notes.txt train={photos} holdout=0.2 out=scores": "no file of weights",
    "embed model=empty data.path={photos} out=features": "is not a backbone folder",
    "embed model=run data.path={photos} out=notes.txt": "notes.txt",
    "curate model=run data.path={photos} size=-1 out=curated": "at least 1",
    "export model=run out=exported format=tflite": "one of huggingface",
    "export model=run/backbone out=exported network=student": "needs a checkpoint",
    "visualize task=pca model=run data.path=absent.jpg": "does not exist",
}


@pytest.fixture(scope="module")
def home(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "empty").mkdir()
    (folder / "notes.txt").write_text("buy milk\n")
    assert (
        main(
            [
                "train",
                *toy_overrides("dinov3_vits16", f"data.path={photos}", f"run.dir={folder / 'run'}", "run.steps=1"),
            ]
        )
        == 0
    )
    return folder


@pytest.mark.parametrize(("command", "message"), MISTAKES.items())
def test_a_mistake_gets_one_line(command, message, home, photos, monkeypatch, capsys):
    monkeypatch.chdir(home)
    capsys.readouterr()
    assert main(shlex.split(command.format(photos=photos))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_status_and_stop_import_nothing_heavy(home):
    """That is what keeps them quick."""
    calls = [["status", str(home / "run")], ["stop", str(home / "run")], *([name, "--help"] for name in COMMANDS)]
    program = f"""\
import contextlib, sys
from dinotrain.cli import main
for words in {calls!r}:
    with contextlib.suppress(SystemExit):
        assert main(words) == 0
assert not {{"torch", "numpy"}} & set(sys.modules)
"""
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert shown.count("example") >= len(COMMANDS)
