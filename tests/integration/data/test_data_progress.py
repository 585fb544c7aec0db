"""Changes of mixture and batch size, skipped batches, and forks."""

import json
import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from dinotrain.config.schema.run import BatchConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.progress import DataProgress
from dinotrain.data.sources.base import Slots
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.mixture import Mixture, Part, parts_of
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.history import Position
from dinotrain.weights.backbone import find_checkpoint
from tests.support.fake_shards import random_shards
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, saved_steps
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR


def random_data(rng, sources):
    """One of them alone, or some in any order, under any names and shares."""
    chosen = [sources[number] for number in rng.permutation(len(sources))[: rng.integers(1, len(sources) + 1)]]
    if len(chosen) == 1 and rng.random() < 0.5:
        return chosen[0]
    shares = [(rng.random() * (rng.random() < 0.8), rng.random() * (rng.random() < 0.5) / 5) for _ in chosen]
    return Mixture([Part(str(n), one, shares[n][0] + 0.1 * (n == 0), shares[n][1]) for n, one in enumerate(chosen)])


def drawn(progress, step):
    """Each slot's source and image, gathered micro-batch by micro-batch."""
    size, parts = progress.config.batch.size, parts_of(progress.source)
    micro = progress.config.batch.micro
    slots = (Slots(step, size, first, micro) for first in range(0, size, micro))
    indices = [index for one in slots for index in progress.feed.draw(progress.config.seed, one)]
    every = [(part.source.fingerprint, image) for part in parts for image in range(len(part.source))]
    return [every[index] for index in indices]


def numbered_sources(rng):
    sources = [random_shards(rng) for _ in range(4)]
    for number, source in enumerate(sources):
        source.fingerprint = f"source {number}"
    return sources


@pytest.mark.parametrize("seed", range(25))
def test_across_any_changes_each_source_yields_each_image_once_a_pass(seed):
    rng = np.random.default_rng(seed)
    sources, seen, step, positions = numbered_sources(rng), defaultdict(list), 0, []
    for _ in range(8):
        micro = int(rng.integers(1, 30))
        config = Config(seed=int(rng.integers(2)), batch=BatchConfig(micro * int(rng.integers(1, 4)), micro))
        progress = DataProgress(config, random_data(rng, sources), step, positions)
        for _ in range(rng.integers(0, 30)):
            for fingerprint, image in drawn(progress, step):
                seen[fingerprint].append(image)
            step += 1
        positions = [Position(*one) for one in json.loads(json.dumps(progress.positions(step)))]
    assert {one.fingerprint: one.taken for one in positions if one.taken} == {key: len(seen[key]) for key in seen}
    for source in sources:
        images, size = seen[source.fingerprint], len(source)
        for first in range(0, len(images), size):
            one_pass = images[first : first + size]
            assert len(set(one_pass)) == len(one_pass)


@pytest.mark.parametrize("seed", range(8))
def test_a_skip_leaves_out_exactly_the_images_of_those_steps_also_after_an_earlier_one(seed):
    rng = np.random.default_rng(seed)
    config, data = Config(batch=BatchConfig(6, 3)), random_data(rng, numbered_sources(rng))
    parent = DataProgress(config, data)
    for _ in range(3):
        first = int(rng.integers(3, 12))
        skip = first, first + int(rng.integers(3))
        fork = DataProgress(config, data, 2, parent.positions(2), skip)
        kept = [one for step in range(30) if not skip[0] <= step + 1 <= skip[1] for one in drawn(parent, step)]
        found = [one for step in range(30) for one in drawn(fork, step)]
        for part in parts_of(data):
            wanted, own = ([one for one in images if one[0] == part.source.fingerprint] for images in (kept, found))
            assert own[: len(wanted)] == wanted[: len(own)]
        parent = fork


def test_twins_keep_their_own_positions():
    source = random_shards(np.random.default_rng(0))
    config, parts = Config(batch=BatchConfig(4, 4)), [Part("a", source, 3, 0), Part("b", source, 1, 0)]
    later = DataProgress(
        replace(config, seed=1), Mixture(parts[::-1]), 5, DataProgress(config, Mixture(parts)).positions(5)
    )
    assert {one.name: one.taken for one in later.positions(5)} == {"a": 15, "b": 5}


@pytest.fixture
def fetched(monkeypatch):
    """The files that training reads, in order."""
    names, fetch = [], FileSource.fetch
    monkeypatch.setattr("dinotrain.train.monitor.evaluator.Evaluator.is_due", lambda *unused: False)
    monkeypatch.setattr(FileSource, "fetch", lambda self, index: names.append(self.locate(index)) or fetch(self, index))
    return names


