"""`search`, `visualize task=neighbours` and `load_features` on folders that `embed` wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.support import range_server
from dinotrain import load_features
from dinotrain.cli.entry import main
from dinotrain.curate.vectors import at_unit_length
from dinotrain.errors import UserError
from dinotrain.similarity_search import command
from dinotrain.utils.url_secrets import VARIABLE
from tests.support.backbones import SPECS, source
from tests.support.field_files import noise, write_nifti, write_slide
from tests.support.paths import ROOT
from tests.support.released import unpack
from tests.support.stored_features import read_hits

EMBED = "embed model=model data.path=photos out=features images_per_shard=7 image_size=16"
SEARCH = "search model=model pool=features"
VISUALIZE = "visualize task=neighbours model=model data.path=photos/red neighbours=3"
HITS = Path("hits.csv")


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return source(SPECS["v3"], tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(autouse=True)
def inputs(tiny_model, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(tiny_model)
    shutil.copytree(photos, "photos")
    Path("photos/green/0.jpg").write_text("broken")  # Rows and indices then differ.


@pytest.fixture
def shown(capsys):
    def run(arguments):
        assert main(arguments.split()) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refused(capsys):
    def run(arguments):
        capsys.readouterr()
        assert main(arguments.split()) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def finds_itself():
    firsts = [hit for hit in read_hits(HITS) if hit["rank"] == "1"]
    return firsts and all(hit["query"] == hit["key"] and float(hit["similarity"]) > 0.9999 for hit in firsts)


def test_the_table_has_each_readable_querys_nearest_images(shown, monkeypatch):
    Path("photos/red/1.jpg").rename("photos/red/=1.jpg")
    shown(EMBED)
    monkeypatch.setattr(command, "_MAX_GROUP_QUERIES", 10)
    text = shown(f"{SEARCH} data.path=photos k=4 out=new/folder/hits.csv")
    assert "warning: left out the unreadable query" in text and "green/0.jpg" in text and "23 queries exactly" in text

    features, keys, _, _ = load_features("features")
    cosines = at_unit_length(features) @ at_unit_length(features).T
    nearest = (-cosines).argsort(1)[:, :4]
    hits = read_hits(Path("new/folder/hits.csv"))
    assert list(hits[0]) == ["query", "rank", "key", "similarity"]
    wanted = [(keys[query], str(rank + 1), keys[row]) for (query, rank), row in np.ndenumerate(nearest)]
    assert [(hit["query"], hit["rank"], hit["key"]) for hit in hits] == wanted
    similarities = [float(hit["similarity"]) for hit in hits]
    assert similarities == pytest.approx(np.take_along_axis(cosines, nearest, 1).ravel(), abs=1e-5)

    shown(f"{SEARCH} data.path=photos/red/=1.jpg k=1")
    assert read_hits(HITS)[0]["query"] == "./=1.jpg"


def test_k_is_capped_and_only_a_table_of_hits_is_overwritten(shown, refused):
    shown(f"{EMBED} dtype=float16")
    assert "k=99 is more than the pool's 23 images" in shown(f"{SEARCH} data.path=photos/red k=99")
    assert len(read_hits(HITS)) == 8 * 23
    shown(f"{SEARCH} data.path=photos k=1")
    assert "none of the queries" in refused(f"{SEARCH} data.path=photos/green/0.jpg")
    assert len(read_hits(HITS)) == 23 and finds_itself()

    Path("mine.csv").write_text("query,notes\n")
    for out, reason in {"mine.csv": "not a table that", "photos": "is a folder", "hits.xlsx": "end in .csv"}.items():
        assert reason in refused(f"search model=absent pool=features data.path=photos out={out}")
    assert Path("mine.csv").read_text() == "query,notes\n"


def test_features_of_another_model_or_view_are_refused(shown, refused):
    shown(f"{EMBED} crop_share=1")
    assert "embedded with crop_share=1.0; give" in refused(f"{SEARCH} data.path=photos")
    assert "embedded with image_size=16; give" in refused(f"{SEARCH} data.path=photos crop_share=1 image_size=32")
    source(SPECS["v2"], Path("other"))
    for arguments in ("search", "visualize task=neighbours"):
        line = refused(f"{arguments} model=other pool=features data.path=photos crop_share=1")
        assert "features of another model (model=model" in line
    assert not HITS.exists()


def test_anything_but_finished_features_is_refused(shown, refused):
    assert "does not exist" in refused(f"{SEARCH} data.path=photos")
    assert "run `dinotrain embed`" in refused("search model=model pool=photos data.path=photos")
    shown(EMBED)
    for name in ("cls", "keys", "index"):
        path = Path(f"features/{name}-000002.npy")
        for size in (0, 20, path.stat().st_size - 1):
            path.write_bytes(path.read_bytes()[:size].ljust(size, b"x"))
            assert f"{path.name} is missing or damaged" in refused(f"{SEARCH} data.path=photos")
        Path("features/cls-000002.npy").unlink()
        assert "lacks 1 of its 4 shards" in refused(f"{SEARCH} data.path=photos")
        shown(EMBED)
    Path("features/embeddings.json").write_text('{"format": 2}')
    assert "damaged" in refused(f"{SEARCH} data.path=photos")


def test_scans_are_read_as_the_pool_was(shown, refused):
    write_nifti(Path("head.nii"), noise((20, 6, 24), np.int16))
    shown("embed model=model data.path=head.nii out=features data.scans.window=[90,100] data.scans.plane=coronal")
    assert "as in pool=features: data.scans.window=" in shown(f"{SEARCH} data.path=head.nii")
    assert finds_itself()
    for window in ("[40,400]", "null"):
        assert "read the queries as the pool" in refused(f"{SEARCH} data.path=head.nii data.scans.window={window}")
    Image.fromarray(noise((20, 20), np.uint16, top=60_000)).save("raw.png")
    assert "more than 8 bits" in refused(f"{SEARCH} data.path=raw.png")
    shown("visualize task=neighbours model=model data.path=head.nii pool=features")


def test_slides_are_read_as_the_pool_was(shown, refused):
    write_slide(Path("slide.svs"), noise((256, 256, 3)))
    tiles = "data.tiles.size=64 data.tiles.microns=0.5"
    shown(f"embed model=model data.path=slide.svs out=features {tiles} data.tiles.min_foreground=0")
    search = f"{SEARCH} data.path=slide.svs data.tiles.min_foreground=0"
    shown(search)
    assert finds_itself() and len(read_hits(HITS)) == 4 * 4
    shown(f"{search} data.tiles.magnification=20")
    assert "data.tiles.microns=0.5, and the queries with 0.25" in refused(f"{search} data.tiles.microns=null")
    assert "data.tiles.size=64, and the queries with 32" in refused(f"{search} data.tiles.size=32")


def test_neighbours_are_drawn_from_features_as_from_the_images(shown, refused, monkeypatch):
    shown(EMBED)
    shown(f"{VISUALIZE} pool=photos image_size=16 out=wanted.png")
    with monkeypatch.context() as patched:
        patched.chdir("features")
        shown("visualize task=neighbours model=../model data.path=../photos/red neighbours=3 pool=. out=../found.png")
    assert Path("found.png").read_bytes() == Path("wanted.png").read_bytes()
    for pool in ("features", "photos"):
        assert "one of the images of pool" in refused(f"{VISUALIZE} pool={pool} out=photos/blue/new.png")

    drawn = "visualize task=neighbours model=model data.path=moved/red pool=features neighbours=30"
    Path("photos").rename("moved")
    assert "images that are gone" in refused(drawn)
    shown(EMBED.replace("photos", "moved"))
    shown(drawn)
    shutil.copyfile("moved/blue/1.jpg", "moved/blue/2.jpg")
    assert "blue/2.jpg has changed" in refused(drawn)
    Path("moved/blue/2.jpg").unlink()
    assert "holds other images now" in refused(drawn)


def test_the_folder_records_a_url_without_its_token(shown, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shown("pack data.path=photos/red out=shards workers=1")
    with range_server.serving(tmp_path) as server:
        url = f"{server.url}/shards/shard-000000.tar"
        shown(f"embed model=model data.path={url}?sig=hunter2 out=features")
        shown(f"{VISUALIZE} pool=features")
    manifest = Path("features/embeddings.json").read_text()
    assert url in manifest and "hunter2" not in manifest


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/stored/*.tar.xz")), ids=lambda path: path.name[:7])
def test_features_of_an_older_release(archive, tmp_path, shown, refused):
    unpack(archive, tmp_path)
    given = "model=backbone data.path=images"
    shown(f"search {given} pool=features")
    found_itself = {hit["query"] for hit in read_hits(HITS) if hit["query"] == hit["key"]}
    assert found_itself == set(load_features("features").keys)
    write_nifti(Path("head.nii"), noise((20, 20, 4), np.int16))
    assert "older dinotrain" in refused("search model=backbone data.path=head.nii pool=features")
    assert "older dinotrain" in refused(f"visualize task=neighbours {given} pool=features")

    written = {path: path.stat().st_mtime_ns for path in Path("features").glob("*.npy")}
    shown(f"embed {given} out=features images_per_shard=6")
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert "checksum" not in json.loads(Path("features/embeddings.json").read_text())  # It cannot be vouched for.
    shown(f"visualize task=neighbours {given} pool=features")


def test_load_features_gives_each_kind_with_keys_and_classes(shown):
    shown(f"{EMBED} patches=true dtype=float16")
    features, keys, labels, classes = load_features(Path("features"), "patches")
    shards = [np.load(path) for path in sorted(Path("features").glob("patches-*.npy"))]
    np.testing.assert_array_equal(features, np.concatenate(shards), strict=True)
    assert len(keys) == 23 and [key.partition("/")[0] for key in keys] == [classes[label] for label in labels]
    for arguments in (["features", "keys"], ["features", "layer0_cls"], ["features", None], ["photos"], [3], [""]):
        with pytest.raises(UserError):
            load_features(*arguments)
