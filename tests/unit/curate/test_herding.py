import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import euclidean_distances

from dinotrain.curate.herding import kernel_herding


def taken(points, tops, size, seed=0):
    return kernel_herding(torch.tensor(points), torch.tensor(np.array(tops)), size, np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(3))
def test_each_image_is_the_least_like_those_before(seed):
    rng = np.random.default_rng(seed)
    points, tops = rng.normal(size=(80, 5)), rng.integers(4, size=(3, 80))
    distances = euclidean_distances(points, squared=True)
    kernel, shared = np.exp(-4 * distances / distances.mean()), (tops[:, None] == tops[..., None]).mean(0)
    likeness = kernel / kernel.mean() + shared / shared.mean()
    wanted = taken(points, tops, 1, seed).tolist()
    while len(wanted) < 30:
        wanted.append(min(set(range(80)) - set(wanted), key=lambda one: likeness[one, wanted].sum()))
    assert taken(points, tops, 30, seed).tolist() == sorted(wanted)
    assert taken(1000 * points + 5, tops, 30, seed).tolist() == sorted(wanted)


def test_identical_images_are_taken_evenly_from_the_clusters_and_by_chance_within_them():
    tops = np.repeat([0, 1, 3], [80, 17, 3])
    one, other = (taken(np.ones((100, 4)), [tops], 23, seed) for seed in (0, 1))
    assert np.bincount(tops[one]).tolist() == np.bincount(tops[other]).tolist() == [10, 10, 0, 3]
    assert set(one) != set(other)


def test_no_image_is_taken_with_its_copy_while_others_are_left():
    points = np.eye(20).repeat([41] + [1] * 19, axis=0)
    assert len(np.unique(points[taken(points, [[0] * 60], 20)], axis=0)) == 20
