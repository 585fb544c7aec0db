"""Whole runs on many bands and on bad files, and the picture of a batch."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.sources.opening import open_source
from dinotrain.report.pictures.drawing import GAP, HEADER
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records
from tests.support.toy import toy_config, toy_overrides

NO_COLOUR = "colour.jitter=0", "colour.grey=0", "colour.blur=[0,0,0]", "colour.solarise=0"


def first_batch(path, *overrides):
    config = toy_config("dinov3_vits16", *overrides)
    raw = draw_batch(config, open_source(str(path), "data.path"), 0, 0)
    return finish_batch(raw, config, torch.device("cpu"), torch.float32, False)


def stats(path, capsys):
    assert main(["stats", f"data.path={path}"]) == 0
    return capsys.readouterr().out.split()


def test_eight_16_bit_bands_train_with_their_estimated_statistics(train, tmp_path, capsys):
    tiles = (np.random.default_rng(0).random((12, 20, 20, 8)) * np.arange(1, 9) * 1000).astype(np.uint16)
    for number, tile in enumerate(tiles):
        (folder := tmp_path / "tiles" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", tile) if number < 6 else tifffile.imwrite(folder / f"{number}.tif", tile)
    run = train("run", f"data.path={tmp_path / 'tiles'}", *stats(tmp_path / "tiles", capsys), "eval.holdout=0.3")
    assert "colour.saturation, colour.hue, colour.grey, colour.solarise" in capsys.readouterr().out
    assert not any(record["skipped"] for record in records(run / "metrics.jsonl"))
    backbone = dinotrain.load_backbone(run)
    assert backbone.mean == pytest.approx(tiles.mean((0, 1, 2)) / 65535, rel=1e-4)
    assert backbone.std == pytest.approx(tiles.std((0, 1, 2)) / 65535, rel=1e-4)
    assert backbone(torch.zeros(1, 8, 16, 16)).cls.shape == (1, 32)


def test_neighbouring_values_above_255_reach_the_network_distinct(tmp_path):
    values = np.array([255, 256, 257, 258, 4000, 4001, 65534, 65535], dtype=np.uint16)
    np.save(tmp_path / "tile.npy", np.tile(values, (20, 20, 1)))
    batch = first_batch(tmp_path, "model.channels=8", f"data.mean={[0] * 8}", f"data.std={[1 / 65535] * 8}", *NO_COLOUR)
    for crops in (batch.global_crops, batch.local_crops):
        assert (crops.round() == torch.tensor(values.tolist())[:, None, None]).all()


def test_8_and_16_bit_twins_give_the_same_crops_in_one_batch(tmp_path):
    Image.new("L", (20, 20), 100).save(tmp_path / "8.png")
    Image.fromarray(np.full((20, 20), 100 * 257, np.uint16)).save(tmp_path / "16.png")
    crops = first_batch(tmp_path, *NO_COLOUR).global_crops
    torch.testing.assert_close(crops, crops[:1].expand_as(crops), atol=1e-5, rtol=0)


def test_floats_of_any_range_are_not_clipped(refusal, tmp_path, capsys):
    (data := tmp_path / "decibels").mkdir()
    np.save(data / "tile.npy", np.random.default_rng(0).normal(-20, 3, (16, 16)))
    assert "`dinotrain stats`" in refusal("run", f"data.path={data}")
    crops = first_batch(data, *stats(data, capsys)).global_crops
    assert 0.3 < crops.std((1, 2, 3)).mean() < 1.3 and crops.abs().max() < 10


def test_unreadable_images_are_replaced_alike_counted_and_listed(train, overrides_for, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "red/0.jpg").write_text("no image")
    Image.new("L", (200, 200)).save(data / "blue/0.jpg")
    settings = f"data.path={data}", "data.max_pixels=10000"
    train("one", *settings, "run.stop_at=4")
    one = train("one", *settings, "data.workers=2")
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *settings))
    assert np.allclose(losses(one), losses(tmp_path / "two"), atol=1e-4)
    for run in (one, tmp_path / "two"):
        large, broken = sorted(record["problem"] for record in records(run / "unreadable.jsonl"))
        assert "blue/0.jpg: its 200 × 200 pixels" in large and "red/0.jpg: not an image" in broken
        assert sum(record["unreadable"] for record in records(run / "metrics.jsonl")) == 4  # in two passes
        assert "red/0.jpg" in (run / "train.log").read_text()


def test_too_many_unreadable_images_stop_the_run_with_examples(refusal, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for path in data.glob("[rg]*/*"):
        path.write_text("no image")
    line = refusal("run", f"data.path={data}")
    assert "over data.max_unreadable=0.1" in line and ".jpg: not an image" in line
    shutil.rmtree(data / "blue")
    assert "in a row could not be read" in refusal("other", f"data.path={data}", "data.workers=1")


def test_the_picture_of_a_batch_shows_what_the_model_gets(photos, tmp_path):
    overrides = toy_overrides("dinov3_vits16", f"data.path={photos}", f"out={tmp_path / 'batch.png'}", "images=4")
    assert main(["visualize", *overrides]) == 0
    sheet, batch, side = np.asarray(Image.open(tmp_path / "batch.png")), first_batch(photos), 96
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    for crop, hidden in enumerate(batch.masks.mask):
        view, image = divmod(crop, 4)
        top, lefts = HEADER + image * (side + GAP), (GAP + column * (side + GAP) for column in (view, 2 + view))
        plain, masked = (sheet[top : top + side : 6, left : left + side : 6] for left in lefts)
        assert np.abs(plain - 255 * (batch.global_crops[crop].permute(1, 2, 0).numpy() * std + mean)).max() < 1
        assert (masked[::4, ::4] == 128).all(2).ravel().tolist() == hidden.tolist()
