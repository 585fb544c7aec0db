import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.cluster import KMeans

from dinotrain import UserError
from dinotrain.cli.entry import main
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
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SampleSource
from dinotrain.inference.embeddings import writing
from tests.copies import KINDS, plant_copies
from tests.helpers import losses, released_model, torchrun
from tests.test_eval import model  # noqa: F401
from tests.test_pictures import Page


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


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """60 noise images, copies of four of them, and sets made of others."""
    root, rng = tmp_path_factory.mktemp("curation"), np.random.default_rng(0)
    for name in ("pool", "seeds", "test", "empty"):
        (root / name).mkdir()
    images = [Image.fromarray(rng.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize((64, 64)) for _ in range(60)]
    for number, image in enumerate(images):
        image.save(root / f"pool/{number:02d}.png")
    shutil.copy(root / "pool/00.png", root / "pool/00 <b>again.png")
    images[1].resize((128, 96)).save(root / "pool/larger.png")
    images[2].rotate(90).resize((60, 60)).save(root / "pool/turned.png")
    images[3].resize((60, 60)).save(root / "pool/small.png")
    images[3].transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(root / "test/flipped.png")
    images[10].save(root / "seeds/a.png")
    (root / "pool/broken.jpg").touch()
    return root


@pytest.fixture
def command(model, pool, tmp_path):  # noqa: F811
    def make(out, *more):
        sets = (
            f"data.path={pool / 'pool'}",
            f"seeds={pool / 'seeds'}",
            f"exclude={pool / 'test'}",
            "curated=sample:test",
        )
        small = (
            "image_size=32",
            "search.cell_size=20",
            "search.probes=99",
            "balance.split_size=24",
            "duplicates.threshold=0.98",
        )
        return [
            "curate",
            f"model={model}",
            *sets,
            *small,
            "size=20",
            "balance.levels=[12,3]",
            f"out={tmp_path / out}",
            *more,
        ]

    return make


def selected(out):
    return (out / "selected.txt").read_text().splitlines()


def test_a_whole_curation_on_one_rank_and_two(command, pool, train, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in pool.rglob("*")}
    assert main(command("one")) == 0 and before == {path: path.stat().st_mtime_ns for path in pool.rglob("*")}
    out = tmp_path / "one"
    removed = dict(line.split("\t") for line in (out / "removed.tsv").read_text().splitlines())
    assert removed == {
        "00.png": "00 <b>again.png",
        "01.png": "larger.png",
        "turned.png": "02.png",
        "03.png": "",
        "small.png": "",
    }
    balanced, retrieved = selected(out / "balanced"), selected(out / "retrieved")
    assert (len(balanced), len(retrieved)) == (20, 4) and "10.png" in retrieved
    assert set(selected(out)) == {*balanced, *retrieved} and not set(selected(out)) & {*removed, "broken.jpg"}
    assert [part[2:] for part in open_source(str(out / "mixture.yaml"), "").parts] == [(20, 0), (4, 0), (0, 0.1)]
    assert len(losses(train("run", f"data.path={out}", "run.steps=1"))) == 1
    page = Page(out / "report.html")
    assert "00 <b>again.png" in page.text and "b" not in page.tags and "3 groups of copies" in page.text
    torchrun(2, "-m", "dinotrain", *command("two"))
    assert selected(tmp_path / "two") == selected(out)


def test_a_folder_keeps_the_sampling_that_it_began_with(command, tmp_path):
    def balanced(out, *more):
        assert main(command(out, "balance.split_size=100", "balance.hierarchies=3", *more)) == 0
        return selected(tmp_path / out / "balanced")

    spread, stages = balanced("out"), set(tmp_path.glob("out/work/*"))
    assert spread == balanced("out", "balance.sampling=spread")
    assert spread != (random := balanced("out", "balance.sampling=random"))
    manifest = json.loads((path := tmp_path / "out/curation.json").read_text())
    del manifest["sampling"]
    path.write_text(json.dumps(manifest))
    assert balanced("out") == random and balanced("out", "balance.sampling=auto") == spread
    assert set(tmp_path.glob("out/work/*")) == stages


def test_settings_of_a_stage_that_does_not_run_are_named(model, pool, tmp_path, capsys):  # noqa: F811
    words = ["curate", f"model={model}", f"data.path={pool / 'pool'}", "image_size=32", f"out={tmp_path / 'out'}"]
    for key, value in {"balance.sampling": "spread", "balance.hierarchies": 2, "balance.levels": "[4]"}.items():
        assert main([*words, f"{key}={value}"]) == 2
        assert f"{key} has no effect without size=" in capsys.readouterr().err
    words += ["stage=embed", "balance.levels=[4]", "retrieval.limit=3"]
    assert main([*words, "size=3"]) == 2
    assert "limit has no effect without seeds=" in capsys.readouterr().err
    assert main([*words, "size=3", f"seeds={pool / 'seeds'}"]) == 0 and "no effect" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("idle", "read"),
    [
        ("duplicates.remove=false duplicates.threshold=0.5", "exclude={seeds}"),
        ("duplicates.remove=false duplicates.network=student duplicates.model={model}", "duplicates.remove=true"),
        ("duplicates.remove=false search.probes=3", "seeds={seeds}"),
        ("duplicates.remove=false search.recall=0.5", "exclude={seeds}"),
        ("seeds={seeds} retrieval.by=neighbours retrieval.limit=1", "retrieval.by=auto"),
        ("seeds={seeds} retrieval.by=neighbours balance.split_size=99", "retrieval.by=clusters"),
        ("seeds={seeds} retrieval.by=clusters retrieval.neighbours=2", "retrieval.by=auto"),
    ],
)
def test_a_setting_is_named_only_while_no_stage_reads_it(model, pool, tmp_path, capsys, idle, read):  # noqa: F811
    words = ["curate", f"model={model}", f"data.path={pool / 'pool'}", "image_size=32", f"out={tmp_path / 'out'}"]
    words += ["stage=embed", *idle.format(model=model, seeds=pool / "seeds").split()]
    assert main(words) == 2
    assert f"{words[-1].partition('=')[0]} has no effect" in "".join(capsys.readouterr())
    words = [word for word in words if word.partition("=")[0] != read.partition("=")[0]]
    assert main([*words, read.format(seeds=pool / "seeds")]) == 0
    assert "no effect" not in "".join(capsys.readouterr())


