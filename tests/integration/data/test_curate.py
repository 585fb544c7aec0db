import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from dinotrain.cli.entry import main
from dinotrain.curate import work
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SampleSource
from dinotrain.inference.embeddings import writing
from tests.support.copies import KINDS, plant_copies
from tests.support.pages import Page
from tests.support.pretrained import released_model
from tests.support.processes import torchrun
from tests.support.run_outputs import losses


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
def command(model, pool, tmp_path):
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


def test_settings_of_a_stage_that_does_not_run_are_named(model, pool, tmp_path, capsys):
    arguments = ["curate", f"model={model}", f"data.path={pool / 'pool'}", "image_size=32", f"out={tmp_path / 'out'}"]
    for key, value in {"balance.sampling": "spread", "balance.hierarchies": 2, "balance.levels": "[4]"}.items():
        assert main([*arguments, f"{key}={value}"]) == 2
        assert f"{key} has no effect without size=" in capsys.readouterr().err
    arguments += ["stage=embed", "balance.levels=[4]", "retrieval.limit=3"]
    assert main([*arguments, "size=3"]) == 2
    assert "limit has no effect without seeds=" in capsys.readouterr().err
    assert main([*arguments, "size=3", f"seeds={pool / 'seeds'}"]) == 0 and "no effect" not in capsys.readouterr().out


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
def test_a_setting_is_named_only_while_no_stage_reads_it(model, pool, tmp_path, capsys, idle, read):
    arguments = ["curate", f"model={model}", f"data.path={pool / 'pool'}", "image_size=32", f"out={tmp_path / 'out'}"]
    arguments += ["stage=embed", *idle.format(model=model, seeds=pool / "seeds").split()]
    assert main(arguments) == 2
    assert f"{arguments[-1].partition('=')[0]} has no effect" in "".join(capsys.readouterr())
    arguments = [word for word in arguments if word.partition("=")[0] != read.partition("=")[0]]
    assert main([*arguments, read.format(seeds=pool / "seeds")]) == 0
    assert "no effect" not in "".join(capsys.readouterr())


def test_hierarchies_are_refused_where_the_images_left_have_no_level_to_repeat(model, tmp_path, capsys):
    (tmp_path / "pool").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(395, 8, 8, 3), dtype=np.uint8)
    for number in range(405):  # 400 images get a second level
        Image.fromarray(noise[number % len(noise)]).save(tmp_path / f"pool/{number}.png")
    arguments = [
        "curate",
        f"model={model}",
        f"data.path={tmp_path / 'pool'}",
        "image_size=32",
        f"out={tmp_path / 'out'}",
    ]
    arguments += ["size=20", "duplicates.turns=false", "duplicates.threshold=1"]
    assert main([*arguments, "balance.hierarchies=8"]) == 2
    assert "and [39] has none" in capsys.readouterr().err
    assert main(arguments) == 0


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


def test_mistakes_are_named(command, pool, finished_run, capsys, tmp_path):
    assert main(command("out", "stage=embed")) == 0
    cases = {
        "size=66": "more than the pool's 65 images",
        "size=62": "59 images that are left",
        f"seeds={pool / 'empty'}": "empty holds no images",
        f"model={finished_run}": "made with another model",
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
    overrides = (
        f"data.path={tmp_path / 'pool'}",
        "image_size=56",
        "size=125",
        "duplicates.remove=false",
        f"out={tmp_path / 'out'}",
    )
    assert main(["curate", f"model={released_model()}", *overrides]) == 0
    shares = np.array(list(Counter(key.split("/")[0] for key in selected(tmp_path / "out")).values())) / 125
    assert -(shares * np.log(shares)).sum() / np.log(10) > 0.75


def test_sets_with_the_same_names_are_told_apart_and_a_rerun_spoils_no_reader(command, model, pool, tmp_path):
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
