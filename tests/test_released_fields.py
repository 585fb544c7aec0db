"""What a release made of each field's files opens whole. `stored/write_release_fields.py` wrote the archives."""

from pathlib import Path

import pytest

from dinotrain.cli import main
from tests.helpers import ROOT, losses
from tests.released import unpack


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
