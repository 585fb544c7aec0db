"""The search of stored vectors is exact or reaches its recall, and its index is built once."""

import shutil

import faiss
import numpy as np
import pytest
import torch

from benchmarks.speed.search import clustered, other_topics, unclustered
from dinotrain.curate import cells
from dinotrain.curate.vectors import at_unit_length
from dinotrain.inference.embeddings.finished import open_features
from dinotrain.similarity_search import index, searcher
from dinotrain.similarity_search.searcher import MIN_INDEXED_QUERIES, Searcher
from tests.support.stored_features import write_features

DIM = 16
VECTORS = clustered(np.random.default_rng(1), 10_000, DIM)
QUERIES = clustered(np.random.default_rng(2), MIN_INDEXED_QUERIES, DIM)


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """A small pool that gets an index of some fifty cells, as a large one does."""
    monkeypatch.setattr(searcher, "MIN_INDEXED_IMAGES", len(VECTORS))
    monkeypatch.setattr(index, "_CELL_SIZE", 400)
    return write_features(tmp_path / "pool", VECTORS, 3000)


def search(folder, queries=QUERIES, k=10, recall=0.95):
    engine = Searcher(open_features(str(folder), "pool"), k, recall, torch.device("cpu"))
    similarities, rows = engine.search(torch.from_numpy(queries))
    return similarities.numpy(), rows.numpy(), engine.is_exact


def truth(vectors, queries, k=10):
    return faiss.knn(at_unit_length(queries), at_unit_length(vectors), k, faiss.METRIC_INNER_PRODUCT)


def recall_of(rows, vectors, queries):
    _, true_rows = truth(vectors, queries, rows.shape[1])
    return (true_rows[:, :, None] == rows[:, None]).any(2).mean()


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("cells-*/**/*") if path.is_file()}


@pytest.mark.parametrize(("dtype", "per_shard"), [("float32", 700), ("float16", 10_000)])
def test_ten_thousand_vectors_are_searched_exactly(dtype, per_shard, tmp_path):
    vectors = VECTORS.astype(dtype)
    folder = write_features(tmp_path / "pool", vectors, per_shard)
    similarities, rows, is_exact = search(folder)
    true_similarities, true_rows = truth(vectors.astype(np.float32), QUERIES)
    assert is_exact and not (folder / index.FOLDER).exists()
    np.testing.assert_array_equal(rows, true_rows)
    np.testing.assert_allclose(similarities, true_similarities, atol=1e-6)


def test_a_feature_that_is_not_finite_is_near_nothing(tmp_path):
    vectors = VECTORS[:100].copy()
    vectors[3, 0] = np.nan
    vectors[4, 0] = np.inf
    similarities, rows, _ = search(write_features(tmp_path / "pool", vectors), QUERIES[:5], k=100)
    assert np.isfinite(similarities).all() and not similarities[np.isin(rows, (3, 4))].any()


def test_few_queries_and_full_recall_need_no_index(pool):
    assert search(pool, QUERIES[:-1])[2] and search(pool, recall=1)[2]
    assert not (pool / index.FOLDER).exists()


def test_the_index_reaches_its_recall_for_any_queries_and_is_built_once(pool, tmp_path, capsys):
    search(pool)
    files = written(pool / index.FOLDER)
    assert "building an index" in capsys.readouterr().out and files
    for draw in (clustered, other_topics, unclustered):
        queries = draw(np.random.default_rng(3), 1000, DIM)
        similarities, rows, is_exact = search(pool, queries)
        assert not is_exact and recall_of(rows, VECTORS, queries) >= 0.95
        cosines = np.einsum("qd,qkd->qk", at_unit_length(queries), at_unit_length(VECTORS)[rows])
        np.testing.assert_allclose(similarities, cosines, atol=1e-6)
    assert written(pool / index.FOLDER) == files

    shutil.copytree(pool, tmp_path / "copy", copy_function=shutil.copyfile)
    np.testing.assert_array_equal(search(tmp_path / "copy", queries)[1], rows)
    assert "building" not in capsys.readouterr().out


def test_a_query_gets_k_images_though_its_cells_hold_fewer(pool):
    _, rows, is_exact = search(pool, k=300, recall=0.01)
    assert not is_exact and rows.min() >= 0 and all(len(set(row)) == 300 for row in rows.tolist())


def test_a_pool_without_clusters_is_searched_exactly(pool):
    vectors = unclustered(np.random.default_rng(1), len(VECTORS), 128)
    queries = unclustered(np.random.default_rng(2), len(QUERIES), 128)
    _, rows, is_exact = search(write_features(pool, vectors), queries)
    assert is_exact and recall_of(rows, vectors, queries) > 0.999


def test_changed_features_and_a_damaged_index_are_indexed_anew(pool, capsys):
    search(pool)
    (pool / index.FOLDER / "notes.txt").write_text("mine")
    changed = VECTORS.copy()
    changed[4321] = QUERIES[0]
    np.save(pool / "cls-000001.npy", changed[3000:6000])
    _, rows, _ = search(pool)
    assert rows[0, 0] == 4321

    (folder,) = (pool / index.FOLDER).glob("cells-*")
    next(folder.glob("branch*/*.0")).write_bytes(b"")
    np.testing.assert_array_equal(search(pool)[1], rows)
    assert capsys.readouterr().out.count("building an index") == 3
    assert (pool / index.FOLDER / "notes.txt").exists()


def test_an_interrupted_build_continues(pool, monkeypatch):
    write_cells = cells._write_cells

    def interrupt(work, node, max_rows):
        if node.route[0] == 5:
            raise KeyboardInterrupt
        return write_cells(work, node, max_rows)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(cells, "_write_cells", interrupt)
        search(pool)
    finished = {path: time for path, time in written(pool / index.FOLDER).items() if "branch0" in path.parts}
    assert recall_of(search(pool)[1], VECTORS, QUERIES) >= 0.95
    assert finished and finished.items() <= written(pool / index.FOLDER).items()


def test_the_cache_holds_the_index_of_a_pool_that_cannot_take_it(pool, cache, monkeypatch, capsys):
    (pool / index.FOLDER).write_text("mine")  # Permissions would not stop root.
    assert not search(pool)[2] and not search(pool)[2]
    shown = capsys.readouterr().out
    assert shown.count("building an index") == 1 and f"using the index in {cache}" in shown

    monkeypatch.setenv("DINOTRAIN_CACHE", str(pool / index.FOLDER))
    assert search(pool)[2] and "no index could be built" in capsys.readouterr().out
    assert (pool / index.FOLDER).read_text() == "mine"
