"""Which images a step gets: from one source, from shards, and from mixtures."""

import numpy as np
import pytest

from dinotrain import UserError
from dinotrain.data.sampling.order import WINDOW_SHARDS, stream_indices
from dinotrain.data.sources.base import Slots
from dinotrain.data.sources.mixture import Mixture, Part
from dinotrain.data.sources.opening import open_source
from tests.support.fake_shards import Numbers, random_shards
from tests.support.run_outputs import losses


def random_mixture(rng):
    count = rng.integers(1, 5)
    weights, own = rng.random(count) * (rng.random(count) < 0.8), rng.random(count) * (rng.random(count) < 0.5) / 4
    weights[0] += 0.1
    return Mixture([Part(str(n), random_shards(rng), weights[n], own[n]) for n in range(count)])


@pytest.mark.parametrize("images", [1, 2, 7, 64, 65, 1000])
def test_every_pass_holds_every_image_once_wherever_it_is_read_from(images):
    stream = stream_indices(3, images, 0, 4 * images)
    assert (np.sort(stream.reshape(4, images)) == np.arange(images)).all()
    assert (stream_indices(3, images, images // 2, 3 * images) == stream[images // 2 :][: 3 * images]).all()


def test_passes_and_seeds_are_shuffled_independently():
    orders = [np.arange(5000), *stream_indices(0, 5000, 0, 10_000).reshape(2, -1), stream_indices(1, 5000, 0, 5000)]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.05
    assert abs(np.corrcoef(orders[1][1:], orders[1][:-1])[0, 1]) < 0.05


def test_a_late_position_of_a_huge_stream_needs_no_table():
    indices = stream_indices(0, 1_700_000_000, 4096 * 1_000_000, 4096)
    assert len(set(indices)) == 4096 and 0 <= indices.min() <= indices.max() < 1_700_000_000


@pytest.mark.parametrize("seed", range(12))
def test_every_pass_over_uneven_shards_holds_every_image_once(seed):
    source = random_shards(np.random.default_rng(seed))
    passes = source.stream(seed, 0, 3 * len(source)).reshape(3, -1)
    assert (np.sort(passes) == np.arange(len(source))).all()
    assert len(source) < 20 or (passes[0] != passes[1]).mean() > 0.9


def test_a_stretch_of_the_stream_mixes_one_window_of_shards_and_windows_change():
    source = Numbers([50] * (4 * WINDOW_SHARDS))
    first, again = (source.stream(0, start, 50 * WINDOW_SHARDS) // 50 for start in (0, len(source)))
    assert len(set(first)) == WINDOW_SHARDS and len(set(first[:64])) > 50
    assert len(set(first) & set(again)) == pytest.approx(WINDOW_SHARDS / 4, abs=25)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [random_shards, random_mixture])
def test_a_step_holds_the_same_images_however_it_is_cut_up(make, seed):
    rng = np.random.default_rng(seed)
    source = make(rng)
    for step in (0, *rng.integers(10**6, size=4).tolist()):
        whole = source.draw(seed, Slots(step, 24, 0, 24))
        for micro in (2, 8):
            assert [
                i for first in range(0, 24, micro) for i in source.draw(seed, Slots(step, 24, first, micro))
            ] == whole


@pytest.mark.parametrize("seed", range(8))
def test_in_a_mixture_each_source_yields_each_image_once_a_pass(seed):
    mixture, first = random_mixture(np.random.default_rng(seed)), 0
    drawn = np.concatenate([mixture.draw(seed, Slots(step, 30, 0, 30)) for step in range(120)])
    for part in mixture.parts:
        own = drawn[(first <= drawn) & (drawn < first + len(part.source))] - first
        for start in range(0, len(own), len(part.source)):
            assert len(set(one_pass := own[start : start + len(part.source)])) == len(one_pass)
        first += len(part.source)


def test_shares_over_10000_steps():
    shares = {"web": (0.61, 0), "retrieved": (0.3, 0), "rare": (0.09, 0), "imagenet": (0, 0.1)}
    mixture = Mixture([Part(name, Numbers([1000]), *share) for name, share in shares.items()])
    owners = np.array([mixture.draw(1, Slots(step, 6, 0, 6)) for step in range(10_000)]) // 1000
    own = (owners == 3).any(1)
    assert own.sum() == 1000 and (owners[own] == 3).all()
    assert np.bincount(owners[~own].ravel()) / owners[~own].size == pytest.approx([0.61, 0.3, 0.09], abs=1e-4)
    assert np.bincount(np.flatnonzero(own) % 10).max() < 150  # no beat that logging could fall in with


def test_the_7b_recipe_trains_on_a_mixture_and_notices_a_change_of_shares(train, refusal, photos, tmp_path):
    (tmp_path / "2024").symlink_to(photos)
    text = "sources:\n  web: {path: 2024, weight: 3}\n  more: {path: 'sample:test'}\n"
    text += "  clean: {path: 2024/red, own_steps: 10%}"
    (mix := tmp_path / "mix.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    source = open_source(str(mix), "data.path")
    assert [part[2:] for part in source.parts] == [(3, 0), (1, 0), (0, 0.1)]
    assert (source.key(0), source.classes[source.label(0)], source.label(len(source) - 1)) == (
        "web/blue/0.jpg",
        "blue",
        -1,
    )
    assert len(losses(train("run", f"data.path={mix}", "run.stop_at=2", recipe="dinov3_7b"))) == 2
    mix.write_text(text.replace("3}", "4}"))
    assert "mixture have changed" in refusal("run", f"data.path={mix}", recipe="dinov3_7b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must describe a mixture"),
        ("sources: [", "not YAML"),
        ("sources: {a: {path: x}, a: {path: y}}", "repeated"),
        ("sources: {a: photos}", "needs a path"),
        ("sources: {a: {path: x, wieght: 1}}", "wieght"),
        ("sources: {a: {path: x, weight: '0,5'}}", "must be a number"),
        ("sources: {a: {path: x, weight: -1}}", "must be a number"),
        ("sources: {a: {path: x, own_steps: 10}}", "over 1"),
        ("sources: {a: {path: x, own_steps: 0.5}}", "no source has a weight"),
        ("sources: {a: {path: nowhere}}", r"sources\.a\.path=.*does not exist"),
        ("sources: {a: {path: mix.yaml}}", "a mixture itself"),
    ],
)
def test_a_wrong_mixture_is_named(tmp_path, text, message):
    (tmp_path / "mix.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        open_source(str(tmp_path / "mix.yaml"), "data.path")
