"""Data that is away stops every command, which finishes properly when it is run again. A bad file is one bad image."""

import os
import shutil

import numpy as np
import pytest

from dinotrain.cli.entry import main
from dinotrain.curate.output import _cell
from dinotrain.data import read_ahead as reading
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.opening import open_source
from dinotrain.errors import DataOutage, UnreadableImage
from tests.support.paths import ROOT
from tests.support.source_contents import contents

MODEL = f"model={ROOT / 'tests/stored/run_format_1'}"
COMMANDS = {
    "pack": "pack data.path=data out=out images_per_shard=5 workers=1",
    "stats": "stats data.path=data workers=1",
    "embed": f"embed {MODEL} data.path=data out=out images_per_shard=5 batch=5",
    "eval": f"eval {MODEL} train=data holdout=0.3 out=out batch=5",
    "curate": f"curate {MODEL} data.path=data out=out batch=5",
    "visualize": f"visualize {MODEL} task=neighbours data.path=data out=out/near.png batch=5",
}


def rename_away(data):
    data.rename(data.with_name("away"))


def unmount(data):
    rename_away(data)
    data.mkdir()


def lose_a_class(data):
    (data / "green").rename(data.with_name("away"))


@pytest.fixture
def data(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(photos, tmp_path / "data")


def outputs(out):
    patterns = "*.tar", "cls-*.npy", "selected.txt", "near.png", "results.json", "unreadable*"
    return {path.name: path.is_file() and path.read_bytes() for pattern in patterns for path in out.glob(pattern)}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("outage", [rename_away, unmount, lose_a_class])
def test_a_command_stops_and_then_gives_the_unbroken_result(data, tmp_path, monkeypatch, capsys, command, outage):
    arguments, fetch, counts = COMMANDS[command].split(), FileSource.fetch, iter(range(10**6))
    assert main(arguments) == 0
    wanted, said = outputs(tmp_path / "out"), capsys.readouterr().out
    shutil.rmtree(tmp_path / "out", ignore_errors=True)

    def fetch_until_away(source, index):
        if next(counts) == 7:
            outage(data)
        return fetch(source, index)

    monkeypatch.setattr(FileSource, "fetch", fetch_until_away)
    assert main(arguments) == 2 and "when it is back" in capsys.readouterr().err
    (tmp_path / "away").replace(data / "green" if outage is lose_a_class else data)
    assert main(arguments) == 0
    assert outputs(tmp_path / "out") == wanted and (wanted or capsys.readouterr().out == said)


def test_shards_and_linked_files_that_are_away_are_an_outage(data, tmp_path):
    assert main(COMMANDS["pack"].split()) == 0
    (tmp_path / "links").mkdir()
    for path in data.glob("red/*"):
        (tmp_path / "links" / path.name).symlink_to(path)
    (tmp_path / "list.txt").write_text("\n".join(map(str, data.glob("*/*"))))
    sources = [open_source(path, "data.path") for path in ("out", "links", "list.txt")]
    unmount(data)
    (tmp_path / "out").rename("gone")
    for source in sources:
        with pytest.raises(DataOutage):
            source.fetch(3)


def test_a_fifo_a_looping_link_and_a_deleted_file_are_each_one_bad_image(data):
    os.mkfifo(data / "red/fifo.jpg")
    (data / "red/loop.jpg").symlink_to("loop.jpg")
    (data / "red/dangling.jpg").symlink_to("nowhere.jpg")
    source, bad = open_source("data", "data.path"), set()
    (data / "blue/1.jpg").unlink()
    for index in range(len(source)):
        try:
            source.fetch(index)
        except UnreadableImage:
            bad.add(source.key(index))
    assert bad == {"red/fifo.jpg", "red/loop.jpg", "red/dangling.jpg", "blue/1.jpg"}


def unreadable_keys(source):
    keys = set()
    for index in range(len(source)):
        try:
            source.fetch(index)
        except UnreadableImage:
            keys.add(source.key(index))
    return keys


@pytest.fixture(params=["folder", "list", "list of absolute paths", "links"])
def thirty_images(request, data, tmp_path):
    """The path to open, and the files behind it, which share a folder."""
    (tmp_path / "all").mkdir()
    files = [shutil.copyfile(data / "red/0.jpg", tmp_path / f"all/{number:02}.jpg") for number in range(30)]
    os.utime(tmp_path / "all", (0, 0))  # or a deletion could fall within the same tick of the clock
    if request.param == "folder":
        return "all", files
    if request.param == "links":
        (tmp_path / "links").mkdir()
        for file in files:
            (tmp_path / "links" / file.name).symlink_to(file)
        return "links", files
    paths = [f"all/{file.name}" for file in files] if request.param == "list" else map(str, files)
    (tmp_path / "list.txt").write_text("\n".join(paths))
    return "list.txt", files


def test_four_images_may_be_deleted_and_more_is_an_outage(thirty_images):
    path, files = thirty_images
    source = open_source(path, "data.path")
    for file in files[:4]:
        file.unlink()
    assert len(unreadable_keys(source)) == 4
    image = files[20].read_bytes()
    files[20].unlink()
    with pytest.raises(DataOutage, match="when they are back"):
        source.fetch(20)
    files[20].write_bytes(image)
    assert source.fetch(20) == image


def test_a_folder_may_lose_a_tenth_of_its_images_and_more_is_an_outage(data, tmp_path):
    for number in range(600):
        file = tmp_path / f"many/{number // 60}/{number:03}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.hardlink_to(data / "red/0.jpg")
    source = open_source("many", "data.path")
    for number in range(6):
        (tmp_path / source.locate(number)).unlink()
    assert len(unreadable_keys(source)) == 6
    (tmp_path / source.locate(6)).unlink()
    with pytest.raises(DataOutage, match="6 more of the 60 images in its folder; when they are back"):
        source.fetch(6)


def test_listed_files_that_vanish_and_leave_their_folders_time_alone_are_an_outage(data, tmp_path):
    """That is what a distributed file system shows while one of its servers is down."""
    files = sorted(data.glob("*/*"))
    (tmp_path / "list.txt").write_text("\n".join(map(str, files)))
    for folder in data.iterdir():
        os.utime(folder, (0, 0))
    source = open_source("list.txt", "data.path")
    for file in files[::2]:
        file.unlink()
    for folder in data.iterdir():
        os.utime(folder, (0, 0))
    with pytest.raises(DataOutage, match="like many of the images"):
        source.fetch(0)


def test_many_folders_that_each_lose_one_image_are_an_outage(data, tmp_path):
    files = sorted(data.glob("red/*"))
    for file in files:
        (tmp_path / "links" / file.stem).mkdir(parents=True)
        (tmp_path / "links" / file.stem / "image.jpg").symlink_to(file)
    source = open_source("links", "data.path")
    for file in files[:-1]:
        file.unlink()
    with pytest.raises(DataOutage, match="like many of the images"):
        source.fetch(0)


@pytest.mark.parametrize("thirty_images", ["list", "links"], indirect=True)
def test_files_that_were_missing_at_the_start_are_no_outage(thirty_images):
    path, files = thirty_images
    for file in files[:10]:
        file.unlink()
    assert len(unreadable_keys(open_source(path, "data.path"))) == 10


@pytest.mark.parametrize("thirty_images", ["links"], indirect=True)
@pytest.mark.parametrize("path", ["list.txt", "links/*.jpg"])
def test_links_that_dangled_at_the_start_are_no_outage_in_a_list_or_pattern(thirty_images, tmp_path, path):
    _, files = thirty_images
    (tmp_path / "list.txt").write_text("\n".join(f"links/{file.name}" for file in files))
    for file in files[:10]:
        file.unlink()
    source = open_source(path, "data.path")
    assert len(source) - len(unreadable_keys(source)) == 20


def test_a_listed_link_into_a_missing_folder_is_an_outage_only_if_other_links_lead_there(data, tmp_path):
    for name, target in [("a", "lost/a.jpg"), ("b", "share/b.jpg"), ("c", "share/c.jpg")]:
        (tmp_path / f"{name}.jpg").symlink_to(target)
    (tmp_path / "list.txt").write_text("\n".join(["a.jpg", "b.jpg", "c.jpg", *map(str, data.glob("*/*"))]))
    source = open_source("list.txt", "data.path")
    with pytest.raises(UnreadableImage, match="lost is missing"):
        source.fetch(0)
    with pytest.raises(DataOutage, match="share is missing"):
        source.fetch(1)


def test_pack_takes_in_a_mended_image_and_refuses_a_replaced_one(data, photos, capsys):
    arguments = COMMANDS["pack"].split()
    (data / "red/0.jpg").write_text("half copied")
    assert main(arguments) == 0 and len(open_source("out", "out")) == 23
    shutil.copyfile(photos / "red/0.jpg", data / "red/0.jpg")
    assert main(arguments) == 0 and len(contents(open_source("out", "out"))) == 24
    shutil.copyfile(photos / "red/1.jpg", data / "red/0.jpg")
    assert main(arguments) == 2 and "red/0.jpg has changed since it was packed" in capsys.readouterr().err


def test_embed_keeps_no_stale_features(data, photos, tmp_path):
    arguments = COMMANDS["embed"].split()
    assert main(arguments) == 0
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/cls-*")}
    shutil.copyfile(photos / "red/7.jpg", data / "blue/1.jpg")
    assert main(arguments) == 0
    features = np.concatenate([np.load(path) for path in sorted(before)])
    assert np.allclose(features[1], features[-1], atol=1e-5)
    assert sum(path.stat().st_mtime_ns != time for path, time in before.items()) == 1


def test_running_out_of_memory_on_an_image_names_it(refusal, monkeypatch):
    def decode(*arguments):
        raise MemoryError

    monkeypatch.setattr(reading, "decode", decode)
    line = refusal("run")
    assert ".jpg" in line and "data.max_pixels" in line and "GPU" not in line


@pytest.mark.parametrize(
    ("key", "cell"), [("=1+1.png", "./=1+1.png"), ('a\t"b".png', '"a\t""b"".png"'), ("a/-b.png", "a/-b.png")]
)
def test_a_name_stays_one_cell_of_text(key, cell):
    assert _cell(key) == cell


@pytest.mark.parametrize("command", ["pack", "embed", "curate"])
def test_a_part_that_is_away_from_the_start_stops_the_command_or_is_made_up_for(data, tmp_path, capsys, command):
    arguments = COMMANDS[command].split()
    assert main(arguments) == 0
    wanted = outputs(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    lose_a_class(data)
    (data / "green").symlink_to(tmp_path / "unmounted/green")
    assert main(arguments) == 2 and "green leads nowhere" in capsys.readouterr().err
    (data / "green").unlink()
    (data / "green").mkdir()
    assert main(arguments) == 0 and "1 empty folders" in capsys.readouterr().out
    (tmp_path / "away").replace(data / "green")
    assert main(arguments) == 0 and outputs(tmp_path / "out") == wanted
