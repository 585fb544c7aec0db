"""Shards of our own and of other tools: packing, indexing, damage."""

import gzip
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.data.loader import Workers, step_batches
from dinotrain.data.shards import indexing
from dinotrain.data.sources.selection_folder import write_selection
from dinotrain.distributed.ranks import World
from dinotrain.utils import storage
from tests.support.paths import ROOT
from tests.support.processes import torchrun, wait_until
from tests.support.run_outputs import losses
from tests.support.shards import by_key, opened, pack
from tests.support.source_contents import contents
from tests.support.toy import toy_config


def png(value):
    Image.new("L", (3, 3), value).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


@pytest.fixture
def shards(photos, tmp_path):
    return pack(photos, tmp_path / "my shards [1]; $(touch gotcha)", "workers=1")


def test_a_folder_and_its_shards_hold_the_same_and_webdataset_reads_them(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "red/really a png. Ünï.JPG").write_bytes(png(9))
    (data / os.fsdecode(b"loose \xff.png")).write_bytes(png(5))
    wanted = by_key(opened(data))
    (data / "red/broken.jpg").write_text("no image")
    out = pack(data, tmp_path / "shards", "workers=2")
    assert by_key(opened(out)) == wanted
    assert [key for key, _, _ in contents(opened(out))] != sorted(wanted)
    assert "broken.jpg: not an image" in next(out.glob("unreadable/*")).read_text()
    classes, seen = [*json.loads((out / "pack.json").read_text())["classes"], None], {}
    for sample in webdataset.WebDataset(sorted(map(str, out.glob("*.tar"))), shardshuffle=False).decode("rgb8"):
        pixels = sample["jpg"] if "jpg" in sample else sample["png"]
        seen[sample["json"]["source_key"]] = classes[sample.get("cls", -1)], pixels.tolist()
    assert seen == wanted
    assert by_key(opened(pack(out, tmp_path / "again"))) == wanted


def test_downscaling_keeps_aspect_depth_and_small_images(tmp_path):
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (200, 100), (10, 100, 200)).save(data / "photo.jpg")
    Image.new("RGB", (8, 9), (1, 2, 3)).save(data / "small.png")
    np.save(data / "deep.npy", np.full((40, 80, 3), [300, 301, 60000], dtype=np.uint16))
    packed = opened(pack(data, tmp_path / "shards", "shorter_side=20"))
    found = {key: pixels for key, _, pixels in contents(packed)}
    assert found["photo.jpg"].shape == (20, 40, 3) and np.abs(found["photo.jpg"] - np.array([10, 100, 200])).max() <= 2
    assert np.array_equal(np.round(found["deep.npy"] * 65535), np.full((20, 40, 3), [300, 301, 60000]))
    assert (data / "small.png").read_bytes() in [packed.fetch(index) for index in range(3)]


def test_a_killed_pack_is_no_data_set_and_ends_as_an_unbroken_one(tmp_path, capsys):
    overrides, out = ["images_per_shard=50", "workers=2"], tmp_path / "broken"
    command = [sys.executable, "-m", "dinotrain", "pack", "data.path=sample:test", f"out={out}", *overrides]
    with subprocess.Popen(command, cwd=ROOT) as job:
        wait_until(lambda: any(out.glob("shard-*.tar")), "a shard", pause=0.002)
        job.send_signal(signal.SIGKILL)
    for path in (out, out / "*.tar"):
        with pytest.raises(UserError, match="not fully packed"):
            opened(path)
    pack("sample:test", out, *overrides, "seed=1", status=2)
    assert "another seed" in capsys.readouterr().err
    done = {path: path.stat().st_mtime_ns for path in out.glob("shard-*.tar")}
    folders = pack("sample:test", out, *overrides), pack("sample:test", tmp_path / "whole", *overrides)
    first, second = ({path.name: path.read_bytes() for path in folder.glob("*.tar")} for folder in folders)
    assert first == second and len(first) == 40
    assert done.items() <= {path: path.stat().st_mtime_ns for path in out.glob("shard-*.tar")}.items()


