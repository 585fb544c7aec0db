"""No command reuses a result that was made from other data, and a plain copy is the same data."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from dinotrain.cli.entry import main
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.identity import cache as digest_cache
from dinotrain.data.identity import files as identity_files
from dinotrain.data.identity.record import Identity, identify
from dinotrain.data.sources import dataset
from dinotrain.data.sources.opening import open_data, open_source
from dinotrain.data.sources.selection_folder import write_selection
from tests.support import every_source
from tests.support.every_source import COUNT, IMAGES, MODEL, WRITERS
from tests.support.field_files import noise, png
from tests.support.plugged import write_plugin
from tests.support.toy import toy_config, toy_overrides

TRAIN = ["train", *toy_overrides("dinov3_vits16", "model.depth=1", "batch.size=4", "log.report=false")]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """New files are remembered too, so that a stale digest in the cache would show."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(digest_cache, "LEAST_AGE_NS", -(10**9))
    (tmp_path / "data").mkdir()


@pytest.fixture
def run(capsys):
    def run(*overrides, status=0):
        capsys.readouterr()
        found = main(list(map(str, overrides)))
        said = "".join(capsys.readouterr())
        assert status in (found, None), said
        return said if status is not None else found

    return run


def overwrite(path, data):
    """In place, and with the modification time that it had."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_one_file(write, root, images):
    """To what `write` makes of these images."""
    (scratch := root.with_name("scratch")).mkdir()
    write(scratch, images)
    written = (path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file())
    data = [name for name in written if name.parts[0] != "chosen"]
    (changed,) = [name for name in data if (scratch / name).read_bytes() != (root / name).read_bytes()]
    overwrite(root / changed, (scratch / changed).read_bytes())


def write_table(path, **columns):
    rows = zip(*([name, *map(str, cells)] for name, cells in columns.items()), strict=True)
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    return f"data.table={path}"


def written_when(*patterns):
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in Path().glob(pattern)}


def differences(path, earlier):
    return [difference.kind for difference in identify(open_source(str(path), "data.path")).differences(earlier)]


@pytest.mark.parametrize(("seed", "write"), list(enumerate(WRITERS)), ids=[write.__name__ for write in WRITERS])
def test_every_command_reuses_its_result_for_a_copy_and_none_after_one_file_has_changed(run, tmp_path, seed, write):
    root, rng = tmp_path / "data", np.random.default_rng(seed)
    images = noise(IMAGES.shape, seed=seed)
    data = write(root, images)
    rows = COUNT // 2 if write is every_source.mixture else COUNT
    labels = write_table(tmp_path / "labels.csv", label=["a", "b"] * (rows // 2)), "data.table_key=row"
    commands = {
        "train": [*TRAIN, "run.dir=run", "run.steps=1"],
        "pack": ["pack", "out=packed", "workers=1"],
        "eval": [
            "eval",
            MODEL,
            f"compare={MODEL[6:]}",
            *labels,
            "data.group=image",
            "holdout=0.3",
            "k=[1]",
            "out=scores",
        ],
        "embed": ["embed", MODEL, "images_per_shard=20", "out=curated/embeddings"],
        "curate": ["curate", MODEL, "duplicates.remove=false", "out=curated"],
    }
    results = "run/checkpoints/*/*", "packed/*.tar", "scores/*/results.json", "curated/embeddings/cls-*"
    for overrides in commands.values():
        run(*overrides, *data)
    made = written_when(*results)
    assert all(map(written_when, results))
    plugins = [word for word in data if word.startswith(("plugins", "ext."))]
    selected = ["stats", "data.path=curated", "images=1", "workers=1", *plugins]

    shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    copied = [word if word.startswith("plugins") else word.replace(str(root), str(tmp_path / "copy")) for word in data]
    for name in ("train", "pack", "eval", "embed"):
        run(*commands[name], *copied)
    run(*selected)
    assert written_when(*results) == made

    chosen = int(rng.integers(COUNT))
    images[chosen, 4:12, 4:12] = 200 - images[chosen, 4:12, 4:12] // 2
    change_one_file(write, root, images)
    for name in ("train", "pack", "eval"):
        assert "changed" in run(*commands[name], *data, status=2)
    assert "changed" in run(*selected, status=2)
    is_refused = run(*commands["curate" if seed % 3 == 0 else "embed"], *data, status=None) == 2
    assert is_refused == (write in (every_source.shards, every_source.selection))
    redone = [path.name for path, time in written_when(*results).items() if time != made[path]]
    assert len(redone) == (not is_refused)
    if not is_refused:
        run("embed", MODEL, "images_per_shard=20", "out=anew", *data)
        assert np.array_equal(np.load(f"curated/embeddings/{redone[0]}"), np.load(f"anew/{redone[0]}"))
        run(*selected, status=0 if seed % 3 == 0 else 2)


def test_one_byte_in_the_middle_of_a_large_file_counts_and_an_unchanged_file_is_read_once(tmp_path, monkeypatch):
    np.save(file := tmp_path / "data/large.npy", np.zeros(5 << 20, np.uint8))
    earlier = identify(open_source("data", "data.path"))
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")
        assert not differences("data", Identity.from_json(earlier.as_json()))
    data = bytearray(file.read_bytes())
    data[1_234_567] = 1
    overwrite(file, data)
    assert differences("data", earlier) == ["files"]


@pytest.mark.parametrize("files", [1, 100])
def test_beyond_the_limit_it_reads_little_and_tells_a_written_file_from_a_copy(tmp_path, monkeypatch, files):
    monkeypatch.setattr(identity_files, "MAX_BYTES_READ", 100_000)
    monkeypatch.setattr(identity_files, "MAX_FILES_SAMPLED", 4)
    for number in range(files):
        np.save(tmp_path / f"data/{number}.npy", np.zeros(200_000, np.uint8))
        os.utime(tmp_path / f"data/{number}.npy", (number, number))
    pread, lengths = os.pread, []
    monkeypatch.setattr(os, "pread", lambda file, length, start: lengths.append(length) or pread(file, length, start))
    earlier = identify(open_source("data", "data.path"))
    assert sum(lengths) == 4 * 48 * 1024
    for copy in (shutil.copyfile, shutil.copy2):
        assert not differences(shutil.copytree("data", copy.__name__, copy_function=copy), earlier)
    with Path(f"data/{files - 1}.npy").open("r+b") as file:
        file.seek(16_500)
        file.write(b"!")
    assert differences("data", earlier) == ["files"]


def test_a_cache_that_is_damaged_or_cannot_be_written_only_costs_time(tmp_path, cache, monkeypatch):
    every_source.folder(tmp_path / "data", IMAGES)
    earlier = identify(open_source("data/images", "data.path"))
    (table,) = cache.glob("digests/*/*")
    assert not table.parent.stat().st_mode & 0o077
    table.write_bytes(table.read_bytes()[:200])
    assert not differences("data/images", earlier)
    monkeypatch.setenv("DINOTRAIN_CACHE", str(table / "within_a_file"))
    assert not differences("data/images", earlier)


def test_an_arrow_file_covers_the_images_that_it_points_to(tmp_path):
    every_source.folder(tmp_path / "data", IMAGES)
    table = every_source.table_of_paths(COUNT)
    with pa.ipc.new_stream("data/paths.arrow", table.schema) as file:
        file.write_table(table)
    earlier = identify(open_source("data/paths.arrow", "data.path"))
    shutil.copyfile("data/images/00.ppm", "data/images/17.ppm")
    assert differences("data/paths.arrow", earlier) == ["files"]


def test_a_dataset_of_too_many_items_is_also_known_by_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_ITEMS_READ", 2)
    config = toy_config("dinov3_vits16", *every_source.dataset(tmp_path / "data", IMAGES))
    earlier = identify(open_data(config))
    assert not identify(open_data(config)).differences(earlier) and not earlier.vouches_for_each_image(earlier)
    np.save("data/stack.npy", np.concatenate([IMAGES[:-1], IMAGES[:1]]))
    assert identify(open_data(config)).differences(earlier)


def test_a_shard_with_other_labels_and_the_same_size_needs_a_new_index(run, tmp_path):
    def write(labels):
        members = {}
        for number, label in enumerate(labels):
            members |= {f"{number}.png": png(IMAGES[number]), f"{number}.cls": label.encode()}
        every_source.write_tar(tmp_path / "data/0.tar", members)

    overrides = "embed", MODEL, "data.path=data", "out=features"
    write("0011")
    run(*overrides)
    write("0101")
    assert "`dinotrain index` again" in run(*overrides, status=2)
    run("index", "data.path=data")
    run(*overrides)
    assert np.load("features/labels-000000.npy").tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("overrides", [[], ["shorter_side=8"]])
def test_a_pack_that_kept_no_digests_is_compared_with_its_source(run, tmp_path, overrides):
    overrides = "pack", "out=packed", "workers=1", *overrides, *every_source.folder(tmp_path / "data", IMAGES[:4])
    run(*overrides)
    shutil.rmtree("packed/.sources")
    shutil.copyfile("data/images/00.ppm", "data/images/03.ppm")
    assert "03.ppm has changed since it was packed" in run(*overrides, status=2)


def test_other_reading_settings_are_refused(run, tmp_path):
    data = every_source.dicom(tmp_path / "data", IMAGES)
    for overrides in (["embed", MODEL, "out=features"], ["pack", "out=packed", "workers=1"]):
        run(*overrides, *data, "data.scans.window=[100,200]")
        assert "data.scans.window was [100" in run(*overrides, *data, "data.scans.window=[100,201]", status=2)
    overrides = "embed", MODEL, "out=features", *data, "data.scans.window=[100,200]"
    assert "precision=float32" in run(*overrides, "precision=bf16", status=2)


def test_pooled_features_go_with_the_features_that_they_were_made_from(run, tmp_path):
    overrides = "embed", MODEL, "out=features", *every_source.folder(tmp_path / "data", IMAGES)
    run(*overrides, "pool=file")
    run(*overrides)
    assert Path("features/pooled.npy").exists()
    shutil.copyfile("data/images/00.ppm", "data/images/17.ppm")
    run(*overrides)
    assert not list(Path("features").glob("pooled*"))


def test_the_copy_of_a_lone_file_may_have_another_name(run, tmp_path):
    run("embed", MODEL, "out=features", *every_source.parquet(tmp_path / "data", IMAGES))
    made = written_when("features/cls-*")
    run("embed", MODEL, "out=features", f"data.path={shutil.copyfile('data/images.parquet', 'other.parquet')}")
    assert written_when("features/cls-*") == made and np.load("features/keys-000000.npy")[0] == "other.parquet#0"


@pytest.mark.parametrize("wrapper", ["selection", "mixture"])
def test_other_labels_in_a_list_count_behind_a_selection_or_a_mixture(run, tmp_path, wrapper):
    def write(labels):
        Path("data/list.csv").write_text("".join(f"images/{n:02}.ppm,{label}\n" for n, label in enumerate(labels)))

    every_source.folder(tmp_path / "data", IMAGES)
    write("aabb")
    Path("mixture.yaml").write_text("sources: {only: {path: data/list.csv}}")
    write_selection(Path("selection"), "data/list.csv", open_source("data/list.csv", "pool"), np.arange(3))
    data = "data.path=mixture.yaml" if wrapper == "mixture" else "data.path=selection"
    run("embed", MODEL, "out=features", data)
    run("pack", "out=packed", "workers=1", data)
    write("abab")
    run("embed", MODEL, "out=features", data)
    assert np.load("features/labels-000000.npy").tolist()[:3] == [0, 1, 0]
    assert "the column 'label' has changed" in run("pack", "out=packed", "workers=1", data, status=2)


def test_a_selection_stays_valid_when_files_change_that_it_did_not_choose(tmp_path):
    every_source.folder(tmp_path / "data", IMAGES)
    write_selection(Path("chosen"), "data/images", open_source("data/images", "pool"), np.array([1, 3]), SourceConfig())
    earlier = identify(open_source("chosen", "data.path"))
    for name in ("02", "new"):
        shutil.copyfile("data/images/00.ppm", f"data/images/{name}.ppm")
        assert not differences("chosen", earlier)


def test_a_resume_notices_the_columns_that_a_loss_is_given_and_no_others(run, tmp_path):
    data = every_source.folder(tmp_path / "data", IMAGES[:8])
    loss = "@dinotrain.register('aged')\nclass Aged(dinotrain.Loss):\n"
    loss += "    def __call__(self, cls, meta):\n        return (cls[..., 0] - meta['age']).square().mean()\n"
    names, table = [f"{number:02}.ppm" for number in range(8)], tmp_path / "table.csv"
    overrides = [*TRAIN, *data, write_table(table, file=names, age=range(8)), "run.steps=1"]
    aged = *overrides, "run.dir=aged", write_plugin(tmp_path, loss), "ext.aged.weight=1"
    run(*overrides, "run.dir=plain")
    run(*aged)
    write_table(table, file=names[::-1], age=range(8)[::-1], weight=range(8))
    run(*aged)
    write_table(table, file=names, age=[*range(7), 70])
    run(*overrides, "run.dir=plain")
    assert "the column 'age' has changed" in run(*aged, status=2)


def test_no_evaluation_overwrites_another(run, tmp_path):
    data = every_source.folder(tmp_path / "data", IMAGES)
    columns = {"file": [f"{number:02}.ppm" for number in range(COUNT)], "age": range(COUNT)}
    columns |= {"sick": "xy" * 20, "grade": "uuvv" * 10, "ward": [number // 2 for number in range(COUNT)]}
    overrides = "eval", MODEL, *data, write_table(tmp_path / "table.csv", **columns), "holdout=0.3"
    classes = *overrides, "data.label=sick", "data.group=ward", "k=[1]"
    ages = *overrides, "task=regression", "targets=[age]", "bootstrap=0", "out=ages"
    other = shutil.copytree(MODEL[6:], "other")
    run(*classes, "out=classes")
    run(*classes, f"compare={other}", "out=table")
    run(*ages)
    made = written_when("*/results.json", "table/*.json")
    assert "data.label=sick" in run(*classes, "data.label=grade", "out=classes", status=2)
    assert "a comparison with other" in run(*classes, f"compare={MODEL[6:]}", "out=table", status=2)
    write_table(tmp_path / "table.csv", **columns | {"ward": [number // 4 for number in range(COUNT)]})
    assert "has changed" in run(*classes, "out=classes", status=2)
    write_table(tmp_path / "table.csv", **columns | {"age": [*range(COUNT - 1), 99]})
    assert "the column 'age' has changed" in run(*ages, status=2)
    assert written_when("*/results.json", "table/*.json") == made


def test_a_pack_keeps_its_groups_under_pseudonyms_that_others_cannot_compute(run, tmp_path, monkeypatch):
    def packed(out):
        run("pack", *data, f"out={out}", "workers=1")
        assert not any(b"patient" in path.read_bytes() for path in Path(out).rglob("*") if path.is_file())
        return json.loads(Path(out, "groups.json").read_text())["groups"]

    data = every_source.dicom(tmp_path / "data", IMAGES)
    first = packed("first")
    assert len(set(first.values())) == 4 and packed("second") == first
    assert "'group' has changed" in run("pack", *data, "data.group=image", "out=first", status=2)
    monkeypatch.setenv("DINOTRAIN_CACHE", str(tmp_path / "of_another_user"))
    assert not set(packed("third").values()) & set(first.values())
