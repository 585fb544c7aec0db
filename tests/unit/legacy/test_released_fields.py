"""What a release made of each field's files opens whole. `stored/write_release_fields.py` wrote the archives."""

import json
import shutil
from pathlib import Path

import pytest

from dinotrain.cli.entry import main
from tests.support.field_files import noise, write_hdf5
from tests.support.paths import ROOT
from tests.support.released import unpack, with_new_checksum
from tests.support.run_outputs import losses


@pytest.fixture(params=sorted(ROOT.glob("tests/stored/fields/*.tar.xz")), ids=lambda path: path.name.partition(".")[0])
def wanted(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(request.param, tmp_path)


@pytest.mark.parametrize("name", ["parquet", "hdf5", "zarr", "nifti", "slides", "scenes", "dicom", "table"])
def test_a_run_that_read_its_files_rightly_resumes_to_the_same_losses(wanted, capsys, name):
    assert main(["train", f"run.dir=runs/{name}"]) == 0
    assert "resuming from step 2" in capsys.readouterr().out
    found = [loss for _, loss in losses(Path("runs", name))]
    assert found == pytest.approx(wanted["losses"][name], abs=1e-4)


def test_what_was_made_of_files_that_were_read_rightly_goes_on_until_one_changes(wanted, capsys):
    data = wanted["data"]["table"].split()
    pack = ["pack", *data, "out=packed/table", "workers=1"]
    embed = ["embed", "model=runs/dicom/backbone", *data, "out=features/table"]
    written = {path: path.stat().st_mtime_ns for path in (*Path().glob("*/table/*.tar"), *Path().glob("*/table/cls-*"))}
    shutil.copytree("features/table", "features/kept")
    assert main(pack) == main(embed) == main(["stats", "data.path=curated", "workers=1"]) == 0
    rewritten = [path.name for path, time in written.items() if path.stat().st_mtime_ns != time]
    assert rewritten == ["cls-000000.npy"]  # that release did not clip the overshoot of scans
    assert "patient" not in Path("packed/table/groups.json").read_text()
    shutil.copyfile("study/scan0.dcm", "study/scan1.dcm")
    assert main(pack) == main([*embed, "out=features/kept"]) == main(["train", "run.dir=runs/table"]) == 2


def test_stored_scores_are_those_of_the_same_evaluation_only(wanted):
    arguments = ["eval", "model=runs/table/backbone", "train=study", "data.table=study.csv", "holdout=0.5", "k=[1]"]
    before = json.loads(Path("scores/results.json").read_text())
    assert main([*arguments, "data.label=age", "out=scores"]) == 2
    assert main([*arguments, "out=scores"]) == main([*arguments, "compare=runs/dicom/backbone", "out=compared"]) == 0
    assert json.loads(Path("scores/results.json").read_text())["top1"] == before["top1"]


@pytest.mark.parametrize("name", ["thick_slices", "scaled_scene"])
def test_a_run_that_misread_its_files_resumes_and_says_so_once(wanted, capsys, name):
    assert main(["train", f"run.dir=runs/{name}", "run.stop_at=3"]) == main(["train", f"run.dir=runs/{name}"]) == 0
    assert capsys.readouterr().out.count("an older dinotrain misread these files") == 1
    assert Path("runs", name, "run.json").read_text().count("misread") == 1
    assert [step for step, _ in losses(Path("runs", name))] == [1, 2, 3, 4]


def test_a_pack_and_features_of_misread_files_are_refused(wanted, capsys):
    data = wanted["data"]["thick_slices"].split()
    assert main(["pack", *data, "out=packed/thick_slices", "workers=1"]) == 2
    assert main(["embed", "model=runs/dicom/backbone", *data, "out=features/thick_slices"]) == 2
    assert capsys.readouterr().err.count("an older dinotrain misread these files") == 2


def test_a_run_on_an_array_of_unclear_axes_goes_on_as_it_began(train, refusal, tmp_path):
    """Earlier releases took such an array for grey images, and so stored no axes."""
    data = f"data.path={write_hdf5(tmp_path / 'planes.h5', x=noise((12, 20, 20)))}"
    assert "data.arrays.axes" in refusal("new", data)
    whole = train("whole", data, "data.arrays.axes=NHW")
    run = train("run", data, "data.arrays.axes=NHW", "run.stop_at=2")
    for manifest in run.glob("checkpoints/*/checkpoint.json"):
        manifest.write_bytes(with_new_checksum(manifest.read_text().replace('"NHW"', "null")))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("NHW", "null"))
    train("run", data, "run.stop_at=4")
    assert losses(train("run", data)) == losses(whole)