def test_pack_overwrites_nothing(photos, tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    for out, message in {tmp_path: "not an empty folder", photos / "shards": "lies within"}.items():
        pack(photos, out, status=2)
        assert message in capsys.readouterr().err
    assert main(["pack", f"data.path={photos}"]) == 2 and "give out=" in capsys.readouterr().err


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


def test_shards_that_webdataset_writes_are_read_without_unpickling(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=2, verbose=0) as writer:
        for n in range(5):
            image, mask = np.full((4, 4, 3), n, np.uint8), np.full((4, 4), 99, np.uint8)
            writer.write(
                {"__key__": f"s{n}", "mask.png": mask, "png": image, "cls": n % 2, "pkl": pickle.dumps(Trap())}
            )
    found = [(key, label, pixels.max()) for key, label, pixels in contents(opened(tmp_path))]
    assert found == [(f"s{n}.png", str(n % 2), n) for n in range(5)]


@pytest.mark.parametrize(
    ("members", "wanted"),
    [
        ({"01.jpg": 1, "01.json": b'{"url": "u", "caption": null}', "01.txt": b"a cat"}, [("01.jpg", None, 1)]),
        ({"n1_2.cls": b"7", "n1_2.jpg": 1, "n1_2.json": b'{"label": 7}'}, [("n1_2.jpg", "7", 1)]),
        (
            {"a.json": b'{"label": "cat"}', "a.webp": 1, "b.jpg": 2, "b.json": b"{"},
            [("a.webp", "cat", 1), ("b.jpg", None, 2)],
        ),
        ({"a.jpg": 1, "b.jpg": 2, "b.cls": b"2\n", "a.cls": b"1\n"}, [("a.jpg", "1", 1), ("b.jpg", "2", 2)]),
        ({"a.seg.png": 9, "a.jpg": 1, "b.seg.png": 9, "b.jpg": 2}, [("a.jpg", None, 1), ("b.jpg", None, 2)]),
        (
            {"./train/cat/a.1.JPEG": 1, "./train/cat/a.2.JPEG": 2, "./train/cat/._a.jpg": 9, "./train/dog/x/b.png": 3},
            [("train/cat/a.1.JPEG", "cat", 1), ("train/cat/a.2.JPEG", "cat", 2), ("train/dog/x/b.png", "dog", 3)],
        ),
    ],
    ids=["img2dataset", "timm", "json labels", "labels apart", "fields", "class folders"],
)
def test_other_tools_layouts(tmp_path, members, wanted):
    write_tar(
        tmp_path / "0.tar", {name: png(data) if isinstance(data, int) else data for name, data in members.items()}
    )
    (tmp_path / "0.parquet").touch()
    assert [(key, label, pixels.max()) for key, label, pixels in contents(opened(tmp_path))] == wanted


def test_a_plain_tar_of_class_folders_equals_the_folders(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    os.link(data / "red/0.jpg", data / "red" / ("linked and long" * 10 + ".jpg"))
    subprocess.run(["tar", "-cf", tmp_path / "all.tar", "-C", data, "."], check=True)
    assert by_key(opened(tmp_path / "all.tar")) == by_key(opened(data))


def test_patterns_choose_shards_and_share_one_index(shards, monkeypatch):
    monkeypatch.setattr(indexing, "read_tar", None)
    (shards / "preview.png").write_bytes(png(1))
    sizes = {"": 24, "*.tar": 24, "**/*.tar": 24, "shard-{000001..000003}.tar": 17, "shard-00000[01].tar": 14}
    assert {pattern: len(opened(shards / pattern)) for pattern in sizes} == sizes
    assert "1 loose images" in opened(shards).notices[0]
    assert opened(shutil.move(shards, shards.with_name("moved")) / "*.tar").classes == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("shard-{000000..000004}.tar", r"shard-000004\.tar does not exist"),
        ("other-*.tar", "holds no shards"),
        ("*.jpg", "must name shards"),
        ("{0..1.tar", "braces"),
        ("*.tar.gz", "compressed"),
    ],
)
def test_a_wrong_pattern_is_named(shards, pattern, message):
    with pytest.raises(UserError, match=message):
        opened(shards / pattern)


