"""`eval`, `visualize` and `report` obey or refuse each setting, and overwrite only what they wrote."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from dinotrain.cli.entry import main
from dinotrain.report.curves import MAX_CURVE_POINTS, ThinnedCurve
from dinotrain.report.pictures.drawing import GAP, HEADER
from tests.support.backbones import SPECS, source
from tests.support.pages import Page
from tests.support.paths import ROOT
from tests.support.shapes import draw_shapes
from tests.support.toy import toy_overrides


@pytest.fixture
def model(tmp_path):
    return source(SPECS["v3"], tmp_path / "model")


@pytest.fixture
def refused(capsys):
    def run(*overrides):
        capsys.readouterr()
        assert main(list(map(str, overrides))) == 2
        return capsys.readouterr().err

    return run


def ok(*overrides):
    assert main(list(map(str, overrides))) == 0


def test_eval_overwrites_only_the_same_evaluation(model, photos, tmp_path, refused):
    (tmp_path / "disk").mkdir()
    (out := tmp_path / "out").symlink_to("disk")
    data = shutil.copytree(photos, tmp_path / "data")
    overrides = ["eval", f"model={model}", f"train={data}", "holdout=0.25", f"out={out}"]
    ok(*overrides)
    first = (out / "results.json").read_bytes()
    assert "results of k=null" in refused(*overrides, "k=[3]") and "results of task=knn" in refused(
        *overrides, "task=linear"
    )
    assert "image_size=32" in refused(*overrides, "image_size=16")
    (data / "red/0.jpg").rename(data / "blue/moved.jpg")
    assert "other images" in refused(*overrides)
    shutil.rmtree(model)
    source(SPECS["v3"], model)
    assert "other weights" in refused(*overrides) and (out / "results.json").read_bytes() == first
    (out / "results.json").write_text('{"mine": 1}')
    assert "did not write" in refused(*overrides)
    (out / "results.json").unlink()
    ok(*overrides)
    ok(*overrides, "batch=5")
    assert out.is_symlink() and json.loads((out / "results.json").read_text())["settings"]["batch"] == 5


def test_a_score_is_reported_under_the_k_that_it_had(model, photos, tmp_path, capsys):
    for task, key, wanted in (("knn", "top1", ["3", "18"]), ("retrieval", "recall", ["3", "18"])):
        overrides = f"task={task}", f"train={photos}", "holdout=0.25", "k=[3,50,200]", f"out={tmp_path / task}"
        ok("eval", f"model={model}", *overrides)
        assert list(json.loads((tmp_path / task / "results.json").read_text())[key]) == wanted
        assert "k=18 takes the place of k=50, 200" in capsys.readouterr().out


@pytest.mark.parametrize(
    "overrides",
    [
        *("eval task=knn augment=false", "eval task=retrieval seed=1", "eval task=depth crop_share=1"),
        *("eval train=a data.path=b", "eval k=[]", "eval task=retrieval val=a max_val=3 max_train=2"),
        *("visualize task=attention compare=a", "visualize task=neighbours history=true", "visualize pool=a"),
        *("visualize task=pca mass=0.3", "visualize foreground=false", "visualize task=pca point=[0,0]"),
        *("visualize neighbours=2", "visualize crop_share=1", "visualize task=pca compare_network=student"),
    ],
)
def test_a_setting_that_the_task_would_ignore_is_refused(overrides, tmp_path, refused):
    key = overrides.split()[-1].partition("=")[0]
    assert key in refused(*overrides.split(), "model=nowhere", f"out={tmp_path / 'out.png'}")
    assert not list(tmp_path.iterdir())


def test_a_depth_unit_is_refused_for_maps_that_have_none(model, tmp_path, refused):
    shapes = draw_shapes(tmp_path / "shapes", 4, 16)
    for path in (shapes / "depth").iterdir():
        Image.new("L", (16, 16), 100).save(path)
    overrides = f"model={model}", f"train={shapes}", "holdout=0.5", "image_size=16", f"out={tmp_path / 'out'}"
    assert "depth_unit has no effect" in refused("eval", "task=depth", *overrides, "depth_unit=0.01")


def tiles_of(path, side):
    pixels = np.array(Image.open(path))
    tops, lefts = range(HEADER, pixels.shape[0], side + GAP), range(GAP, pixels.shape[1], side + GAP)
    return [[pixels[top : top + side, left : left + side].tobytes() for left in lefts] for top in tops]


def test_pca_draws_the_model_to_compare_beside_it(model, tmp_path):
    other = source(SPECS["v1"], tmp_path / "other")
    Image.effect_noise((40, 40), 60).save(tmp_path / "noise.png")

    def drawn(*overrides):
        ok(
            "visualize",
            "task=pca",
            f"data.path={tmp_path}/noise.png",
            "image_size=56",
            f"out={tmp_path}/o.png",
            *overrides,
        )
        return [tile for row in tiles_of(tmp_path / "o.png", 112) for tile in row]

    (photo, first), (_, second) = drawn(f"model={model}"), drawn(f"model={other}")
    assert drawn(f"model={model}", f"compare={other}") == [photo, first, second] and first != second


@pytest.mark.parametrize(("queries", "pool"), [("", None), ("", ""), ("red", ""), ("red/3.jpg", "red")])
def test_a_query_is_not_its_own_neighbour(queries, pool, model, photos, tmp_path):
    overrides = [f"data.path={photos / queries}", *[f"pool={photos}/{pool}"] * (pool is not None), "neighbours=3"]
    ok("visualize", "task=neighbours", f"model={model}", *overrides, f"out={tmp_path / 'out.png'}")
    assert all(len(set(row)) == len(row) == 4 for row in tiles_of(tmp_path / "out.png", 112))


@pytest.mark.parametrize("name", ["out.png", "out.jpg"])
def test_a_picture_replaces_only_one_of_ours(name, model, photos, tmp_path, refused):
    Image.new("RGB", (9, 9)).save(mine := tmp_path / f"mine_{name}")
    (out := tmp_path / name).symlink_to(mine)
    commands = [["visualize", "task=pca", f"model={model}"], ["visualize", "task=batch", *toy_overrides("dino_vits16")]]
    for command in commands:
        assert "not marked" in refused(*command, f"data.path={photos}", f"out={out}")
    assert Image.open(mine).size == (9, 9)
    mine.write_bytes(b"")
    for command in [*commands, commands[0]]:
        ok(*command, f"data.path={photos}", f"out={out}")
    assert out.is_symlink() and Image.open(mine).width > 9


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/run_format_1", tmp_path / "run.v1")


def test_a_report_replaces_only_a_report_and_has_legends(run, tmp_path, refused):
    (page := tmp_path / "page.html").write_text("<html>mine</html>")
    (run / "report.html").symlink_to(page)
    assert "not a page that" in refused("report", run) and page.read_text() == "<html>mine</html>"
    assert "must end in .html" in refused("report", run, f"out={tmp_path / 'report.pdf'}")
    page.unlink()
    ok("report", run)
    ok("report", run, other := shutil.copytree(run, tmp_path / "other"))
    charts = [part.partition("</figure>")[0] for part in page.read_text().split("</svg>")[1:]]
    assert len(charts) > 5 and all(str(run) in legend and str(other) in legend for legend in charts)


@pytest.mark.parametrize(("backend", "kept"), [("missing_here", False), ("pdf", True)])
def test_a_chart_needs_no_backend_and_keeps_a_valid_one(backend, kept):
    script = f"""