def test_a_run_takes_a_new_source_and_batch_size_from_a_recorded_step(train, photos, tmp_path, fetched):
    shutil.copytree(photos / "red", tmp_path / "new")
    (mixture := tmp_path / "mix.yaml").write_text(
        f"sources: {{new: {{path: new}}, old: {{path: {photos}, weight: 2}}}}"
    )
    train("run", "run.stop_at=2")
    run = train("run", f"data.path={mixture}", "batch.size=12", "run.stop_at=3", "run.accept_changes=true")
    assert sorted(name for name in fetched if name.startswith(str(photos))) == sorted(map(str, photos.glob("*/*")))
    train("run", f"data.path={mixture}", "batch.size=12", "run.stop_at=4")
    assert sorted(name for name in fetched if not name.startswith(str(photos))) == sorted(
        map(str, tmp_path.glob("new/*"))
    )
    last = records(run / "metrics.jsonl")[-1]
    assert [last[key] for key in ("images/old", "images/new", "passes/new")] == [32, 8, 1]
    changes = RunFolder(run).past()[1]
    assert (2, "batch.size was 8 and is now 12") in changes and {change.step for change in changes} == {2}


def test_a_length_in_epochs_outlasts_a_change_of_batch_size(overrides_for, tmp_path):
    settings = [
        word for word in overrides_for("run", "run.epochs=2", "schedule.lr.warmup.epochs=1") if "run.steps" not in word
    ]
    assert main(["train", *settings, "run.stop_at=2"]) == 0
    assert main(["train", *settings, "batch.size=4", "run.accept_changes=true"]) == 0
    assert saved_steps(tmp_path / "run") == [2, 3, 6]
    assert [change.what for change in RunFolder(tmp_path / "run").past()[1]] == ["batch.size was 8 and is now 4"]


KEPT = [*AT_PEAK_LR, "checkpoint.every=2", "checkpoint.keep=null"]


def test_a_fork_that_changes_nothing_is_its_parent_and_needs_it_no_longer(train, tmp_path):
    gram = "schedule.gram_weight.peak=1", "gram.start_step=4", "gram.anchor_step=1"
    parent = train("parent", *KEPT, *gram, "seed=3", "loss.targets=centering")
    wanted = losses(parent), stored_state(parent)
    command = ["train", f"run.from={parent / 'checkpoints/step_00000002'}", f"run.dir={tmp_path / 'fork'}"]
    assert main([*command, "run.stop_at=3"]) == 0
    shutil.rmtree(parent)
    assert main(command) == 0
    assert losses(tmp_path / "fork") == wanted[0]
    assert_same(stored_state(tmp_path / "fork"), wanted[1])


def test_a_fork_takes_a_new_rate_on_other_ranks_and_shows_its_lineage(train, overrides_for, tmp_path):
    parent, fork = train("<parent>", *KEPT), tmp_path / "fork"
    source = f"run.from={parent / 'checkpoints/step_00000004'}"
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("fork", source, "schedule.lr.peak=1e-3"))
    before, after = (records(run / "metrics.jsonl") for run in (parent, fork))
    assert after[:4] == before[:4] and after[4]["lr"] == pytest.approx(before[4]["lr"] / 2, rel=0.01)
    assert after[4]["loss"] == pytest.approx(before[4]["loss"], abs=1e-4)
    assert [origin[1:3] for origin in RunFolder(fork).past()[0]] == [(4, "parent")]
    assert main(["report", str(fork)]) == 0
    page = (fork / "report.html").read_text()
    assert "&lt;parent&gt;/checkpoints/step_00000004" in page and "schedule.lr.peak was 0.002 and is now 0.001" in page


def test_a_skip_means_the_parents_images_whatever_the_forks_batch_size(train, tmp_path):
    parent = train("parent", *KEPT, "name=mine", "seed=3")
    fork = ["train", "recipe=dinov3_vits16", f"run.from={parent / 'checkpoints/step_00000002'}"]
    assert main([*fork, f"run.dir={tmp_path / 'fork'}", "run.skip=[5,5]", "batch.size=4"]) == 0
    assert (
        main(["train", f"run.from={tmp_path / 'fork/checkpoints/step_00000004'}", f"run.dir={tmp_path / 'next'}"]) == 0
    )
    saved = find_checkpoint(tmp_path / "next")
    assert saved.positions[0].gaps == [[32, 8]] and saved.config.seed == 3
    assert [change.step for change in saved.changes] == [2, 2, 2, 4]


def test_what_a_fork_refuses(train, refusal, photos):
    parent = train("parent", *KEPT)
    source = f"run.from={parent / 'checkpoints/step_00000004'}"
    assert "skip first" in refusal("fork", source, "run.skip=[5,5]", f"data.path={photos / 'red'}")
    gram = "schedule.gram_weight.peak=1", "gram.start_step=5", "gram.anchor_step=2"
    assert "give gram.weights=" in refusal("fork", source, *gram)
    assert "a fork needs a new run.dir" in refusal("parent", source, "run.accept_changes=true")
    assert "networks cannot change" in refusal("fork", source, "model.depth=1")
    assert "fork an earlier checkpoint" in refusal("fork", source, "run.skip=[4,5]")
    assert "there are step_00000002, " in refusal("fork", source.replace("00000004", "00000003"))
    next(parent.glob("checkpoints/step_00000004/*.distcp")).write_bytes(b"")
    assert "is damaged" in refusal("fork", source)
    assert saved_steps(parent) == [2, 4, 6]
