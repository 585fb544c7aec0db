"""A model that finds all images alike makes no copies of unrelated ones."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from dinotrain.cli.entry import main
from dinotrain.curate.pixel_check import SIDE, match
from tests.support.copies import KINDS, photographs


def thumbnail(image):
    return torch.from_numpy(np.array(image.resize((SIDE, SIDE)))).permute(2, 0, 1)[None].float()


def test_copies_match_and_strangers_do_not():
    first, *others = (photo.resize((150, 150)) for photo in photographs())
    copies = [change(first) for change in KINDS.values()] + [first.crop((12, 3, 147, 140)), first.convert("L")]
    candidates = torch.cat([thumbnail(image.convert("RGB")) for image in (*copies, *others)])
    found = match(thumbnail(first).expand_as(candidates), candidates, turns=True)
    assert found.overall[: len(copies)].min() > 0.96 and found.detail[: len(copies)].min() > 0.75
    assert found.detail[len(copies) :].max() < 0.3


def test_a_small_jpeg_or_a_captioned_copy_of_a_test_image_is_removed(model, tmp_path):
    pool, test, out = tmp_path / "pool", tmp_path / "test", tmp_path / "out"
    pool.mkdir()
    test.mkdir()
    tiles = [photo.crop((100, 100, 250, 250)) for photo in photographs()]
    for number, (tile, photo) in enumerate(zip(tiles, photographs(), strict=True)):
        tile.save(test / f"{number}.png")
        tile.resize((32, 32), Image.Resampling.BILINEAR).save(pool / f"small{number}.jpg")
        photo.crop((230, 0, 380, 150)).save(pool / f"other{number}.png")
    ImageDraw.Draw(tiles[0]).text((20, 110), "(c) stock", fill="white", font_size=15)
    tiles[0].save(pool / "captioned.png")
    arguments = ["curate", f"model={model}", f"data.path={pool}", f"exclude={test}", f"out={out}", "image_size=32"]
    assert main([*arguments, "duplicates.threshold=0.3", "workers=0"]) == 0
    assert sorted((out / "selected.txt").read_text().split()) == [f"other{number}.png" for number in range(7)]


@pytest.mark.parametrize("key", ["duplicates.check_pixels=false", "duplicates.layout_weight=0.1"])
def test_only_true_copies_go_from_the_pool(model, tmp_path, key):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((48, 48)) for _ in range(16)]
    images += [Image.new("RGB", (48, 48), colour) for colour in ("red", "blue", "grey")]
    pool, test, out = tmp_path / "pool", tmp_path / "test", tmp_path / "out"
    pool.mkdir()
    test.mkdir()
    for number, image in enumerate(images):
        image.save((test if number < 4 else pool) / f"{number}.png")
    images[0].rotate(90).save(pool / "leaked.png")
    images[5].resize((40, 40)).save(pool / "smaller.png")
    images[-1].save(test / "blank.bmp")
    arguments = ["curate", f"model={model}", f"data.path={pool}", f"exclude={test}", f"out={out}", "image_size=32"]
    arguments += ["duplicates.threshold=0.3", "workers=0"]  # as if the model told nothing apart
    assert main(arguments) == 0
    assert set((out / "removed.tsv").read_text().splitlines()) == {"leaked.png\t", "smaller.png\t5.png", "18.png\t"}
    assert not (out / "work").stat().st_mode & 0o077
    assert main([*arguments[:3], *arguments[4:], key]) == 0
    assert len((out / "removed.tsv").read_text().splitlines()) > 8
