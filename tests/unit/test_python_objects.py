"""The Python functions take loaded backbones and lists of paths, and refuse every other object."""

import copy
import csv
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import dinotrain
from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.config.schema.data import FolderConfig, SourceConfig
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.path_lists import PathList
from dinotrain.utils.in_memory import held_names
from tests.support.backbones import SPECS, source
from tests.support.field_files import noise, write_dicom, write_hdf5, write_nifti, write_zarr


@pytest.fixture
def backbone(model):
    return dinotrain.load_backbone(model)


@pytest.fixture
def paths(photos):
    return sorted(photos.glob("*/*.jpg"))


def read(folder, kind="cls"):
    return np.load(folder / f"{kind}-000000.npy")


def open_list(paths, settings=None):
    with PathList.of(paths, "data.path").holding() as name:
        return open_source(name, "data.path", settings)


# Modules


def test_a_module_gives_the_results_of_its_path_and_stays_as_it_is(model, backbone, photos, tmp_path):
    backbone.train()
    before = copy.deepcopy(backbone.state_dict())
    expected = read(dinotrain.embed(model=model, data=photos, out=tmp_path / "path"))
    assert np.array_equal(read(dinotrain.embed(model=backbone, data=photos, out=tmp_path / "module")), expected)
    dinotrain.embed(model=backbone, data=photos, out=tmp_path / "path")  # it counts as the same model
    dinotrain.evaluate(task="finetune", model=backbone, train=photos, holdout=0.5, steps=1, out=tmp_path / "tuned")

    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert backbone.training
    assert all(weight.requires_grad and weight.grad is None for weight in backbone.parameters())
    assert not held_names()


def test_the_current_weights_and_statistics_are_used(backbone, paths, tmp_path):
    with torch.no_grad():
        backbone.blocks[1].ffn.up.weight.mul_(3)
    backbone.blocks[2] = backbone.blocks[1]
    backbone.mean = torch.tensor([0.25, 0.5, 0.75])
    backbone.image_size = 48
    backbone = pickle.loads(pickle.dumps(backbone.bfloat16()))
    out = dinotrain.embed(model=nn.DataParallel(backbone), data=paths[:2], out=tmp_path / "features")
    exported = dinotrain.export(model=backbone, out=tmp_path / "exported", format="official")

    assert backbone.cls_token.dtype == torch.bfloat16
    for module in (backbone.float(), dinotrain.load_backbone(exported)):
        images = torch.stack([dinotrain.preprocessing(module)(path) for path in paths[:2]])
        assert np.allclose(read(out), module(images).cls.detach(), atol=1e-4)
    source, change = json.loads((exported / "backbone.json").read_text())["lineage"]
    assert "model" in source[0]
    assert change[0] == "changes to the loaded module"


def test_modules_are_compared_with_paths(model, backbone, photos, tmp_path):
    table = dinotrain.evaluate(model=model, compare=[backbone], train=photos, holdout=0.5, k=[1], out=tmp_path)
    of_path, of_module = table["models"]
    assert of_module["name"].startswith("loaded:")
    assert of_path["scores"] == of_module["scores"]


def test_a_module_searches_the_features_of_a_list(backbone, model, paths, tmp_path, capsys):
    pool = dinotrain.embed(model=backbone, data=paths, out=tmp_path / "pool")
    hits = dinotrain.search(model=backbone, pool=pool, data=paths[3:5], k=1, out=tmp_path / "hits.csv")
    with hits.open() as table:
        nearest = [row["key"] for row in csv.DictReader(table)]
    assert nearest == list(dinotrain.load_features(pool).keys[3:5])

    drawing = f"visualize task=neighbours model={model} pool={pool} data.path={paths[0]} out={tmp_path / 'near.png'}"
    assert main(drawing.split()) == 2
    assert "was made from a list of paths in Python" in capsys.readouterr().err

    with torch.no_grad():
        backbone.blocks[1].ffn.up.weight[3, 5] += 1
    with pytest.raises(UserError, match="features of another model"):
        dinotrain.search(model=backbone, pool=pool, data=paths[3:5], out=hits)


def test_a_change_of_any_weight_makes_another_model(model, backbone, photos, tmp_path):
    pool = dinotrain.embed(model=model, data=photos, out=tmp_path / "pool")
    scoring = {"train": photos, "holdout": 0.5, "k": [1], "out": tmp_path / "scores"}
    dinotrain.evaluate(model=model, **scoring)
    with torch.no_grad():
        backbone.blocks[1].ffn.up.weight[-1, -1] += 1
    changed = dinotrain.export(model=backbone, format="official", out=tmp_path / "changed")

    with pytest.raises(UserError, match="another model"):
        dinotrain.search(model=changed, pool=pool, data=photos, out=tmp_path / "hits.csv")
    with pytest.raises(UserError, match="another model"):
        dinotrain.embed(model=changed, data=photos, out=pool)
    with pytest.raises(UserError, match="other weights"):
        dinotrain.evaluate(model=changed, **scoring)