def test_hierarchies_are_refused_where_the_images_left_have_no_level_to_repeat(model, tmp_path, capsys):  # noqa: F811
    (tmp_path / "pool").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(395, 8, 8, 3), dtype=np.uint8)
    for number in range(405):  # 400 images get a second level
        Image.fromarray(noise[number % len(noise)]).save(tmp_path / f"pool/{number}.png")
    words = ["curate", f"model={model}", f"data.path={tmp_path / 'pool'}", "image_size=32", f"out={tmp_path / 'out'}"]
    words += ["size=20", "duplicates.turns=false", "duplicates.threshold=1"]
    assert main([*words, "balance.hierarchies=8"]) == 2
    assert "and [39] has none" in capsys.readouterr().err
    assert main(words) == 0


def test_another_seed_embeds_nothing_again(command, tmp_path):
    def embeddings():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("cls-*.npy")}

    assert main(command("out")) == 0
    before = embeddings()
    assert any(path.parent.name.startswith("views") for path in before)
    assert main(command("out", "seed=1")) == 0 and embeddings() == before


def test_stopped_after_any_few_writes_or_run_by_stages_it_selects_the_same(command, tmp_path, monkeypatch):
    assert main(command("whole")) == 0
    for stage in ("embed", "duplicates", "retrieve", "balance", "all"):
        assert main(command("stages", f"stage={stage}")) == 0
        assert (tmp_path / "stages/selected.txt").exists() == (stage == "all")
    save, writes = writing.save_array, itertools.count(1)

    def dying(path, array):
        if next(writes) % 9 == 0:
            raise KeyboardInterrupt
        save(path, array)

    for module in (writing, work):
        monkeypatch.setattr(module, "save_array", dying)
    assert next(attempt for attempt in range(200) if main(command("broken")) == 0) > 8
    assert selected(tmp_path / "broken") == selected(tmp_path / "stages") == selected(tmp_path / "whole")


