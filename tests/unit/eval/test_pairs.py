"""Which file is the image and which is its mask."""

import re

import numpy as np
import pytest
from PIL import Image

import dinotrain
from dinotrain import UserError
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.path_lists import PathList
from dinotrain.eval.datasets.pairs import find_pairs
from dinotrain.eval.online_sets import build_evaluation
from tests.support.toy import toy_config


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def paired(root, suffix=None, listed=None):
    if listed:
        with PathList.of([root / name for name in listed.split()], "train").holding() as name:
            pairs = find_pairs(name, "segmentation", "train", suffix)
    else:
        pairs = find_pairs(str(root), "segmentation", "train", suffix)
    return " ".join(f"{pair.image.relative_to(root)}:{pair.target.relative_to(root)}" for pair in pairs)


def draw_cells(folder, image_type=".bmp", mask_type=".png", is_soft=False):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(6):
        mask = np.zeros((32, 32), np.uint8)
        mask[8 + number : 24] = 1
        if is_soft:
            mask = rng.integers(0, 255, (32, 32), np.uint8)
        Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(folder / f"{number:03}{image_type}")
        Image.fromarray(mask).save(folder / f"{number:03}{mask_type}")
    return folder


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        ("1.bmp 1.png", ".png", "1.bmp:1.png"),
        ("1.bmp 1.png", "png", "1.bmp:1.png"),
        ("1.bmp 1.png 2.bmp 2.PNG", ".PNG", "1.bmp:1.png 2.bmp:2.PNG"),
        ("1.bmp 1.png", "bmp", "1.png:1.bmp"),
        ("a/1.png a/1_gt.png", "_gt.png", "a/1.png:a/1_gt.png"),
        ("1.jpg 1_depth.png 1_mask.png", "_mask.png", "1.jpg:1_mask.png"),
        ("images/1.png masks/1_ids.png masks/1_colour.png", "_ids.png", "images/1.png:masks/1_ids.png"),
        ("images/1.jpg images/1.psd masks/1.png", None, "images/1.jpg:masks/1.png"),
    ],
)
def test_the_suffix_says_which_file_is_the_mask(tmp_path, files, suffix, expected):
    touch(tmp_path, files)
    assert paired(tmp_path, suffix) == expected


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        ("1.bmp 1.png", None, "mask_suffix=.bmp or mask_suffix=.png"),
        ("1.jpg 1.png 2.bmp 2.png", None, "mask_suffix=.bmp or mask_suffix=.png"),
        ("1.jpg 1.png 1.tif", None, "mask_suffix=.png or mask_suffix=.tif"),
        ("1.jpg 1_depth.png 1_mask.png", None, "mask_suffix=_depth.png or mask_suffix=_mask.png"),
        ("1.png 1_gt.png", None, "give mask_suffix="),
        ("images/1.jpg images/1.png masks/1.png", None, "could be the image"),
        ("1.bmp 1.png", ".tif", "matches none"),
        ("images/1.jpg masks/1.png", ".tif", "matches none"),
        ("1.png 1_gt.png", ".png", "matches every file"),
        ("1.bmp 1.png 2.bmp", ".png", "have no target"),
        ("1.png 1_gt.png", "_gt", "with its type"),
        ("1.bmp 1.png", "", "with its type"),
    ],
)
def test_a_pairing_in_doubt_is_refused(tmp_path, files, suffix, message):
    touch(tmp_path, files)
    with pytest.raises(UserError, match=re.escape(message)):
        paired(tmp_path, suffix)


def test_a_list_names_the_images_and_perhaps_their_masks(tmp_path):
    touch(tmp_path, "images/1.png images/2.png images/3.png masks/1.png masks/2.png a/1.bmp a/1.png a/2.bmp a/2.png")
    expected = "images/2.png:masks/2.png images/1.png:masks/1.png"
    assert paired(tmp_path, listed="images/2.png images/1.png") == expected
    assert paired(tmp_path, listed="masks/1.png images/2.png images/1.png masks/2.png") == expected
    assert paired(tmp_path, ".png", "a/2.bmp a/1.png a/1.bmp") == "a/2.bmp:a/2.png a/1.bmp:a/1.png"
    refusals = {"images/3.png": "no target", "images/1.png masks/2.png": "neither", "a/1.bmp": "mask_suffix="}
    for listed, message in refusals.items():
        with pytest.raises(UserError, match=message):
            paired(tmp_path, listed=listed)


def test_a_folder_and_its_list_get_the_same_score(model, tmp_path):
    cells = draw_cells(tmp_path / "cells")
    settings = {"task": "segmentation", "model": model, "holdout": 0.34, "steps": 2, "image_size": 32}
    of_folder = dinotrain.evaluate(**settings, train=cells, mask_suffix=".png", out=tmp_path / "a")
    of_list = dinotrain.evaluate(**settings, train=sorted(cells.glob("*.bmp")), mask_suffix="png", out=tmp_path / "b")
    assert of_folder["mIoU"] == of_list["mIoU"]
    assert of_folder["identity"] == of_list["identity"]


def test_a_run_takes_the_suffix_too(photos, tmp_path):
    cells = draw_cells(tmp_path / "cells")
    data = open_source(str(photos), "data.path")
    config = toy_config("dinov3_vits16", f"eval.dense={cells}")
    with pytest.raises(UserError, match=r"eval\.mask_suffix=\.png"):
        build_evaluation(config, data)
    assert "no dense score" in build_evaluation(config, data, resumes=True).notices[0]
    config.eval.mask_suffix = ".png"
    assert build_evaluation(config, data).dense.classes == [0, 1]


def test_masks_beside_their_images_are_never_taken_for_images(tmp_path):
    source = open_source(str(draw_cells(tmp_path / "cells")), "data.path")
    assert {source.key(index)[-4:] for index in range(len(source))} == {".bmp"}
    assert "leaves out 6 masks" in source.notices[0]
    for name, types, is_soft in [("reversed", (".png", ".bmp"), False), ("soft", (".bmp", ".png"), True)]:
        folder = draw_cells(tmp_path / name, *types, is_soft)
        pattern = f"{folder}/*{types[0]}"
        with pytest.raises(UserError, match=re.escape(f"a pattern like '{pattern}'")):
            open_source(str(folder), "data.path")
        assert len(open_source(pattern, "data.path")) == 6