def test_an_export_searches_the_pool_of_its_source(photos, tmp_path):
    model = source(SPECS["v1"], tmp_path / "model")
    pool = dinotrain.embed(model=model, data=photos, out=tmp_path / "pool")
    exported = dinotrain.export(model=model, out=tmp_path / "exported")
    assert dinotrain.load_backbone(exported).crop_rounds_down != dinotrain.load_backbone(model).crop_rounds_down
    expected = dinotrain.search(model=model, pool=pool, data=photos, out=tmp_path / "a.csv").read_text()
    assert dinotrain.search(model=exported, pool=pool, data=photos, out=tmp_path / "b.csv").read_text() == expected


CHANGES = {
    "blocks.0 has a forward hook": lambda module: module.blocks[0].register_forward_hook(lambda *unused: None),
    "it has a forward hook": lambda module: module.register_forward_pre_hook(lambda *unused: None),
    "norm was wrapped": lambda module: setattr(module, "norm", nn.Sequential(module.norm)),
    "another eps": lambda module: setattr(module.norm, "eps", 0.1),
    "another method forward": lambda module: setattr(module.norm, "forward", abs),
    "blocks.3 was removed": lambda module: module.blocks.pop(3),
    "head was added": lambda module: setattr(module, "head", nn.Linear(2, 2)),
    "has the shape": lambda module: setattr(module, "cls_token", nn.Parameter(torch.zeros(2, 2))),
    "meta device": lambda module: module.to("meta"),
    "mean must be 3 numbers": lambda module: setattr(module, "mean", 0.5),
}


def test_a_module_that_a_copy_would_not_equal_is_refused(backbone, tmp_path):
    for message, change in CHANGES.items():
        changed = copy.deepcopy(backbone)
        change(changed)
        with pytest.raises(UserError, match=message):
            dinotrain.export(model=changed, out=tmp_path)


def test_what_needs_more_than_a_backbone_is_refused(backbone, photos, tmp_path):
    scoring = {"model": backbone, "train": photos, "holdout": 0.5, "out": tmp_path}
    with pytest.raises(UserError, match="needs a run folder"):
        dinotrain.evaluate(**scoring, history=True)
    with pytest.raises(UserError, match="leave out network=student"):
        dinotrain.evaluate(**scoring, network="student")
    with pytest.raises(UserError, match="holds no heads"):
        dinotrain.export(model=backbone, format="official_teacher", out=tmp_path)
    with pytest.raises(UserError, match=r"`out` folder of an evaluation.* backbone="):
        dinotrain.predict(model=backbone, data=photos, out=tmp_path)
    with pytest.raises(UserError, match=r"init\.weights takes a path.*dinotrain\.export"):
        dinotrain.load_config(recipe="continue", init={"weights": backbone})
    with pytest.raises(UserError, match=r"give its \.encoder"):
        dinotrain.export(model=nn.ModuleDict({"encoder": backbone}), out=tmp_path)


# Lists


def test_a_list_keeps_its_order_and_resumes(model, photos, paths, tmp_path, monkeypatch):
    of_folder = dinotrain.embed(model=model, data=photos, out=tmp_path / "folder")
    of_list = dinotrain.embed(model=model, data=paths[::-1], workers=1, out=tmp_path / "list")
    for kind in ("keys", "labels"):
        assert np.array_equal(read(of_list, kind), read(of_folder, kind)[::-1])
    assert np.allclose(read(of_list), read(of_folder)[::-1], atol=1e-5)

    written = (of_list / "cls-000000.npy").stat().st_mtime_ns
    monkeypatch.chdir(photos / "red")
    monkeypatch.setenv("HOME", str(photos))
    spellings = ["../{}", "~/{}", "./../{}"]
    again = tuple(spellings[row % 3].format(key) for row, key in enumerate(read(of_list, "keys")))
    dinotrain.embed(model=model, data={"path": again}, out=of_list)
    assert (of_list / "cls-000000.npy").stat().st_mtime_ns == written
    with pytest.raises(UserError, match="other images"):
        dinotrain.embed(model=model, data=paths, out=of_list)


@pytest.mark.parametrize("is_train_a_list", [True, False])
def test_val_gets_the_classes_of_train_even_if_it_has_one(model, paths, tmp_path, is_train_a_list):
    for number, path in enumerate(paths):
        folder = tmp_path / ("val" if number % 2 else "train") / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    train = sorted(tmp_path.glob("train/*/*")) if is_train_a_list else tmp_path / "train"
    val = sorted(tmp_path.glob("val/red/*"))
    results = dinotrain.evaluate(model=model, train=train, val=val, k=[np.int64(1)], out=tmp_path / "out")
    assert results["top1"] == {"1": 100}
    assert results["data"]["val"].startswith("list:4-files-")


