import shutil

import pytest
import torch

from dinotrain import UserError
from dinotrain.data.loader import Workers
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.eval.knn import knn_predict
from dinotrain.eval.online_sets import build_knn
from dinotrain.inference.views import Viewing
from tests.support.toy import toy_config


def monitor_for(data, *overrides):
    return build_knn(
        toy_config("dinov3_vits16", f"data.path={data}", "eval.k=3", *overrides), open_source(str(data), "data.path")
    )


def score_by_mean_colour(monitor):
    viewing = Viewing.of_run(monitor.config)
    embedded = monitor.embed(lambda images: images.mean((2, 3)), viewing, World(), torch.device("cpu"), Workers())
    return monitor.accuracy(*embedded)


def test_one_close_neighbour_outvotes_two_far_ones():
    bank, labels = torch.tensor([[1.0, 0], [1, 0.6], [1, 0.6], [1, 0.1], [1, 0.1]]), torch.tensor([0, 1, 1, 2, 2])
    assert knn_predict(bank[:3], labels[:3], bank[:1], k=20).tolist() == [0]
    assert [knn_predict(bank, labels, bank[:1], k).item() for k in (1, 3)] == [0, 2]


def test_classes_are_matched_by_name(photos, tmp_path):
    shutil.copytree(photos / "red", tmp_path / "red")
    (tmp_path / "red/broken.jpg").touch()
    assert score_by_mean_colour(monitor_for(photos, f"eval.val={tmp_path}")) == 100
    shutil.copytree(photos / "blue", tmp_path / "azure")
    assert score_by_mean_colour(monitor_for(photos, f"eval.val={tmp_path}")) == 50


def test_held_out_images_do_not_vote(photos):
    monitor = monitor_for(photos, "eval.holdout=0.25")
    assert len(monitor.queries.indices) == 6
    assert sorted([*monitor.bank.indices, *monitor.queries.indices]) == list(range(24))
    assert score_by_mean_colour(monitor) == 100


def test_unlabelled_images_are_not_scored_unless_the_user_insists(photos):
    assert monitor_for(photos) is None
    assert monitor_for(photos / "red", "eval.holdout=0.2") is None
    with pytest.raises(UserError, match=r"give eval\.train"):
        monitor_for(photos / "red", f"eval.val={photos}")
    with pytest.raises(UserError, match="none of the voters' class folders"):
        monitor_for(photos, f"eval.val={photos / 'red'}")