def test_mistakes_are_named(command, pool, train, capsys, tmp_path):
    assert main(command("out", "stage=embed")) == 0
    cases = {
        "size=66": "more than the pool's 65 images",
        "size=62": "59 images that are left",
        f"seeds={pool / 'empty'}": "empty holds no images",
        f"model={train('run', 'run.steps=1')}": "made with another model",
        "balance.levels=[3,12]": "must fall",
    }
    for word, message in cases.items():
        assert main(command("out", word)) == 2 and message in capsys.readouterr().err
    assert main(command("out", "balance.levels=[12]", "balance.hierarchies=4")) == 2
    assert "[12] has none" in capsys.readouterr().err
    assert main(command("new", "balance.sampling=spread")) == 2 and not (tmp_path / "new").exists()
    assert "65 images are more than balance.split_size=24" in capsys.readouterr().err


@pytest.mark.slow
def test_planted_copies_of_photographs_are_found(tmp_path):
    tiles, out = plant_copies(tmp_path / "pool"), tmp_path / "out"
    assert (
        main(["curate", f"model={released_model()}", f"data.path={tmp_path / 'pool'}", f"out={out}", "image_size=126"])
        == 0
    )
    stays = dict(line.split("\t") for line in (out / "removed.tsv").read_text().splitlines())
    for kind in KINDS:
        copies = [path.name for path in (tmp_path / "pool").glob(f"*-{kind}.jpg")]
        found = [stays.get(name, name) == stays.get(f"{name[:3]}.png", f"{name[:3]}.png") for name in copies]
        print(f"{kind}: {sum(found)} of {len(found)}")
        assert np.mean(found) >= 0.9, kind
    print(f"{tiles} tiles, {(left := len({name[:3] for name in selected(out)}))} left")
    assert left >= 0.99 * tiles


@pytest.mark.slow
def test_a_long_tailed_pool_gets_more_even(tmp_path):
    """The shipped sample has too few of a class for the pool in the docs, so this one is a quarter of its size."""
    source = SampleSource("train")
    for label, name in enumerate(source.classes):
        (tmp_path / "pool" / name).mkdir(parents=True)
        for index in np.flatnonzero(source.labels(range(6000)) == label)[: int(500 * 0.6**label)]:
            (tmp_path / "pool" / name / source.key(index)).write_bytes(source.fetch(index))
    words = (
        f"data.path={tmp_path / 'pool'}",
        "image_size=56",
        "size=125",
        "duplicates.remove=false",
        f"out={tmp_path / 'out'}",
    )
    assert main(["curate", f"model={released_model()}", *words]) == 0
    shares = np.array(list(Counter(key.split("/")[0] for key in selected(tmp_path / "out")).values())) / 125
    assert -(shares * np.log(shares)).sum() / np.log(10) > 0.75


def test_sets_with_the_same_names_are_told_apart_and_a_rerun_spoils_no_reader(command, model, pool, tmp_path):  # noqa: F811
    (tmp_path / "other").mkdir()
    shutil.copy(pool / "pool/20.png", tmp_path / "other/a.png")
    own = f"model={model}", f"data.path={pool / 'pool'}", "image_size=32", "dtype=float16", "images_per_shard=9"
    assert main(["embed", *own, f"out={tmp_path / 'out/embeddings'}"]) == 0
    assert main(command("out", f"seeds={tmp_path / 'other'}")) == 0
    assert {"10.png", "20.png"} <= set(selected(tmp_path / "out/retrieved"))
    reader, before = open_source(str(tmp_path / "out"), ""), selected(tmp_path / "out")
    reader.key(0)
    assert main(command("out", "size=5")) == 0
    assert [reader.key(index) for index in range(len(reader))] == before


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
