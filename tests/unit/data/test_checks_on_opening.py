"""One odd GeoTIFF among many, and an older index that lists masks, are found when the source is opened."""

import json

import numpy as np
import pytest

from dinotrain import UserError
from dinotrain.data.formats.scenes import geotiffs
from dinotrain.data.shards import scan
from dinotrain.data.shards.indexing import Indexing
from dinotrain.data.shards.samples import LabelledImage
from dinotrain.data.sources.opening import open_source
from tests.support.field_files import noise, write_scene
from tests.support.shards import write as write_tar


@pytest.mark.parametrize(("odd", "most_compared"), [("0003a.tif", 2048), ("0003_landsat.tif", 100)])
def test_one_geotiff_of_another_type_among_hundreds_is_found(tmp_path, monkeypatch, odd, most_compared):
    monkeypatch.setattr(geotiffs, "_FILES_COMPARED", most_compared)
    write_scene(tmp_path / "0000.tif", noise((2, 4, 4), np.uint16))
    for number in range(1, 800):
        (tmp_path / f"{number:04}.tif").hardlink_to(tmp_path / "0000.tif")
    write_scene(tmp_path / odd, noise((2, 4, 4), np.int16))
    with pytest.raises(UserError, match=f"{odd} holds int16"):
        open_source(str(tmp_path), "data.path")


def test_a_new_index_has_one_row_for_a_shard_that_the_first_release_read_otherwise(tmp_path):
    write_tar(tmp_path / "0.tar", [(f"{number}.{field}.png", b"1") for number in range(2) for field in ("gt", "s2")])
    assert len(open_source(str(tmp_path), "data.path")) == 2
    manifest = json.loads((tmp_path / "dinotrain-index/index.json").read_text())
    assert [row[2] for row in manifest["shards"]] == [2]
    assert not manifest["first_release_shards"] and "corrected" not in manifest


def test_an_older_index_that_took_masks_is_refused_until_it_is_made_again(tmp_path, monkeypatch):
    def as_before(files):
        notices = {"fields": "of a sample, .gt.png is used and not .sat.png"}
        return [LabelledImage(file, None) for file in files if file.key.endswith(".gt.png")], notices

    write_tar(tmp_path / "0.tar", [(f"{number}.{field}.png", b"1") for number in range(2) for field in ("gt", "sat")])
    with monkeypatch.context() as older:
        older.setattr(scan, "choose_images", as_before)
        with pytest.raises(UserError):
            open_source(str(tmp_path), "data.path", indexing=Indexing(workers=1))
    with pytest.raises(UserError, match=r"takes masks such as 0\.gt\.png for images; run `dinotrain index`"):
        open_source(str(tmp_path), "data.path")
    assert open_source(str(tmp_path), "data.path", indexing=Indexing(anew=True)).key(0) == "0.sat.png"