def test_no_path_reaches_a_shell(tmp_path):
    for path in (
        f"pipe:touch {tmp_path}/gotcha",
        f"pipe:touch {tmp_path}/gotcha # {{0..1}}.tar",
        "simplecache::x://y.tar",
    ):
        with pytest.raises(UserError):
            opened(path)
    assert not list(tmp_path.iterdir())


def test_a_missing_cut_or_changed_shard_is_named_until_it_is_indexed_anew(shards, capsys):
    shard, early = shards / "shard-000001.tar", opened(shards)
    whole = shard.read_bytes()
    harms = {"is missing": None, "bytes, and had": whole[:3000], "has changed": whole[:1700] + b"!!" + whole[1702:]}
    for message, data in harms.items():
        shard.unlink() if data is None else shard.write_bytes(data)
        for path in (shards, shards / "*.tar"):
            with pytest.raises(UserError, match=rf"shard-000001\.tar.* {message}"):
                contents(opened(path))
    shard.write_bytes(whole[:3000])
    with pytest.raises(UserError, match=r"shard-000001\.tar is cut short"):
        contents(early)
    shard.unlink()
    assert main(["index", f"data.path={shards}"]) == 0 and "17 images in 3 classes" in capsys.readouterr().out
    assert len(contents(opened(shards))) == 17 and opened(shards).fingerprint != early.fingerprint


def test_a_tar_that_is_cut_anywhere_is_refused_when_it_is_indexed(tmp_path):
    whole = write_tar(tmp_path / "0.tar", {f"{n}.png": png(n) for n in range(3)}).read_bytes()
    for data in (*(whole[:end] for end in range(0, 3073, 256)), whole[:1024] + b"x" * 512 + whole[1536:], whole * 2):
        (tmp_path / "0.tar").write_bytes(data)
        with pytest.raises(UserError, match=r"0\.tar is damaged"):
            opened(tmp_path)


def test_a_new_shard_joins_the_index_while_a_job_reads_it(shards):
    early = opened(shards)
    write_tar(shards / "more.tar", {"a.png": png(1), "a.cls": b"azure"})
    assert by_key(opened(shards)) == by_key(early) | {"a.png": ("azure", np.ones((3, 3, 3)).tolist())}


def test_a_damaged_index_is_named_and_can_be_made_anew(shards):
    for name in ("index.json", "table-*"):
        next(shards.glob(f"dinotrain-index/{name}")).write_text("{")
        with pytest.raises(UserError, match="`dinotrain index` makes it anew"):
            contents(opened(shards))
        assert main(["index", f"data.path={shards}"]) == 0 and len(contents(opened(shards))) == 24


def test_read_only_shards_are_indexed_once_in_the_cache(shards, cache, monkeypatch):
    shutil.rmtree(shards / "dinotrain-index")
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root could write anyway
    wanted = by_key(opened(shards))
    assert not (shards / "dinotrain-index").exists() and any(cache.rglob("index.json"))
    monkeypatch.setattr(indexing, "read_tar", None)
    assert by_key(opened(shards)) == wanted


def test_a_selection_of_shards_copies_nothing(shards, tmp_path):
    pool = opened(shards)
    write_selection(tmp_path / "chosen", str(shards), pool, np.array([3, 22, 9]))
    assert by_key(opened(tmp_path / "chosen")) == {pool.key(n): by_key(pool)[pool.key(n)] for n in (3, 9, 22)}


def test_a_late_step_reads_only_its_own_images(shards, monkeypatch):
    source, read, names = opened(shards), storage.Store.read, []
    monkeypatch.setattr(
        storage.Store, "read", lambda store, name, *rest: names.append(name) or read(store, name, *rest)
    )
    list(step_batches(toy_config("dinov3_vits16"), source, range(10**6, 10**6 + 2), World(), Workers()))
    assert sum(name.endswith(".tar") for name in names) == 16


