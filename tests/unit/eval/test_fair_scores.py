"""Scores that would mislead are refused: a val within train, many unreadable images, two sizes, a dropped class."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dinotrain
from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sources.opening import open_source
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.masks import MaskValues
from dinotrain.eval.online_sets import build_evaluation
from dinotrain.eval.probes.linear import choose_probes
from dinotrain.eval.probes.online_segmentation import OnlineSegmentation
from dinotrain.report.comparison_table import as_lines
from tests.support import field_files as files
from tests.support import grouped_sources as sources
from tests.support.run_outputs import records
from tests.support.shapes import draw_shapes
from tests.support.toy import toy_config


@pytest.fixture(scope="module")
def model(tmp_path_factory, photos):
    return sources.toy_model(tmp_path_factory.mktemp("model"), photos)


@pytest.fixture
def score(model, tmp_path_factory):
    def run(*overrides, **settings):
        return dinotrain.evaluate(*overrides, model=model, out=tmp_path_factory.mktemp("out"), **settings)

    return run


def write_noise(root, seed, each=12):
    for name in "abcdefghijkl":
        (root / name).mkdir(parents=True)
    for number, pixels in enumerate(files.noise((12 * each, 8, 8, 3), seed=seed)):
        (root / "abcdefghijkl"[number // each] / f"{number % each}.png").write_bytes(files.png(pixels))
    return root


@pytest.fixture
def two_sets(tmp_path):
    return {"train": write_noise(tmp_path / "train", 0, 4), "val": write_noise(tmp_path / "val", 1, 4)}


@pytest.mark.parametrize("link", [shutil.copyfile, lambda file, to: to.symlink_to(file)])
def test_one_shared_image_is_refused_or_not_learnt_from(score, two_sets, link):
    link(two_sets["train"] / "a/0.png", two_sets["val"] / "a/other.png")
    for task in ("knn", "retrieval", "linear", "logistic"):
        with pytest.raises(UserError, match=r"share images.*a/0\.png and .*a/other\.png.*overlap=drop"):
            score(task=task, **two_sets)
    found = score(overlap="drop", bootstrap=0, **two_sets)["data"]
    assert (found["train_images"], found["val_images"]) == (47, 49)


def test_images_are_recognised_in_another_kind_of_source(score, tmp_path):
    (train,) = sources.folder(tmp_path)
    for other in (sources.shards(tmp_path), sources.parquet(tmp_path, sources.COPIES)):
        with pytest.raises(UserError, match="share images"):
            score(train, other[0].replace("train=", "val="))


def test_two_shards_of_a_pack_and_two_selections_of_a_volume_share_groups(score, tmp_path):
    pack = sources.write_pack(tmp_path)
    shards = {"train": pack / "shard-000000.tar", "val": pack / "shard-000001.tar"}
    with pytest.raises(UserError, match=r"share groups.*data\.group=image"):
        score(task="retrieval", **shards)
    assert score("data.group=image", bootstrap=0, **shards)["scored"] == 16
    sources.nifti(tmp_path)
    for first in (0, 1):
        sources.selection(tmp_path / str(first), tmp_path / "files", range(first, 96, 2))
    with pytest.raises(UserError, match="share files"):
        score(train=tmp_path / "0/selection", val=tmp_path / "1/selection")


def test_equal_names_and_black_planes_are_no_overlap_and_a_copied_volume_is(score, tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        (tmp_path / name).mkdir(parents=True)
        volume = files.noise((8, 8, 4), np.int16, seed)
        volume[..., 0] = 0
        files.write_nifti(tmp_path / name / "head.nii", volume)
    for name in ("train", "val"):
        assert main(["pack", f"data.path={tmp_path / name}", f"out={tmp_path / name}_pack", "workers=1"]) == 0
    for end in ("", "_pack"):
        assert score(train=f"{tmp_path}/train{end}", val=f"{tmp_path}/val{end}", bootstrap=0)["groups_scored"] == 2
    shutil.copyfile(tmp_path / "train/a/head.nii", tmp_path / "val/a/copy.nii")
    with pytest.raises(UserError, match="share images"):
        score(train=tmp_path / "train", val=tmp_path / "val")


def test_files_that_differ_in_one_byte_are_no_copies(tmp_path):
    pixels = files.noise((100, 100, 3))
    for name in ("a/0.bmp", "a/1.bmp", "b/0.bmp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pixels[0, 0, 0] = name.startswith("b")
        Image.fromarray(pixels).save(tmp_path / name)
    images = LabelledImages.some_of(open_source(str(tmp_path), "train")).in_stored_order()
    assert images.with_detected_groups(SourceConfig()).group_codes().tolist() == [0, 0, 2]


def test_a_query_does_not_retrieve_its_own_group_or_copies(score, tmp_path):
    volumes = sources.nifti(tmp_path)
    assert score(*volumes, "data.group=image", task="retrieval")["recall"]["1"] == 100
    for overrides in (volumes, sources.folder(tmp_path)):
        assert score(*overrides, task="retrieval")["recall"]["1"] < 60


def test_the_linear_probe_is_not_chosen_on_the_images_that_it_is_scored_on():
    rng = np.random.default_rng(0)
    groups, fair, best = np.arange(60) // 3, [], []
    for _ in range(100):
        is_right = (rng.random((20, 52)) < 0.5)[groups]
        fair.append(is_right[np.arange(60), choose_probes(is_right, groups)].mean())
        best.append(is_right.mean(0).max())
    assert np.mean(best) > 0.7 and np.mean(fair) == pytest.approx(0.5, abs=0.05)
    is_right[:, 7] = True
    assert (choose_probes(is_right, groups) == 7).all()


@pytest.mark.parametrize("side", ["train", "val"])
@pytest.mark.parametrize(
    ("broken", "message"), [("*/0.png", "12 of the 48 images of"), ("b/*", "4 images of one class")]
)
def test_many_unreadable_images_or_a_whole_class_give_no_score(model, two_sets, tmp_path, side, broken, message):
    for path in two_sets[side].glob(broken):
        path.write_text("not an image")
    for overrides in (["task=knn"], ["task=logistic"], ["task=linear", "steps=1", "step_batch=48"]):
        with pytest.raises(UserError, match=f"{message}.* {side} could not be read.*One of the errors: .*png: "):
            dinotrain.evaluate(*overrides, model=model, out=tmp_path / "out", **two_sets)
    assert not (tmp_path / "out/results.json").exists()


def test_a_users_dataset_cannot_hide_an_unreadable_class(score, tmp_path):
    overrides = sources.dataset(tmp_path)
    plugin = tmp_path / "plugin.py"
    failing = "        if self.arrays['label'][index] == 2:\n            raise dinotrain.UnreadableImage('torn')\n"
    plugin.write_text(plugin.read_text().replace("        metadata = {", f"{failing}        metadata = {{"))
    with pytest.raises(UserError, match="24 of the 96 images of train could not be read"):
        score(*overrides, holdout=0.5)


def test_a_run_reports_no_knn_without_a_class(train, two_sets):
    for path in two_sets["val"].glob("b/*"):
        path.write_text("not an image")
    run = train("run", f"eval.train={two_sets['train']}", f"eval.val={two_sets['val']}", "run.steps=1")
    assert ["knn" in record for record in records(run / "eval.jsonl")] == [False, False]
    assert "no k-NN: 4 of the 4 images of one class" in (run / "train.log").read_text()


def test_a_new_run_refuses_an_overlap_and_one_that_resumes_omits_it(photos, tmp_path):
    shutil.copytree(photos / "red", tmp_path / "red")

    def evaluation(val, *overrides, resumes=False):
        config = toy_config("dinov3_vits16", f"data.path={photos}", f"eval.val={val}", *overrides)
        return build_evaluation(config, open_source(str(photos), "data.path"), resumes)

    with pytest.raises(UserError, match=r"data\.path and eval\.val share images.*eval\.overlap=drop"):
        evaluation(tmp_path)
    assert len(evaluation(tmp_path, "eval.overlap=drop").knn.bank) == 16
    resumed = evaluation(tmp_path, resumes=True)
    assert len(resumed.knn.bank) == 16 and "earlier scores were too high" in resumed.notices[0]
    assert evaluation(photos, resumes=True).knn is None


def test_dense_tasks_keep_copies_on_one_side(score, tmp_path):
    shapes = draw_shapes(tmp_path / "shapes", 8, 16)
    with pytest.raises(UserError, match="share images"):
        score(task="depth", train=shapes, val=shutil.copytree(shapes, tmp_path / "copy"))
    for path in list(shapes.glob("*/*.png")):
        shutil.copyfile(path, path.with_stem(f"{path.stem}b"))
    probe = OnlineSegmentation.of(str(shapes), toy_config("dinov3_vits16"))
    fitted, scored = ({pair.image.stem[0] for pair in side} for side in (probe.train, probe.val))
    assert (len(fitted), len(scored)) == (6, 2)
    found = score(task="segmentation", train=shapes, holdout=0.2, steps=1, step_batch=2, image_size=16)
    assert (found["scored"], found["ignored"]) == (2, [])  # 3 of 16 would part a pair


def mask_classes(*masks, path="set/masks/1.png", ignore=None):
    return MaskValues.total(MaskValues.of(np.array(mask)) for mask in masks).classes(ignore, Path(path), "ignore")


def test_a_mask_value_is_ignored_only_where_it_can_be_no_class():
    numbered = [0, 0, 0, 1, 1, 1, 2, 2, 2, 255]
    assert mask_classes(numbered) == [0, 1, 2]
    assert mask_classes([0, 255]) == [0, 255]
    assert mask_classes(numbered, path="ADEChallengeData2016/annotations/training/1.png") == [1, 2]
    assert mask_classes([0, 128, 255], ignore=[]) == [0, 128, 255]
    grey_levels, wide, many, binary = [[0] * 20 + [128, 255]], [[0, 1, 2, 255]], [range(300)], [[0] * 9 + [1], [0, 255]]
    for masks in (grey_levels, wide, many, binary):
        with pytest.raises(UserError, match=r"255 covers .* ignore=\[\] if it is a class"):
            mask_classes(*masks)
    with pytest.raises(UserError, match=r"the value 0 covers 30\.0%"):
        mask_classes(numbered, path="roads/annotations/training/1.png")


def test_a_comparison_has_one_size_that_all_models_can_take(score, photos, tmp_path):
    other = sources.toy_model(
        tmp_path / "other", photos, "model.patch_size=6", "crops.global_size=36", "crops.local_size=12"
    )
    settings = {"train": photos, "holdout": 0.3, "bootstrap": 0}
    table = score(f"compare={other}", **settings)
    assert [row["image_size"] for row in table["models"]] == [24, 24]
    assert all("24 px" in line for line in as_lines(table)[1:])
    assert [row["image_size"] for row in score(f"compare={other}", own_sizes=True, **settings)["models"]] == [16, 36]
    with pytest.raises(UserError, match="own_sizes has no effect"):
        score(own_sizes=True, **settings)