def test_a_list_may_hold_scans_and_arrays(tmp_path):
    writers = {
        ".nii.gz": lambda path, seed: write_nifti(path, noise((20, 22, 2), np.int16, seed)),
        ".dcm": lambda path, seed: write_dicom(path, noise((2, 20, 24), np.int16, seed), PatientID=str(seed)),
        ".h5": lambda path, seed: write_hdf5(path, x=noise((2, 20, 24, 3), seed=seed)),
        ".zarr": lambda path, seed: write_zarr(path, noise((2, 20, 24, 3), seed=seed)),
    }
    for file_type, write in writers.items():
        files = [tmp_path / name / f"scan{file_type}" for name in ("b", "a")]
        for seed, file in enumerate(files):
            file.parent.mkdir(exist_ok=True)
            write(file, seed)
        source = open_list(files)
        assert [source.key(index).partition("#")[0] for index in (0, 2)] == [f"b/scan{file_type}", f"a/scan{file_type}"]
        assert source.labels(range(4)).tolist() == [1, 1, 0, 0]


def test_a_list_of_shards_leaves_out_the_others_of_their_index(paths, tmp_path):
    shards = [tmp_path / f"{number}.tar" for number in range(3)]
    for shard, path in zip(shards, paths, strict=False):
        with tarfile.open(shard, "w") as archive:
            archive.add(path, path.name)
    assert len(open_source(str(tmp_path), "data.path")) == 3
    assert len(open_list(shards[1:])) == 2
    with pytest.raises(UserError, match="sort the list"):
        open_list(shards[::-1])


def test_every_listed_file_is_used_or_refused(photos, paths, tmp_path):
    image = Path(shutil.copy(paths[0], tmp_path / "1.jpg"))
    mask = tmp_path / "1_mask.png"
    Image.new("L", Image.open(image).size).save(mask)
    (tmp_path / "notes.txt").touch()
    scan = write_nifti(tmp_path / "head.nii", noise((20, 22, 2), np.int16))
    refusals = {
        "empty list": [],
        "twice": [image, f"{tmp_path}/./1.jpg"],
        "1 files that do not exist": [image, tmp_path / "2.jpg"],
        "not a file": [image, photos],
        "item 1 is an object of the type ndarray": [image, np.zeros(3)],
        "local files": ["s3://bucket/1.jpg"],
        "no type that dinotrain reads.*notes.txt": [image, tmp_path / "notes.txt"],
        "1_mask.png; take them out": [image, mask],
        "several kinds": [image, scan],
    }
    for message, listed in refusals.items():
        with pytest.raises(UserError, match=message):
            open_list(listed)
    assert len(open_list([image, mask], SourceConfig(folder=FolderConfig(masks="keep")))) == 2
    assert "leaves out 1 masks" in open_list([image, mask], SourceConfig(folder=FolderConfig(masks="drop"))).notices[0]


# Anything else


@pytest.mark.parametrize("key", ["model", "data", "train", "compare", "out", "batch", "k", "task", "plugins"])
def test_other_objects_are_refused_with_the_name_of_the_setting(model, photos, tmp_path, key):
    objects = [
        torch.ones(()),
        np.zeros((2, 2)),
        Image.new("L", (2, 2)),
        torch.utils.data.TensorDataset(torch.ones(2)),
        iter(["a.jpg"]),
        nn.Linear(2, 2),
        b"photos",
        {"a.jpg"},
        [object()],
    ]
    for value in objects:
        with pytest.raises(UserError, match=rf"^{key}(\.path)? takes [^\n]*$"):
            dinotrain.evaluate(**{"model": model, "train": photos, "holdout": 0.5, "out": tmp_path, key: value})


def test_the_other_functions_check_their_arguments(model, backbone, paths, tmp_path):
    config = dinotrain.load_config(recipe="demo", run={"steps": np.int32(7)}, eval={"holdout": np.float32(0.1)})
    assert (config.run.steps, config.eval.holdout) == (7, 0.1)
    without_batch = copy.deepcopy(config)
    without_batch.batch.size = None
    config.data.path = paths
    calls = {
        "batch.size takes a whole number.* not None": lambda: dinotrain.fit(without_batch),
        r"data\.path takes a path.*\.txt": lambda: dinotrain.fit(config),
        "run.steps takes a whole number": lambda: dinotrain.load_config(run={"steps": torch.ones(())}),
        "config_dir takes a path": lambda: dinotrain.load_config(config_dir=3),
        "give model=": lambda: dinotrain.export(model=None, out=tmp_path),
        "model takes .* not an object of the type OrderedDict": lambda: dinotrain.export(model=backbone.state_dict()),
        "keyword arguments": lambda: dinotrain.embed(backbone),
        "model takes a path": lambda: dinotrain.load_backbone(backbone),
        "network takes text": lambda: dinotrain.load_backbone(model, None),
        "heads takes a whole number": lambda: dinotrain.load_backbone(model, heads="2"),
        "backbone takes a module": lambda: dinotrain.preprocessing(model),
        "image_size takes a whole number": lambda: dinotrain.preprocessing(backbone, (32, 32)),
        "crop_share takes a number": lambda: dinotrain.preprocessing(backbone, crop_share=None),
        "folder takes the path": lambda: dinotrain.load_features(None),
    }
    for message, call in calls.items():
        with pytest.raises(UserError, match=message):
            call()