@pytest.mark.slow
def test_one_rank_scans_one_shard_for_two_who_wait_past_the_timeout(train, overrides_for, photos, tmp_path):
    (data := tmp_path / "data").mkdir()
    subprocess.run(["tar", "-cf", data / "all.tar", "-C", photos, "."], check=True)
    settings = f"data.path={data}", "run.steps=2", "eval.holdout=0.2"
    shown = torchrun(
        2, "-m", "tests.support.faulty_rank", "slow_scan", 11, *overrides_for("two", *settings, "health.timeout_s=10")
    )
    assert "rank 0 lists" in shown and "rank 1 lists" not in shown and "verdict against" in shown
    assert np.allclose(losses(tmp_path / "two"), losses(train("one", *settings, "data.workers=2")), atol=1e-4)


def test_numbered_names_are_images_and_a_left_out_field_is_named(tmp_path):
    numbered = {f"{kind}s/{kind}.{n}.jpg": png(n) for kind in ("cat", "dog") for n in range(3)}
    assert len(opened(write_tar(tmp_path / "pets.tar", numbered))) == 6
    for number, fields in enumerate([("depth.png", "rgb.png"), ("npy", "image.jpg"), ("png", "rgb.jpg")]):
        members = {f"{sample}.{field}": png(value) for sample in "ab" for value, field in enumerate(fields)}
        source = opened(write_tar(tmp_path / f"{number}.tar", members))
        assert [pixels.max() for _, _, pixels in contents(source)] == [1, 1] and f"not .{fields[0]}" in source.notices[
            0
        ]


def test_a_tar_for_each_class_and_an_appended_file(tmp_path):
    for name in ("cat", "dog"):
        write_tar(tmp_path / f"{name}.tar", {f"all/{name}/s{n}/1.png": png(n) for n in (1, 2)})
    with tarfile.open(tmp_path / "dog.tar", "a") as tar:
        entry = tarfile.TarInfo("all/dog/s1/1.png")
        entry.size = len(png(9))
        tar.addfile(entry, io.BytesIO(png(9)))
    assert [(label, pixels.max()) for _, label, pixels in contents(opened(tmp_path))] == [
        ("cat", 1),
        ("cat", 2),
        ("dog", 9),
        ("dog", 2),
    ]


def test_a_lost_shard_shows_from_a_folder_above(shards, tmp_path):
    (shards / "shard-000001.tar").unlink()
    for path in (tmp_path, tmp_path / "*/*.tar"):
        with pytest.raises(UserError, match=r"shard-000001\.tar is missing"):
            opened(path)


def test_packing_again_says_so_and_gaps_do_not_spread(tmp_path, capsys):
    values = np.random.default_rng(0).random((64, 64, 4), np.float32)
    np.save(tmp_path / "a.npy", np.where(values < 0.02, np.nan, values))
    (listed := tmp_path / "list.csv").write_text("a.npy,x\na.npy,y")
    assert contents(opened(pack(listed, tmp_path / "out", "shorter_side=16")), 4)[0][2].std() > 0.03
    pack(listed, tmp_path / "out", "shorter_side=16")
    assert "nothing was written" in capsys.readouterr().out
    listed.write_text("a.npy,y\na.npy,x")
    pack(listed, tmp_path / "out", "shorter_side=16", status=2)


def test_imagenet_22k_has_a_class_for_each_tar_and_is_shuffled_as_a_whole(tmp_path):
    for value, synset in enumerate(["n00004475", "n01440764"]):
        members = {f"{synset}_{n}.JPEG": png(value) for n in range(3)}
        write_tar(tmp_path / f"{synset}.tar", members | {f"{synset}_9.JPEG": gzip.compress(png(value))})
    source = opened(tmp_path)
    found = [(label, pixels.max()) for _, label, pixels in contents(source)]
    assert found == [("n00004475", 0)] * 4 + [("n01440764", 1)] * 4 and source.shard_starts is None
