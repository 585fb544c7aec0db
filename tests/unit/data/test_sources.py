import os
import shutil
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

from dinotrain import UserError
from dinotrain.config.schema.data import DataConfig
from dinotrain.data.metadata.columns import UNLABELLED
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import write_selection
from tests.support.run_outputs import losses
from tests.support.source_contents import contents


def save(path, value=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), value).save(path, format="PNG")


def test_a_folder_is_read_in_path_order_with_its_first_level_as_classes(tmp_path):
    names = ["cat/deep/a.b.PNG", "cat/x y.jpg", "loose.png", "été/" + os.fsdecode(b"\xff.jpeg")]
    for value, name in reversed(list(enumerate(names))):
        save(tmp_path / name, value)
    for stray in ("cat/._x y.jpg", ".cache/z.png", "__MACOSX/cat/z.png", "cat/notes.txt"):
        save(tmp_path / stray, 99)
    (tmp_path / "cat/up").symlink_to(tmp_path)
    source = open_source(str(tmp_path), "data.path")
    assert [pixels.max() for _, _, pixels in contents(source)] == [0, 1, 2, 3]
    assert source.classes == ["cat", "été"]
    assert source.labels(range(4)).tolist() == [0, 0, UNLABELLED, 1]


def test_linked_folders_are_followed_and_a_moved_folder_keeps_its_fingerprint(tmp_path, photos):
    for name in ("red", "green", "blue"):
        (tmp_path / name).symlink_to(photos / name)
    fingerprint = open_source(str(photos), "data.path").fingerprint
    assert open_source(str(tmp_path), "data.path").fingerprint == fingerprint
    save(tmp_path / "new.png")
    assert open_source(str(tmp_path), "data.path").fingerprint != fingerprint


def test_wrong_paths_say_what_was_looked_for(tmp_path):
    (tmp_path / "notes.txt").touch()
    (tmp_path / "table.xlsx").touch()
    cases = {
        tmp_path / "nowhere": "does not exist",
        tmp_path / "notes.txt": "lists no images",
        tmp_path / "table.xlsx": "is not a folder, a list",
        tmp_path: r"no images.*\.jpg",
    }
    for path, message in cases.items():
        with pytest.raises(UserError, match=message):
            open_source(str(path), "data.path")


def test_the_sample_is_small_and_credited():
    assert [len(open_source(f"sample:{split}", "data.path")) for split in ("train", "test")] == [6000, 2000]
    sample = files("dinotrain.data") / "sample"
    assert len((sample / "fashion_mnist.npz").read_bytes()) <= 4_000_000
    assert "Zalando Research" in (sample / "LICENSE.txt").read_text()


LISTED = [("a, b.png", "cat"), ("sub/é #2.PNG", "big dog")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", 'path,label\n"a, b.png",cat\nsub/é #2.PNG,big dog\n'),
        ("list.csv", '"a, b.png", cat\n./sub/é #2.PNG , big dog'),
        ("list.CSV", "\ufeffLabel;File Name\n\n;\ncat;a, b.png\nbig dog;sub\\é #2.PNG\n;\n"),
        ("list.csv", "sep=;\nMy photos;;\n\nid;PATH;Class\n1;a, b.png;cat\n2;sub/é #2.PNG;big dog\nTotal;2;\n"),
        ("list.csv", ',image,species\n0,"a, b.png",cat\n1,sub/é #2.PNG,big dog\n'),
        ("list.csv", 'mask,path,label,note\nm.png,"a, b.png",cat,"two\nlines"\nn.png,sub/é #2.PNG,big dog,\n'),
        ("list.tsv", "cat\ta, b.png\nbig dog\tsub/é #2.PNG\n"),
        ("list.txt", "\ufeff# comment\na, b.png cat\n\n  sub/é #2.PNG\tbig dog \n./._a.png\n"),
    ],
)
def test_a_list_as_people_save_it(tmp_path, name, text, newline):
    for key, _ in LISTED:
        save(tmp_path / key)
    (tmp_path / name).write_text(text, encoding="utf-8", newline=newline)
    assert [entry[:2] for entry in contents(open_source(str(tmp_path / name), "data.path"))] == LISTED


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
def test_a_list_of_bare_absolute_paths_says_what_it_leaves_out(tmp_path, photos, name):
    (tmp_path / name).write_text(f'"{photos}/red/0.jpg"\n{photos}/blue/1.jpg\n{photos}/new.heic\n')
    source = open_source(str(tmp_path / name), "data.path")
    assert (len(contents(source)), source.classes) == (2, [])
    assert "from line 3" in source.notices[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a.png".encode("utf-16"), "UTF-8"),
        ("a.png".encode("utf-16-le"), "UTF-8"),
        (b"elsewhere/a.png", "start at the list's folder"),
        (b"a.png,a.png", "several columns of images"),
        (b'a.png,"cat\na.png,dog\n', "line 1: a quote is not closed"),
    ],
)
def test_an_unclear_list_is_named(tmp_path, data, message):
    save(tmp_path / "a.png")
    (tmp_path / "list.csv").write_bytes(data)
    with pytest.raises(UserError, match=message):
        open_source(str(tmp_path / "list.csv"), "data.path")


def test_a_selection_trains_and_outlives_new_files_in_its_pool(train, photos, tmp_path):
    pool, chosen = shutil.copytree(photos, tmp_path / "pool"), tmp_path / "chosen"
    write_selection(chosen, str(pool), open_source(str(pool), "data.path"), np.array([17, 1, 8]))
    wanted = [("blue/1.jpg", "blue"), ("green/0.jpg", "green"), ("red/1.jpg", "red")]
    assert (chosen / "selected.txt").read_text().split() == [key for key, _ in wanted]
    for stop in (1, 2):
        assert [entry[:2] for entry in contents(open_source(str(chosen), "data.path"))] == wanted
        assert len(losses(train("run", f"data.path={chosen}", f"run.stop_at={stop}"))) == stop
        save(pool / "added.png")
    (pool / "green/0.jpg").unlink()
    with pytest.raises(UserError, match=r"lacks green/0\.jpg"):
        open_source(str(chosen), "data.path")


def test_a_folder_says_what_it_passes_over_and_leaves_our_own_pictures_out(tmp_path):
    for name in ("a.jfif", "b.heic", "c.HEIC", "notes.txt", "runs/x/run.json", "runs/x/pictures/pca.png"):
        save(tmp_path / name)
    (tmp_path / "disk").symlink_to("/nowhere")
    source = open_source(str(tmp_path), "data.path", DataConfig())
    assert len(source) == 1 and "2 × .heic" in source.notices[0] and "such as disk" in source.notices[1]


def test_a_caption_may_have_several_lines(tmp_path):
    save(tmp_path / "a.png")
    (tmp_path / "list.csv").write_text('caption,path\n"two lines\nsee b.jpg here",a.png\n')
    assert open_source(str(tmp_path / "list.csv"), "data.path").key(0) == "a.png"
