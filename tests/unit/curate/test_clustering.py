"""Clustering, search and balanced sampling, on made-up vectors."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans

from dinotrain import UserError
from dinotrain.config.schema.curation import DINOV3_LEVELS, BalanceConfig, RetrievalConfig, SearchConfig
from dinotrain.curate import kmeans as kmeans_module
from dinotrain.curate import search, work
from dinotrain.curate.balance import balance, build_levels, level_sizes, sample
from dinotrain.curate.cells import partition
from dinotrain.curate.clusters import share_out
from dinotrain.curate.duplicates import connected_components
from dinotrain.curate.kmeans import kmeans, nearest_centroids, resampled_kmeans
from dinotrain.curate.retrieve import retrieve
from dinotrain.curate.vectors import Vectors, as_rows


@pytest.fixture
def folder(tmp_path):
    return work.Work(tmp_path, 0, torch.device("cpu"))


def vectors_of(points, each=700):
    rows = as_rows(np.arange(len(points)), points)
    return Vectors(-(-len(rows) // each), lambda part: rows[part * each :][:each], len(rows))


def blobs(sizes, spread=0.02, seed=0):
    labels, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(seed)
    labels = rng.permutation(labels)
    return np.eye(16)[labels] + spread * rng.normal(size=(len(labels), 16)), labels


@pytest.mark.parametrize("spread", [0.1, 1])
def test_kmeans_inertia_is_scikit_learns(spread):
    points = torch.from_numpy(blobs([200] * 16, spread)[0])
    inertia = nearest_centroids(points, kmeans(points, 40, np.random.default_rng(0)))[1].sum()
    assert inertia == pytest.approx(KMeans(40, n_init=1, random_state=0).fit(points).inertia_, rel=0.02)


def test_kmeans_is_lloyds_but_skips_the_centroids_that_have_not_moved(monkeypatch):
    points, compared = torch.from_numpy(blobs([100] * 16, 0.2)[0]), []
    start = kmeans(points, 100, np.random.default_rng(0), iterations=0)
    wanted = KMeans(100, init=start.numpy(), n_init=1, tol=0).fit(points)

    def counted(some, centroids):
        compared.append(len(some) * len(centroids))
        return nearest_centroids(some, centroids)

    monkeypatch.setattr(kmeans_module, "nearest_centroids", counted)
    found = kmeans(points, 100, np.random.default_rng(0))
    assert np.allclose(found, wanted.cluster_centers_, rtol=0, atol=1e-12)
    assert sum(compared) < 0.7 * wanted.n_iter_ * len(points) * 100


def test_resampling_computes_the_distances_among_its_points_once(monkeypatch):
    # Whole numbers, so that no rounding decides a tie between two seeds.
    points, calls = torch.from_numpy(blobs([80] * 16, 0.2)[0] * 100).round(), []
    distances_among = kmeans_module.distances_among
    monkeypatch.setattr(kmeans_module, "distances_among", lambda some: calls.append(len(some)) or distances_among(some))
    found = resampled_kmeans(points, 128, 5, np.random.default_rng(0))
    assert calls == [1280]
    monkeypatch.setattr(kmeans_module, "_TABULATED", range(0))
    assert torch.equal(found, resampled_kmeans(points, 128, 5, np.random.default_rng(0)))


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_as_equal_as_the_sizes_allow_and_components_are_whole(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 30, 8) ** 2 // 10
    quotas = share_out(budget := int(rng.integers(sizes.sum() + 1)), sizes, rng)
    assert quotas.sum() == budget and (quotas <= sizes).all() and (quotas[quotas < sizes] >= quotas.max() - 1).all()
    chains = np.split(rng.permutation(60), [1, 20, 45])
    edges = rng.permutation([pair for chain in chains for pair in itertools.pairwise(chain)])
    assert all((connected_components(60, edges)[chain] == chain.min()).all() for chain in chains)


def test_cells_hold_every_vector_once_even_if_most_are_the_same(folder):
    cells = partition(folder, vectors_of(np.concatenate([blobs([300] * 3)[0], np.ones((900, 16))])), 50)
    ids = [cells.read(cell)["id"] for cell in range(len(cells))]
    assert max(map(len, ids)) <= 50 and sorted(np.concatenate(ids)) == list(range(1800))


@pytest.mark.parametrize(
    ("settings", "seeds"),
    [(BalanceConfig(), 5), (BalanceConfig([2000, 400, 100, 25, 6], split_size=128, resamplings=3), 1)],
    ids=["default", "five-levels-split"],
)
def test_clusters_of_100_to_1_are_sampled_near_evenly(tmp_path_factory, settings, seeds):
    points, labels = blobs([6000, 1500, 400, 150, 60, 60])
    entropies = []
    for seed in range(seeds):  # another CPU's rounding acts as another seed, so one draw proves little
        folder = work.Work(tmp_path_factory.mktemp("work"), seed, torch.device("cpu"))
        levels = build_levels(folder, vectors_of(points), settings)
        ids = sample(folder, levels, 300).ids
        assert len(set(ids)) == 300
        shares = np.bincount(labels[ids]) / 300
        entropies.append(-(shares * np.log(shares)).sum() / np.log(6))
    assert np.mean(entropies) > 0.95, entropies
    if settings.levels:
        assert [level.size for level in levels] == settings.levels
        assert [max(map(len, level.centroids)) < level.size / 2 for level in levels[:2]] == [True, True]


def test_default_levels_at_the_papers_scale_and_its_preset():
    assert level_sizes(BalanceConfig(), 17 * 10**9) == [200_000_000, 20_000_000, 2_000_000, 200_000, 20_000]
    assert level_sizes(BalanceConfig(preset="dinov3"), 17 * 10**9) == DINOV3_LEVELS
    with pytest.raises(UserError, match="no more than the 1,000 images"):
        level_sizes(BalanceConfig(preset="dinov3"), 1000)


def test_retrieval_equals_brute_force_and_the_graph_of_cells_nearly(folder, monkeypatch):
    pool, seeds = blobs([200] * 16, 0.2)[0], blobs([5] * 16, 0.2, seed=1)[0]
    wanted = np.unique(torch.cdist(torch.tensor(seeds), torch.tensor(pool)).argsort(1)[:, :4])

    def found(name, index):
        return retrieve(folder.within(name), vectors_of(pool), [vectors_of(seeds)], RetrievalConfig(), index, 999)[0][1]

    assert np.array_equal(found("exact", SearchConfig(1000)), wanted)
    monkeypatch.setattr(search, "_MAX_CELLS_COMPARED", 10)
    assert np.isin(wanted, found("graph", SearchConfig(50))).mean() > 0.9


def test_a_small_seed_set_takes_a_capped_number_from_its_clusters(folder):
    (pool, labels), settings = blobs([500] * 4), RetrievalConfig(clusters=4, per_cluster=30)
    ((way, ids),) = retrieve(
        folder, vectors_of(pool), [vectors_of(np.eye(16)[[1, 1, 3]])], settings, SearchConfig(), 9999
    )
    assert way == "clusters" and Counter(labels[ids]) == {1: 30, 3: 30}


def test_the_search_widens_until_it_has_the_recall(tmp_path):
    points, queries = (np.random.default_rng(seed).normal(size=(count, 16)) for seed, count in ((0, 6000), (1, 600)))
    pool, asked = (
        Vectors(1, lambda _, one=one: as_rows(np.arange(len(one)), one), len(one)) for one in (points, queries)
    )
    own, exact = (
        work.Work(tmp_path, 0, torch.device("cpu")),
        torch.cdist(*map(torch.tensor, (queries, points))).argmin(1),
    )
    cells, recalls = partition(own.within("index"), pool, 64), []
    for recall in (0.0, 0.95):
        parts = search.search(
            own.within(str(recall)),
            asked,
            cells,
            1,
            SearchConfig(64, 2, recall),
            lambda found: np.stack([found.queries, found.ids[:, 0]]),
        )
        places, found = np.concatenate(list(work.load_parts(parts)), axis=1)
        recalls.append((exact.numpy()[places] == found).mean())
    assert recalls[0] < 0.7 and 0.95 <= recalls[1] < 1


def test_several_hierarchies_leave_less_to_the_seed(tmp_path):
    rng = np.random.default_rng(0)
    topics = np.repeat(range(6), [500, 250, 120, 60, 40, 30])
    points = rng.normal(size=(6, 8))[topics] + 0.7 * rng.normal(size=(len(topics), 8))
    images, spreads = Vectors(1, lambda _: as_rows(np.arange(len(points)), points), len(points)), []
    for hierarchies in (1, 16):
        settings = BalanceConfig([60, 12, 4], resamplings=2, hierarchies=hierarchies, sampling="random")
        stages = [work.Work(tmp_path, seed, torch.device("cpu")) for seed in range(6)]
        chosen = [balance(one.stage("balance", settings), images, settings, 200).ids for one in stages]
        assert all(len(set(ids.tolist())) == 200 for ids in chosen)
        spreads.append(np.std([np.bincount(topics[ids], minlength=6) for ids in chosen], axis=0).mean())
    assert spreads[1] < 0.8 * spreads[0]


@pytest.mark.parametrize("size", [1, 70, 299, 300])
def test_a_small_pool_s_first_levels_vote_too(tmp_path, size):
    points, ids = np.random.default_rng(0).normal(size=(300, 4)), 3 * np.arange(300)
    images, stage = Vectors(1, lambda _: as_rows(ids, points), 300), work.Work(tmp_path, 0, torch.device("cpu"))
    settings = BalanceConfig([30, 4], resamplings=1, hierarchies=17, sampling="random")
    balanced = balance(stage, images, settings, size)
    assert len(balanced.ids) == len(set(balanced.ids) & set(ids)) == size

    votes = [set(np.load(path)[0]) for path in tmp_path.rglob(f"sample{size}.npy")]
    assert len(votes) == 3 and len(list(tmp_path.rglob("level2"))) == 17
    assert set.intersection(*votes) <= set(balanced.ids) <= set.union(*votes)
    assert size != 70 or all(10 < len(vote & set(balanced.ids)) < 60 for vote in votes)
    whole = balance(stage, images, settings, 300)
    assert np.array_equal(np.bincount(whole.tops, minlength=4), balanced.before)
    assert np.array_equal(whole.tops[balanced.ids // 3], balanced.tops)


@pytest.mark.parametrize(("levels", "size"), [([30, 4], 1), ([30, 4], 70), ([30, 8, 3], 299), ([5], 70)])
def test_a_spread_selection_names_its_images_and_their_clusters(folder, levels, size):
    points, labels = blobs([150, 100, 50])
    ids = np.random.default_rng(0).permutation(3 * np.arange(300))
    images = Vectors(2, lambda part: as_rows(ids, points)[part::2], 300)
    settings = BalanceConfig(levels, resamplings=1, hierarchies=9 if len(levels) > 1 else None)
    balanced, whole = (balance(folder, images, settings, one) for one in (size, 300))
    assert len(balanced.ids) == len(set(balanced.ids) & set(ids)) == size
    assert np.array_equal(np.bincount(whole.tops, minlength=levels[-1]), balanced.before)
    assert np.array_equal(whole.tops[balanced.ids // 3], balanced.tops)
    assert len(set(zip(whole.tops[ids // 3], labels, strict=True))) == levels[-1]  # no cluster spans two blobs
    if size == 70:
        assert np.bincount(labels[np.isin(ids, balanced.ids)]).min() >= 17


def test_a_split_first_level_is_built_once(tmp_path):
    points = np.random.default_rng(0).normal(size=(300, 4))
    images = Vectors(1, lambda _: as_rows(np.arange(300), points), 300)
    settings = BalanceConfig([30, 4], resamplings=1, split_size=100, hierarchies=17)
    assert len(balance(work.Work(tmp_path, 0, torch.device("cpu")), images, settings, 70).ids) == 70
    assert (len(list(tmp_path.rglob("level1"))), len(list(tmp_path.rglob("level2")))) == (1, 17)
