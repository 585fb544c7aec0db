"""`predict` gives what `eval` has scored, resumes, and refuses what would give wrong predictions."""

import json
import shutil

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image, ImageOps

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.inference.heads import dense
from tests.support.backbones import SPECS, source
from tests.support.field_files import noise, write_scene, write_slide
from tests.support.predictions import (
    TASKS,
    eval_command,
    predict_command,
    read_table,
    reported_scores,
    scores_of_table,
    write_sets,
)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("sets"))


@pytest.fixture(scope="module")
def head(model, sets, tmp_path_factory):
    """Gives the folder of a task's evaluation, which is run once."""
    root = tmp_path_factory.mktemp("heads")

    def evaluated(task):
        if not (root / task).exists():
            ok(*eval_command(task, model, sets, root / task))
        return root / task

    return evaluated


@pytest.fixture
def refused(capsys):
    def run(*command):
        capsys.readouterr()
        assert main(list(map(str, command))) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def ok(*command):
    assert main(list(map(str, command))) == 0


def predict(head, images, out, *overrides):
    ok("predict", f"model={head}", f"data.path={images}", f"out={out}", *overrides)
    return read_table(out / "predictions.csv")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".claim"}


def assert_reproduced(task, evaluation, sets, out):
    ok(*predict_command(task, evaluation, sets, out))
    reported = reported_scores(task, json.loads((evaluation / "results.json").read_text()))
    assert reported
    for folder in (evaluation, out):
        scores = scores_of_table(task, folder / "predictions.csv", sets)
        assert {name: scores[name] for name in reported} == pytest.approx(reported, rel=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_predict_reproduces_the_score(task, head, sets, tmp_path):
    assert_reproduced(task, head(task), sets, tmp_path / "out")
    rows = read_table(tmp_path / "out/predictions.csv")
    if "probability" in rows[0]:
        assert list(rows[0]) == ["key", "label", "probability"]
        scored = {row["key"]: float(row["probability"]) for row in read_table(head(task) / "predictions.csv")}
        assert {row["key"]: float(row["probability"]) for row in rows} == pytest.approx(scored, abs=1e-3)


@pytest.mark.parametrize(("name", "task"), [("convnext", "segmentation"), ("resnet", "linear"), ("v3", "depth")])
def test_other_architectures_reproduce_the_score(name, task, sets, tmp_path):
    ok(*eval_command(task, source(SPECS[name], tmp_path / "model"), sets, tmp_path / "head"))
    assert_reproduced(task, tmp_path / "head", sets, tmp_path / "out")


def test_classes_that_take_turns_give_the_same_masks(head, sets, tmp_path, monkeypatch):
    predict(head("segmentation"), sets / "shapes/val/images", tmp_path / "whole")
    monkeypatch.setattr(dense, "_LOGITS_AT_ONCE", 1)
    predict(head("segmentation"), sets / "shapes/val/images", tmp_path / "turns")
    assert list(contents(tmp_path / "whole/masks").values()) == list(contents(tmp_path / "turns/masks").values())


def test_a_mask_has_the_size_of_its_upright_image_and_a_name_of_its_own(head, tmp_path):
    (images := tmp_path / "images").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise((301, 603, 3))).save(images / "turned.jpg", exif=exif)  # It is decoded at a reduced size.
    Image.fromarray(noise((20, 30, 3))).save(images / "twin.jpg")
    Image.fromarray(noise((30, 20, 3))).save(images / "twin.webp")
    (images / "broken.jpg").write_text("no image")
    (tmp_path / "lists").mkdir()
    (listing := tmp_path / "lists/all.txt").write_text("\n".join(f"../images/{path.name}" for path in images.iterdir()))

    rows = predict(head("segmentation"), listing, out := tmp_path / "out", "workers=1")
    sizes = {row["key"].rpartition("/")[2]: Image.open(out / row["mask"]).size for row in rows}
    assert sizes == {"turned.jpg": (301, 603), "twin.jpg": (30, 20), "twin.webp": (20, 30)}
    assert all((out / row["mask"]).resolve().is_relative_to(out / "masks") for row in rows)
    assert "broken.jpg" in read_table(out / "unreadable.csv")[0]["error"]


def test_odd_names_get_masks_of_their_own(head, tmp_path):
    (images := tmp_path / "images/h.png").mkdir(parents=True)
    names = ["a.jpg", "a.webp", "a#1.jpg", "a#2.jpg", "h.jpg", "h.png/x.jpg", "é" * 124 + "1.jpg", "é" * 124 + "2.jpg"]
    for number, name in enumerate(names):
        Image.fromarray(noise((20, 20 + number, 3))).save(images.parent / name)
    rows = predict(head("segmentation"), images.parent, out := tmp_path / "out")
    widths = {row["key"]: Image.open(out / row["mask"]).width for row in rows}
    assert widths == {name: 20 + number for number, name in enumerate(names)}


