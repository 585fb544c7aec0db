"""A pack holds no patient's id, even where files, folders or classes are named by one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dinotrain.cli.entry import main
from dinotrain.data.sources.opening import open_source
from tests.support.field_files import noise, png, write_dicom, write_nifti
from tests.support.plugged import write_plugin

WARD = """
@dinotrain.register("ward")
class Ward(dinotrain.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full((8, 8, 3), index, np.uint8), None, {"patient": 987650 + index // 3}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(*overrides, out="packed"):
    assert main(["pack", *overrides, f"out={out}", "workers=1", "images_per_shard=5"]) == 0
    return open_source(out, "out")


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def group_sizes(source):
    return np.unique(source.groups().codes, return_counts=True)[1].tolist()


def write_listed(names, patients):
    for number, name in enumerate(names):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(png(noise((8, 8, 3), seed=number)))
    rows = [f"{name},{patient}\n" for name, patient in zip(names, patients, strict=True)]
    Path("table.csv").write_text("".join(["file,patient_id\n", *rows]))
    return "data.path=data", "data.table=table.csv"


def dicom_folders():
    for number in range(12):
        patient = f"98765{number // 3}"
        write_dicom(Path(f"data/DOE_{patient}/{number}.dcm"), noise((1, 8, 8), np.int16, number), PatientID=patient)
    return ["data.path=data"]


def bids():
    for number in range(4):
        Path(f"data/sub-98765{number}/anat").mkdir(parents=True)
        write_nifti(Path(f"data/sub-98765{number}/anat/sub-98765{number}_T1w.nii"), noise((8, 8, 3), np.int16, number))
    return ["data.path=data"]


def table():
    patients = [f"MRN-98765{number // 3}" for number in range(12)]
    names = [f"{'ab'[number % 2]}/mrn_98765{number // 3}_{number}.png" for number in range(12)]
    return write_listed(names, patients)


def dataset():
    return write_plugin(Path.cwd(), WARD), "data.path=ext:ward"


@pytest.mark.parametrize("write", [dicom_folders, bids, table, dataset])
def test_no_id_is_left_and_the_patients_stay_whole(write):
    source = pack(*write())
    assert b"98765" not in everything_in("packed") and b"DOE" not in everything_in("packed")
    assert len(set(source.keys())) == 12 and group_sizes(source) == [3] * 4


def test_an_unreadable_image_is_listed_without_its_id_and_other_classes_keep_their_names():
    overrides = table()
    Path("data/a/mrn_987650_0.png").write_bytes(b"damaged")
    assert pack(*overrides).classes == ["a", "b"]
    assert everything_in("packed/unreadable") and b"98765" not in everything_in("packed")


def test_a_short_id_counts_only_if_every_path_holds_it():
    patients = [number // 2 for number in range(8)]
    names = [f"{number % 2}/{number}.png" for number in range(8)]
    assert sorted(pack(*write_listed(names, patients)).keys()) == sorted(names)
    shutil.rmtree("data")
    source = pack(
        *write_listed([f"p{number // 2}/{'ab'[number % 2]}.png" for number in range(8)], patients), out="by_id"
    )
    assert len(source.classes) == 4 and not any(name.startswith("p") for name in (*source.keys(), *source.classes))


def test_the_names_stay_when_asked_for():
    overrides = table()
    assert len(pack(*overrides, "keep_names=true")) == 12
    assert main(["stats", "data.path=packed", "data.table=table.csv", "workers=1"]) == 0
    assert main(["pack", *overrides, "out=packed", "workers=1", "images_per_shard=5"]) == 2


def test_a_pack_that_is_finished_with_another_secret_has_one_name_for_each_patient(tmp_path, monkeypatch):
    overrides = dicom_folders()
    pack(*overrides)
    Path("packed/shard-000001.tar").unlink()
    monkeypatch.setenv("DINOTRAIN_CACHE", str(tmp_path / "of_another_machine"))
    source = pack(*overrides)
    assert len(source.classes) == 4 and group_sizes(source) == [3] * 4
