"""The paired comparison of two models, against scikit-learn and against formulas."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import dinotrain
from dinotrain import UserError
from dinotrain.data.sources.opening import open_source
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.verdict.paired import compare_scores
from dinotrain.eval.verdict.scores import Embedded, ImageScores, score_images
from tests.support.adapted import draw_tints, edited_copy

PARTS = ("knn", "logistic", "few_shot")


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    return draw_tints(tmp_path_factory.mktemp("tints"), 80)


@pytest.fixture(scope="module")
def images(tints):
    return LabelledImages.some_of(open_source(str(tints), "data.path")).in_stored_order()


def blobs(images, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centres = 0.4 * torch.randn(3, 24, generator=generator)
    return centres[images.labels] + torch.randn(len(images), 24, generator=generator)


def scores_of(images, features, bank=slice(0, None, 2)):
    embedded = Embedded(images, features)
    return score_images(embedded.select(bank), embedded.select(slice(1, None, 2)), 16, torch.device("cpu"))


def made_up(right, groups=None, seed=0, **parts):
    correct = {name: np.asarray(parts.get(name, right), float).tolist() for name in PARTS}
    groups = np.arange(len(right)) if groups is None else groups
    return ImageScores("same", 16, 100, groups.tolist(), correct, np.random.default_rng(seed).random(9).tolist())


def test_knn_and_the_probe_are_those_of_scikit_learn(images):
    features = blobs(images) * torch.linspace(0.1, 9, 24) + 5
    correct = scores_of(images, features).correct
    scaled = StandardScaler().fit(features[::2]).transform(features)
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    for name, classifier in {"knn": knn, "logistic": LogisticRegression(C=0.03, tol=1e-8)}.items():
        is_right = classifier.fit(scaled[::2], images.labels[::2]).predict(scaled[1::2]) == images.labels[1::2]
        assert correct[name] == is_right.tolist() and 0.6 < is_right.mean() < 0.99


def test_with_five_images_in_each_class_every_draw_is_the_nearest_class_mean(images):
    features = blobs(images)
    bank = np.concatenate([np.flatnonzero(images.labels == label)[:10:2] for label in range(3)])
    scaled = StandardScaler().fit(features[bank]).transform(features)
    unit = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
    means = unit[bank].reshape(3, 5, -1).mean(1)
    predicted = (unit[1::2] @ means.T / np.linalg.norm(means, axis=1)).argmax(1)
    assert scores_of(images, features, bank).correct["few_shot"] == (predicted == images.labels[1::2]).tolist()


@pytest.mark.parametrize("scale", [torch.tensor(7.0), torch.logspace(-2, 2, 24)], ids=["scalar", "each dimension"])
def test_shift_and_scale_change_no_result(images, scale):
    features = blobs(images)
    before = scores_of(images, features)
    after = scores_of(images, (features + 10 * torch.randn(24)) * scale)
    assert after.correct == before.correct
    assert compare_scores(before, after).answer == "cannot tell"


def test_rounding_gives_no_verdict_and_a_diverged_model_is_worse(images):
    for seed in range(3):
        features = blobs(images, seed) + 3
        verdict = compare_scores(scores_of(images, features), scores_of(images, features.bfloat16().float()))
        assert verdict.answer == "cannot tell" and "nearly the same" in verdict.headline()
    assert compare_scores(scores_of(images, features), scores_of(images, features * torch.nan)).answer == "worse"


def test_the_interval_is_paired_and_groups_widen_it():
    right = np.repeat(np.arange(40) % 2, 25)
    improved = right.copy()
    improved[:100] = 1  # two of the 40 groups become right
    alone = compare_scores(made_up(right), made_up(improved, seed=1))
    error = 100 * np.std(improved - right) / np.sqrt(1000)
    assert alone.answer == "better"
    assert alone.score.interval == pytest.approx([5 - 1.96 * error, 5 + 1.96 * error], abs=0.25)
    assert compare_scores(made_up(improved), made_up(right, seed=1)).answer == "worse"

    groups = np.arange(1000) // 25
    grouped = compare_scores(made_up(right, groups), made_up(improved, groups, seed=1))
    assert grouped.answer == "cannot tell" and np.ptp(grouped.score.interval) > 4 * np.ptp(alone.score.interval)
    assert "1,000 images in 40 groups" in grouped.describe()


def test_too_few_groups_a_tiny_gain_and_other_images_give_no_verdict():
    groups = np.arange(90) // 10
    few = compare_scores(made_up(np.zeros(90), groups), made_up(np.ones(90), groups, seed=1))
    assert few.headline() == "cannot tell, because it takes at least 10 independent images or groups"
    tiny = compare_scores(made_up(np.full(900, 0.5)), made_up(np.full(900, 0.501), seed=1))
    assert tiny.headline() == "cannot tell, because the difference is below 0.5 points"
    one_image = compare_scores(made_up(np.full(40, 0.5)), made_up(np.full(40, 0.525), seed=1))
    assert one_image.headline() == "cannot tell, because the difference is below 5.0 points"
    assert compare_scores(made_up(np.ones(90)), replace(made_up(np.ones(90)), identity="other")) is None


def test_a_gain_does_not_hide_a_fall_of_the_probe():
    half = np.arange(200) % 2
    after = made_up(np.ones(200), seed=1, logistic=half * (np.arange(200) > 40))
    assert compare_scores(made_up(half), after).headline() == "better, but worse in logistic probe"


def test_nearly_the_same_features_hide_no_clear_difference():
    right = np.ones(3000)
    fallen = np.arange(3000) >= 60  # by 2 points
    assert compare_scores(made_up(right), made_up(fallen)).answer == "worse"
    assert compare_scores(made_up(fallen), made_up(right)).answer == "better"
    fallen_probe = made_up(right, logistic=np.arange(3000) >= 200)
    assert compare_scores(made_up(right), fallen_probe).differences["logistic"].answer == "worse"

    close_calls = np.arange(200) >= 5
    assert compare_scores(made_up(right[:200]), made_up(close_calls, seed=1)).answer == "worse"
    assert "nearly the same" in compare_scores(made_up(right[:200]), made_up(close_calls)).headline()


def test_eval_tells_a_damaged_copy_from_a_shifted_and_scaled_one(model, tints, tmp_path, capsys):
    def shift_and_scale(tensors):
        tensors["layernorm.weight"] *= torch.logspace(-1, 1, 32)
        tensors["layernorm.bias"] += 5 * torch.randn(32)

    def damage(tensors):
        kernel = tensors["embeddings.patch_embeddings.projection.weight"]
        kernel -= kernel.mean((2, 3), keepdim=True)

    copies = [edited_copy(model, tmp_path / edit.__name__, edit) for edit in (shift_and_scale, damage)]
    settings = {"model": model, "compare": copies, "train": tints, "holdout": 0.4, "image_size": 16, "k": [20]}
    first, shifted, damaged = dinotrain.evaluate(**settings, out=tmp_path / "out")["models"]
    assert shifted["scores"]["top1"] != first["scores"]["top1"]  # Raw k-NN does move.
    assert [row["verdict"]["answer"] for row in (shifted, damaged)] == ["cannot tell", "worse"]
    assert f"{copies[1]}: verdict against {model} at 16 px: worse." in capsys.readouterr().out

    dinotrain.evaluate(**settings, verdict=False, out=tmp_path / "out")
    assert "verdict" not in json.loads((tmp_path / "out/comparison.json").read_text())["models"][1]
    with pytest.raises(UserError, match="verdict has no effect on task=retrieval"):
        dinotrain.evaluate(**settings, task="retrieval", verdict=False, out=tmp_path / "other")
