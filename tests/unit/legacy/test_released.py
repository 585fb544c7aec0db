"""What a release stored opens whole. `stored/write_release.py` wrote the archives, with that release."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.data.sources.opening import open_source
from tests.support.paths import ROOT
from tests.support.released import unpack
from tests.support.run_outputs import losses, status_rows, weights
from tests.support.source_contents import contents
from tests.support.tensors import assert_same


@pytest.fixture(params=sorted(ROOT.glob("tests/stored/*.tar.xz")), ids=lambda path: path.name.partition(".")[0])
def wanted(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(request.param, tmp_path) | {"release": request.param.name.partition(".")[0]}


@pytest.fixture
def shown(capsys):
    def run(arguments):
        assert main(arguments.split()) == 0
        return capsys.readouterr().out

    return run


def forget_what_the_first_release_passed_over(wanted):
    if wanted["release"] == "b1bc6dd":
        Path("images/a/newer.jp2").unlink()


def loss_values(run):
    return [loss for _, loss in losses(Path(run))]


@pytest.mark.parametrize("name", ["images", "shards", "mixture"])
def test_a_run_that_was_stopped_midway_resumes_to_the_same_losses(wanted, shown, name):
    assert "resuming from step 3" in shown(f"train run.dir=runs/{name}")
    assert loss_values(f"runs/{name}") == pytest.approx(wanted["losses"][name], abs=1e-4)


def test_its_command_resumes_a_run_and_gives_the_same_losses_anew(wanted, shown):
    overrides = " ".join(wanted["words"])
    shown(f"train {overrides} data.path=images run.dir=runs/images")
    forget_what_the_first_release_passed_over(wanted)
    shown(f"train {overrides} data.path=images run.dir=anew compute.precision=float32")
    for run in ("runs/images", "anew"):
        assert loss_values(run) == pytest.approx(wanted["losses"]["images"], abs=1e-4)


@pytest.mark.parametrize("wanted", [ROOT / "tests/stored/b1bc6dd.tar.xz"], indirect=True, ids=["b1bc6dd"])
def test_an_index_that_took_masks_for_images_is_rebuilt_and_its_run_goes_on(wanted, shown):
    source = open_source("shards", "data.path")
    assert len(source) == 8 and any("older index" in notice for notice in source.notices)
    shown("train run.dir=runs/shards run.stop_at=4")
    shown("index data.path=shards")
    assert "its 16 images are kept" in shown("train run.dir=runs/shards")
    assert loss_values("runs/shards") == pytest.approx(wanted["losses"]["shards"], abs=1e-4)


def test_a_backbone_an_export_and_a_pickled_module_give_the_same_features(wanted):
    ramp = torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
    opened = map(dinotrain.load_backbone, ("backbone", "exported", "runs/images/checkpoints/step_00000003"))
    for backbone in (*opened, torch.load("backbone.pt", weights_only=False)):
        assert backbone(ramp).cls[0].tolist() == pytest.approx(wanted["cls"], abs=1e-5)
    assert_same(weights("backbone"), weights("exported"))


def test_a_pack_features_scores_and_a_curation_count_as_done(wanted, shown):
    files = [*Path().glob("packed/*.tar"), *Path().glob("features/*.npy"), *Path().glob("curated/embeddings/*.npy")]
    written, selected = [file.stat().st_mtime_ns for file in files], Path("curated/selected.txt").read_text()
    images = 16 if wanted["release"] == "b1bc6dd" else 17
    assert "packed already" in shown("pack data.path=images out=packed images_per_shard=6 workers=1")
    assert len(contents(open_source("packed", "data.path"))) == images
    assert [key for key, _, _ in contents(open_source("curated", "data.path"))] == selected.split()
    shown("embed model=backbone data.path=images out=features images_per_shard=6")
    shown("curate model=backbone data.path=images size=8 duplicates.threshold=1 curated=packed out=curated")
    assert written == [file.stat().st_mtime_ns for file in files]
    assert sum(len(np.load(file)) for file in Path().glob("features/cls-*.npy")) == images
    assert len(Path("curated/selected.txt").read_text().split()) == 8
    forget_what_the_first_release_passed_over(wanted)
    before = json.loads(Path("scores/results.json").read_text())
    shown("eval model=runs/images/backbone train=images holdout=0.3 k=[3] out=scores")
    assert json.loads(Path("scores/results.json").read_text())["top1"] == before["top1"]


def test_status_and_the_report_read_its_logs_and_its_launch(wanted, shown, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no SLURM is asked
    rows = status_rows(shown("status runs/images"))
    assert (rows["state"], rows["restarts"], rows["job"][:2]) == ("stopped", "1", "41")
    assert rows["step"].startswith("3 of 6") and "job 41 crashed" in rows["events"]
    shown("report runs/images")
    assert "job 41 crashed" in Path("runs/images/report.html").read_text()
