"""What counts as a change of the data, and what older releases stored of data that is read otherwise today."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from dinotrain.cli.entry import main
from dinotrain.config.schema.data import SourceConfig, TilesConfig
from dinotrain.data.formats.linked_files import files_behind
from dinotrain.data.identity import files as identity_files
from dinotrain.data.identity.record import identify
from dinotrain.data.sources.opening import open_source
from dinotrain.errors import UserError
from tests.support import every_source
from tests.support.every_source import COUNT, SIDE
from tests.support.field_files import noise, png
from tests.support.paths import ROOT
from tests.support.released import unpack
from tests.support.run_outputs import losses

IMAGES = noise((COUNT, SIDE, SIDE, 3))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(identity_files, "MAX_BYTES_READ", 1000)


@pytest.fixture
def released(tmp_path):
    return unpack(ROOT / "tests/stored/fields/89fe6a5.tar.xz", tmp_path)


@pytest.fixture
def older(tmp_path):
    return unpack(ROOT / "tests/stored/older_rules/89fe6a5.tar.xz", tmp_path)


def identity(path, settings=None):
    return identify(open_source(path, "data.path", settings))


def test_a_copy_of_large_data_may_lose_the_fractions_of_its_times(large):
    every_source.folder(Path("data"), IMAGES)
    for number, path in enumerate(sorted(Path("data/images").iterdir())):
        os.utime(path, (0, 1000 + number % 2 / 2))
    earlier = identity("data/images")
    for path in shutil.copytree(Path("data/images"), Path("copy")).iterdir():
        os.utime(path, (0, 1000))
    assert not identity("copy").differences(earlier)


def test_the_copy_of_one_huge_file_is_sampled_all_over(large):
    np.save("data/huge.npy", values := np.zeros(1 << 20, np.uint8))
    earlier = identity("data")
    values[200_000:300_000] = 1
    Path("copy").mkdir()
    np.save("copy/huge.npy", values)
    assert identity("copy").differences(earlier)


def test_a_restored_shard_of_large_data_is_no_change(large):
    every_source.shards(Path("data"), IMAGES)
    earlier = identity("data/shards")
    os.utime("data/shards/1.tar", (0, 1000))
    assert not identity("data/shards").differences(earlier)


def test_a_shard_with_other_labels_is_noticed_although_it_brings_an_old_time():
    def write(labels):
        members = {}
        for number, label in enumerate(labels):
            members |= {f"{number}.png": png(IMAGES[number]), f"{number}.cls": label.encode()}
        every_source.write_tar(Path("data/0.tar"), members)
        os.utime("data/0.tar", (0, 1000))

    write("0011")
    open_source("data", "data.path")
    write("0101")
    with pytest.raises(UserError, match="has changed since it was indexed"):
        identity("data")


def test_a_mirax_slide_covers_the_folder_of_its_tiles():
    Path("data/slide").mkdir()
    for name in ("slide.mrxs", "slide/Slidedat.ini", "slide/Data0000.dat"):
        Path("data", name).touch()
    found = list(files_behind(Path("data/slide.mrxs"), Path("data")))
    assert found == ["data/slide.mrxs", "data/slide/Data0000.dat", "data/slide/Slidedat.ini"]


def test_a_viewers_statistics_beside_a_scene_are_no_change_and_a_scale_is():
    def describe(band):
        text = f'<PAMDataset><PAMRasterBand band="1">{band}</PAMRasterBand></PAMDataset>'
        Path("data/scenes/0.tif.aux.xml").write_text(text)

    every_source.scenes(Path("data"), IMAGES)
    settings = SourceConfig(tiles=TilesConfig(size=SIDE))
    earlier = identity("data/scenes", settings)
    describe('<Metadata><MDI key="STATISTICS_MEAN">99</MDI></Metadata>')
    assert not identity("data/scenes", settings).differences(earlier)
    describe("<NoDataValue>255</NoDataValue>")
    assert identity("data/scenes", settings).differences(earlier)


def test_settings_for_other_kinds_of_file_are_no_change():
    every_source.parquet(Path("data"), IMAGES)
    idle = SourceConfig(tiles=TilesConfig(min_foreground=0.1))
    assert not identity("data/images.parquet", idle).differences(identity("data/images.parquet"))


def test_the_history_of_another_run_does_not_replace_a_table(train, photos, capsys, finished_run):
    arguments = "eval", "history=true", f"train={photos}", "holdout=0.3", "k=[1]", "out=table"
    assert main([*arguments, f"model={finished_run}"]) == 0
    assert main([*arguments, f"model={train('second', 'run.steps=2')}"]) == 2
    assert "holds the history of" in capsys.readouterr().err


def test_older_features_of_scans_are_embedded_again_once(released):
    arguments = ["embed", "model=runs/dicom/backbone", *released["data"]["table"].split()]
    assert main([*arguments, "out=features/table"]) == main([*arguments, "out=anew"]) == 0
    shard = Path("features/table/cls-000000.npy")
    assert np.array_equal(np.load(shard), np.load("anew/cls-000000.npy"))
    written = shard.stat().st_mtime_ns
    assert main([*arguments, "out=features/table"]) == 0 and shard.stat().st_mtime_ns == written


def test_older_scores_are_made_again_for_a_comparison(released):
    arguments = "eval", "model=runs/table/backbone", "train=study", "data.table=study.csv", "holdout=0.5", "k=[1]"
    assert main([*arguments, "compare=runs/dicom/backbone", "out=compared"]) == 0
    assert [json.loads(path.read_text())["format"] for path in Path("compared").glob("*/results.json")] == [2, 2]


@pytest.mark.parametrize("name", ["masked", "thick"])
def test_a_run_on_a_selection_of_misread_files_resumes_and_no_new_work_takes_it(older, capsys, name):
    assert main(["train", f"run.dir=runs/{name}", "run.stop_at=3"]) == main(["train", f"run.dir=runs/{name}"]) == 0
    assert capsys.readouterr().out.count("an older dinotrain misread these files") == 1
    assert [step for step, _ in losses(Path("runs", name))] == [1, 2, 3, 4]
    assert main(["stats", f"data.path=curated/{name}", "workers=1"]) == 2


def test_older_features_of_masks_are_refused(older, capsys):
    assert main(["embed", "model=model", "data.path=masked", "out=curated/masked/embeddings"]) == 2
    assert "holds wrong features" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mixed", "planes"])
def test_what_was_made_of_unclear_data_counts_as_done_by_the_same_command(older, name):
    def contents():
        files = *Path("packed", name).glob("*.tar"), *Path("curated", name).glob("embeddings/cls-*")
        return [(hashlib.sha256(file.read_bytes()).digest(), file.stat().st_mtime_ns) for file in files]

    data, before = older[name].split(), contents()
    assert main(["pack", *data, f"out=packed/{name}", "workers=1"]) == 0
    assert main(["curate", "model=model", *data, "duplicates.remove=false", f"out=curated/{name}"]) == 0
    assert contents() == before and len(before) == 2
    assert main(["train", f"run.dir=runs/{name}"]) == 0


def test_an_older_pack_gains_the_patients_of_its_table_and_loses_no_group(older):
    rows = [f"{number}.png,patient{number // 4},ward{number % 2}\n" for number in range(8)]
    Path("table.csv").write_text("".join(["file,patient,ward\n", *rows]))
    arguments = "pack", "data.path=mixed", "data.table=table.csv", "out=packed/mixed", "workers=1"
    assert main(arguments) == 0
    assert len(open_source("packed/mixed", "data.path").groups().values) == 2
    assert "patient" not in Path("packed/mixed/groups.json").read_text()
    assert main([*arguments, "data.group=ward"]) == 2