def test_another_evaluation_deletes_only_the_pictures_of_the_last(head, model, sets, tmp_path, refused):
    out = shutil.copytree(head("segmentation"), tmp_path / "out")
    mine = [out / "predictions/masks/0_fixed.png", out / "predictions/masks/mine/0.png"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (out / "results.json").unlink()
    assert "holds a head" in refused(*eval_command("knn", model, sets, out), "keep_head=false")
    ok(*eval_command("knn", model, sets, out))
    assert sorted((out / "predictions/masks").rglob("*.png")) == mine
    assert not list((out / "predictions").rglob("*_truth.png"))


def test_only_missing_and_changed_images_are_predicted_again(head, sets, tmp_path):
    images = shutil.copytree(sets / "shapes/val/images", tmp_path / "images")
    out = images / "out"  # The masks must not count as images.
    rows = predict(head("segmentation"), images, out, "images_per_shard=2")
    before = {path.name: path.stat().st_mtime_ns for path in (out / "masks").iterdir()}
    (out / "masks/0.png").unlink()
    (out / ".shards/cls-000002.npy").unlink()
    Image.fromarray(noise((9, 9, 3))).save(images / "9.png")

    assert predict(head("segmentation"), images, out, "images_per_shard=2") == rows
    redone = {name for name, time in before.items() if (out / "masks" / name).stat().st_mtime_ns != time}
    assert redone == {"0.png", "1.png", "3.png", "4.png", "9.png"}
    assert Image.open(out / "masks/9.png").size == (9, 9)

    (images / "9.png").write_text("damaged")
    predict(head("segmentation"), images, out, "images_per_shard=2")
    assert not (out / "masks/9.png").exists()


@pytest.mark.parametrize("values", [(0, 300, 700, 65535), (-1, 0, 2, 3)])
def test_masks_keep_values_that_need_more_than_8_bits(values, model, sets, tmp_path):
    shapes = shutil.copytree(sets / "shapes/train", tmp_path / "shapes")
    for path in list((shapes / "masks").iterdir()):
        tifffile.imwrite(path.with_suffix(".tif"), np.array(values, np.int32)[np.array(Image.open(path)) // 40])
        path.unlink()
    settings = f"train={shapes}", "holdout=0.3", "image_size=16", "steps=1", "step_batch=1"
    ok("eval", "task=segmentation", f"model={model}", *settings, f"out={tmp_path / 'head'}")
    rows = predict(tmp_path / "head", shapes / "images", tmp_path / "out")
    found = {value for row in rows for value in np.unique(Image.open(tmp_path / "out" / row["mask"])).tolist()}
    assert len(found) > 1 and found <= set(values)


def test_depths_beyond_16_bits_of_millimetres_get_a_larger_unit(model, sets, tmp_path):
    ok(*eval_command("depth", model, sets, tmp_path / "head"), "max_depth=200", "lr=1e-6")
    rows = predict(tmp_path / "head", sets / "shapes/val/images", out := tmp_path / "out")
    unit = json.loads((out / "predictions.json").read_text())["depth_unit"]
    assert json.loads((tmp_path / "head/predictions/predictions.json").read_text())["depth_unit"] == unit
    assert unit == 0.01 and 80 < np.array(Image.open(out / rows[0]["depth"])).mean() * unit < 120


def test_names_stay_text_in_a_spreadsheet(model, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "red").rename(data / "=1+1")
    (data / "green").rename(data / "@<b>x")
    ok("eval", "task=logistic", f"model={model}", f"train={data}", "holdout=0.5", f"out={tmp_path / 'head'}")
    rows = predict(tmp_path / "head", data, tmp_path / "out") + read_table(tmp_path / "head/predictions.csv")
    assert {row["label"] for row in rows} == {"'=1+1", "'@<b>x", "blue"}
    assert all((data / row["key"]).exists() and row["key"][0] in ".b" for row in rows)
    assert "<b>x" not in (tmp_path / "head/report.html").read_text()


def test_a_head_finds_its_backbone_or_says_what_became_of_it(photos, tmp_path, refused):
    (tmp_path / "project").mkdir()
    model = source(SPECS["v3"], tmp_path / "project/model")
    ok("eval", f"model={model}", f"train={photos}", "holdout=0.5", f"out={tmp_path / 'project/head'}")
    project = (tmp_path / "project").rename(tmp_path / "moved")
    rows = predict(project / "head", photos, tmp_path / "together")

    command = "predict", f"model={project / 'head'}", f"data.path={photos}", f"out={tmp_path / 'out'}"
    elsewhere = (project / "model").rename(tmp_path / "elsewhere")
    assert "is missing" in refused(*command)
    other = source(SPECS["v3"], project / "model")
    assert "has changed" in refused(*command)
    assert "other weights" in refused(*command, f"backbone={other}")
    assert not (tmp_path / "out").exists()
    assert predict(project / "head", photos, tmp_path / "out", f"backbone={elsewhere}") == rows


def test_a_head_outlives_further_training_of_its_run(train, photos, tmp_path):
    run = train("run", "run.stop_at=2")
    ok("eval", "task=logistic", f"model={run}", f"train={photos}", "holdout=0.5", f"out={tmp_path / 'head'}")
    rows = predict(tmp_path / "head", photos, tmp_path / "before")
    train("run")
    assert predict(tmp_path / "head", photos, tmp_path / "after") == rows


def test_the_head_of_a_loaded_backbone_keeps_a_copy_of_it(model, photos, tmp_path):
    backbone = dinotrain.load_backbone(model)
    paths = sorted(photos.glob("*/*.jpg"), reverse=True)
    settings = {"task": "logistic", "model": backbone, "train": paths, "holdout": 0.5, "out": tmp_path / "head"}
    dinotrain.evaluate(**settings)
    rows = read_table(dinotrain.predict(model=tmp_path / "head", data=paths, out=tmp_path / "a") / "predictions.csv")
    assert [row["label"] for row in rows] == [path.parent.name for path in paths]
    dinotrain.predict(model=tmp_path / "head", backbone=backbone, data=paths, out=tmp_path / "b")
    assert read_table(tmp_path / "b/predictions.csv") == rows

    backbone.blocks[0].attn.proj.weight.data[-1] += 1
    with pytest.raises(dinotrain.UserError, match="other weights"):
        dinotrain.predict(model=tmp_path / "head", backbone=backbone, data=paths, out=tmp_path / "c")
    with pytest.raises(dinotrain.UserError, match="other weights"):
        dinotrain.evaluate(**settings)


def test_refusals_leave_all_files_as_they_were(head, model, sets, photos, tmp_path, refused):
    predict(head("logistic"), photos, taken := tmp_path / "taken")
    (mine := tmp_path / "mine").mkdir()
    (mine / "predictions.csv").write_text("mine")
    (bands := tmp_path / "bands").mkdir()
    np.save(bands / "five.npy", noise((20, 24, 5)))
    damaged = shutil.copytree(head("logistic"), tmp_path / "damaged")
    (damaged / "head.safetensors").write_bytes((damaged / "head.safetensors").read_bytes()[:-1] + b"\1")
    before = contents(tmp_path)

    def refusal(folder, images, out, *overrides):
        return refused("predict", f"model={folder}", f"data.path={images}", f"out={out}", *overrides)

    new = tmp_path / "new"
    assert "another head" in refusal(head("knn"), photos, taken)
    assert "holds predictions made with other images" in refusal(head("logistic"), sets / "clothes/val", taken)
    assert "not an empty folder" in refusal(head("logistic"), photos, mine)
    assert "not an empty folder" in refusal(head("logistic"), photos, damaged)
    assert "5 channels" in refusal(head("logistic"), bands, new)
    assert "holds no head" in refusal(model, photos, new)
    assert "damaged" in refusal(damaged, photos, new)
    assert "head decides image_size" in refusal(head("logistic"), photos, new, "image_size=64")
    assert "no effect" in refusal(head("depth"), photos, new, "pool=file")
    assert "did not write" in refused(*eval_command("knn", model, sets, mine))
    assert contents(tmp_path) == before and not new.exists()


def test_keep_head_false_writes_only_scores(model, sets, photos, tmp_path, refused):
    for task in ("knn", "segmentation"):
        ok(*eval_command(task, model, sets, out := tmp_path / task), "keep_head=false")
        assert {path.name for path in out.iterdir()} == {".claim", "results.json", "report.html"}
    assert "no head" in refused("predict", f"model={out}", f"data.path={photos}", f"out={tmp_path / 'out'}")


def test_slides_are_read_as_in_eval_and_predicted_for_each_file(model, tmp_path):
    for number in range(8):
        name = ("pale", "dark")[number % 2]
        write_slide(
            tmp_path / f"slides/{name}/{number}.svs", noise((128, 192, 3), seed=number, top=200 - number % 2 * 90)
        )
    settings = f"train={tmp_path / 'slides'}", "holdout=0.25", "data.tiles.size=32", "data.tiles.microns=0.5"
    ok("eval", "task=logistic", f"model={model}", *settings, "pool=file", f"out={tmp_path / 'head'}")

    rows = predict(tmp_path / "head", tmp_path / "slides", tmp_path / "files")
    assert len(rows) == 8 and all(row["key"].startswith(row["label"]) for row in rows)
    for scored in read_table(tmp_path / "head/predictions.csv"):
        (row,) = [row for row in rows if row["key"] == scored["key"]]
        assert float(row["probability"]) == pytest.approx(float(scored["probability"]), abs=1e-4)

    tiles = predict(tmp_path / "head", tmp_path / "slides", tmp_path / "tiles", "pool=image")
    assert len(tiles) == 8 * 6
    probabilities = [float(row["probability"]) for row in tiles if row["key"].startswith("pale/0.svs")]
    slide_map = tifffile.imread(tmp_path / "tiles/maps/pale/0.svs.tif")
    assert slide_map[..., 1] == pytest.approx(np.reshape(probabilities, (2, 3)), abs=1e-5)


def test_a_whole_scene_gets_a_geotiff_unless_it_is_far_larger_than_the_heads_images(head, tmp_path, refused):
    side = json.loads((head("segmentation") / "head.json").read_text())["image_side"]
    chip = write_scene(tmp_path / "scenes/chip.tif", noise((3, side, 300)))
    (row,) = predict(head("segmentation"), chip.parent, out := tmp_path / "chips")
    with rasterio.open(chip) as original, rasterio.open(out / "maps/chip.tif.tif") as predicted:
        assert (predicted.crs, predicted.transform) == (original.crs, original.transform)
        assert np.array_equal(predicted.read(1), Image.open(out / row["mask"]))

    write_scene(tmp_path / "scenes/large.tif", noise((3, 3 * side, 3 * side)))
    command = "predict", f"model={head('segmentation')}", f"data.path={chip.parent}", f"out={tmp_path / 'out'}"
    assert f"data.tiles.size={side}" in refused(*command)
    ok(*command, "as_trained=false")
    assert tifffile.imread(tmp_path / "out/maps/large.tif.tif").shape == (3 * side, 3 * side)


ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=40 +lon_0=10 +datum=WGS84"
WHOLE_SCENES = {
    "big-endian": {"crs": "EPSG:32631", "ENDIANNESS": "BIG"},
    "sidecar": {"crs": ROTATED_POLE},
    "world-file": {"PROFILE": "BASELINE", "TFW": "YES"},
    "long" * 58: {"crs": "EPSG:32631"},
}


def test_every_whole_scene_keeps_its_place(head, tmp_path):
    (scenes := tmp_path / "scenes").mkdir()
    transform = rasterio.Affine(0.5, 0, 7, 0, -0.5, 9)
    for name, options in WHOLE_SCENES.items():
        path = scenes / f"{name}.tif"
        with rasterio.open(path, "w", "GTiff", 40, 30, 3, dtype="uint8", transform=transform, **options) as file:
            file.write(noise((3, 30, 40)))
    (scenes / "world-file.tif.aux.xml").unlink(missing_ok=True)
    predict(head("segmentation"), scenes, out := tmp_path / "out")
    for name in WHOLE_SCENES:
        (map_path,) = (out / "maps").glob(f"{name[:100]}*.tif")
        with rasterio.open(scenes / f"{name}.tif") as original, rasterio.open(map_path) as predicted:
            assert (predicted.crs, predicted.transform) == (original.crs, transform)


@pytest.mark.parametrize("orientation", [3, 6, 7, 8])
def test_the_map_of_a_turned_scene_has_the_stored_grid(orientation, head, tmp_path):
    (scenes := tmp_path / "scenes").mkdir()
    tags = [(274, "H", 1, orientation), (33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5, 5, 0))]
    tifffile.imwrite(scenes / "a.tif", noise((30, 40, 3)), extratags=tags)
    (row,) = predict(head("segmentation"), scenes, out := tmp_path / "out")
    stored = Image.fromarray(tifffile.imread(out / "maps/a.tif.tif"))
    stored.getexif()[274] = orientation
    assert stored.size == (40, 30)
    assert np.array_equal(ImageOps.exif_transpose(stored), Image.open(out / row["mask"]))


def test_the_masks_of_a_scene_become_one_geotiff(head, tmp_path):
    scene = write_scene(tmp_path / "scenes/a.tif", noise((3, 70, 100)))
    rows = predict(head("segmentation"), scene.parent, out := tmp_path / "out", "data.tiles.size=32")
    (tile,) = [row for row in rows if row["key"].endswith("x64_y32")]
    with rasterio.open(scene) as original, rasterio.open(out / "maps/a.tif.tif") as predicted:
        assert (predicted.crs, predicted.transform, predicted.shape) == (original.crs, original.transform, (70, 100))
        values = predicted.read(1)
        assert (values[32:64, 64:96] == np.array(Image.open(out / tile["mask"]))).all()
        assert (values[64:] == predicted.nodata).all() and (values[:64, :96] != predicted.nodata).all()
