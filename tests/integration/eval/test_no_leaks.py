"""With labels that are noise per group, no default holdout scores above chance, whatever the kind of source."""

from functools import partial

import numpy as np
import pytest

import dinotrain
from benchmarks.support.range_server import serving
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import write_selection
from dinotrain.eval.datasets.labelled import LabelledImages
from tests.support import grouped_sources as sources
from tests.support.grouped_sources import COPIES

# Chance is 25%. Of the 12 groups held out, 8 are right by luck 3 times in 1,000.
MAX_BY_CHANCE = 60
IN_ONE_FILE = sources.parquet, sources.arrow, sources.hdf5, sources.zarr_group, sources.dataset
WITH_GROUPS = (
    *(sources.folder_and_table, sources.listed_with_patients, *IN_ONE_FILE),
    *(sources.ome_zarr, sources.slides, sources.scenes, sources.dicom, sources.nifti),
)
WITH_COPIES = {write.__name__: write for write in (sources.folder, sources.listed, sources.shards)}
WITH_COPIES |= {write.__name__: partial(write, images=COPIES) for write in IN_ONE_FILE}


@pytest.fixture(scope="module")
def model(tmp_path_factory, photos):
    return sources.toy_model(tmp_path_factory.mktemp("model"), photos)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return sources.write_pack(tmp_path_factory.mktemp("pack"))


@pytest.fixture
def accuracy(model, tmp_path_factory):
    def run(*overrides):
        settings = {"holdout": 0.5, "k": [1], "bootstrap": 0, "crop_share": 1, "out": tmp_path_factory.mktemp("out")}
        return dinotrain.evaluate(*overrides, model=model, **settings)["accuracy"]

    return run


def assert_kept_whole(accuracy, overrides):
    assert accuracy(*overrides) < MAX_BY_CHANCE
    assert accuracy(*overrides, "data.group=image") > MAX_BY_CHANCE  # the control


@pytest.mark.parametrize("write", WITH_GROUPS)
def test_groups_stay_whole(accuracy, tmp_path, write):
    assert_kept_whole(accuracy, write(tmp_path))


@pytest.mark.parametrize("kind", WITH_COPIES)
def test_copies_stay_together(accuracy, tmp_path, kind):
    assert accuracy(*WITH_COPIES[kind](tmp_path)) < MAX_BY_CHANCE


def test_copies_would_be_split_without_the_search_for_them(tmp_path):
    sources.folder(tmp_path)
    images = LabelledImages.some_of(open_source(str(tmp_path / "images"), "train"))

    def shared(train, val):
        return set(map(train.source.fetch, train.indices)) & set(map(val.source.fetch, val.indices))

    assert len(shared(*images.split(48))) > 12
    assert not shared(*images.hold_out(48, SourceConfig()))
    assert not shared(*images.hold_out(48, SourceConfig(), max_train=30, max_val=20))


@pytest.mark.parametrize("name", ["", "/*.tar", "/shard-{000000..000001}.tar", "/shard-000000.tar", "/.."])
def test_a_packs_groups_count_however_it_is_named(accuracy, pack, name):
    assert_kept_whole(accuracy, [f"train={pack}{name}"])


def test_a_packs_groups_count_at_a_url_and_behind_links(accuracy, pack, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(pack.parent) as server:
        assert accuracy(f"train={server.url}/pack/shard-000000.tar") < MAX_BY_CHANCE
    (tmp_path / "linked.tar").symlink_to(pack / "shard-000000.tar")
    assert accuracy(f"train={tmp_path}") < MAX_BY_CHANCE


def test_selections_and_mixtures_keep_their_parts_groups(accuracy, pack, tmp_path):
    sources.nifti(tmp_path)
    volumes = tmp_path / "files"
    assert_kept_whole(accuracy, sources.selection(tmp_path / "of_pack", pack))
    mixed = sources.mixture(tmp_path, volumes / "[01]/*.nii.gz", pack / "shard-000000.tar", pack / "shard-000001.tar")
    assert_kept_whole(accuracy, mixed)
    assert_kept_whole(accuracy, sources.selection(tmp_path / "of_mixture", tmp_path / "mixture.yaml"))
    for first in (0, 1):  # every other plane of the same volumes
        sources.selection(tmp_path / str(first), volumes, range(first, 96, 2))
    assert_kept_whole(accuracy, sources.mixture(tmp_path, tmp_path / "0/selection", tmp_path / "1/selection"))


def test_a_selection_keeps_the_groups_of_its_pools_table(accuracy, tmp_path):
    sources.folder_and_table(tmp_path)
    settings = SourceConfig(table=str(tmp_path / "table.csv"), group="patient")
    pool = open_source(str(tmp_path / "images"), "data.path", settings)
    write_selection(tmp_path / "selection", str(tmp_path / "images"), pool, np.arange(2, len(pool)), settings)
    assert_kept_whole(accuracy, [f"train={tmp_path / 'selection'}"])
    (tmp_path / "images/0/joined later.png").touch()
    assert_kept_whole(accuracy, [f"train={tmp_path / 'selection'}"])