import os
from dinotrain.report.charts import chart
assert "<svg" in chart("loss", {{0: [(1, 2), (2, 3)]}})
import matplotlib
assert os.environ["MPLBACKEND"] == {backend!r}
assert (matplotlib.get_backend() == {backend!r}) == {kept}
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"MPLBACKEND": backend}, check=True)


def test_a_reports_memory_does_not_grow_with_the_run(run):
    def peak(rows):
        lines = (json.dumps({"step": step, "loss": 7777 if step == 4321 else 1 / step}) for step in range(1, rows))
        (run / "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 1, "loss": "high", "lr": NaN}\n')
        tracemalloc.start()
        ok("report", run)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    ok("report", run)  # imports matplotlib, which would count as the first report's memory
    short, long = peak(10_000)[0], peak(40_000)[0]
    assert long < short + (1 << 20)
    assert "5000" in Page(run / "report.html").text  # a tick that only the spike needs


@pytest.mark.parametrize("seed", range(3))
def test_thinning_keeps_the_ends_and_every_lone_spike(seed):
    rng, curve = np.random.default_rng(seed), ThinnedCurve()
    steps = np.cumsum(rng.integers(1, 9, 50_000))
    values, spikes = rng.random(len(steps)), np.arange(500, len(steps) - 500, 1500) + rng.integers(100)
    values[spikes] = rng.uniform(2, 9, len(spikes)) * rng.choice([-1, 1], len(spikes))
    for first in range(0, len(steps), 2000):
        curve.extend(steps[first : first + 2000], values[first : first + 2000])
    kept = curve.points()
    assert MAX_CURVE_POINTS / 3 < len(kept) <= MAX_CURVE_POINTS and (np.diff(kept[:, 0]) > 0).all()
    assert {(steps[n], values[n]) for n in (0, *spikes, -1)} <= set(map(tuple, kept))


def test_the_log_names_a_gram_teacher_that_comes_from_the_runs_own_snapshot(train):
    overrides = "schedule.gram_weight.peak=1", "gram.start_step=2", "gram.anchor_step=1", "run.steps=3"
    lines = [line for line in (train("run", *overrides) / "train.log").read_text().splitlines() if " Gram: " in line]
    assert len(lines) == 2 and all("this run's EMA at step 1;" in line for line in lines)
