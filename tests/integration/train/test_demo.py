"""The demo learns, and lower precision follows the curve of float32."""

import functools

import numpy as np
import pytest

from dinotrain.cli.entry import main
from tests.support.run_outputs import records


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    @functools.cache
    def run(device, precision):
        folder = tmp_path_factory.mktemp(precision)
        overrides = f"run.dir={folder}", "log.every=1", f"compute.device={device}", f"compute.precision={precision}"
        assert main(["train", "recipe=demo", "log.report=false", *overrides]) == 0
        log = (folder / "train.log").read_text()
        assert log.count("warning") == log.count("warning: spike") <= 1  # some seeds have one true gradient spike
        losses = np.array([record["loss"] for record in records(folder / "metrics.jsonl")])
        return losses.reshape(10, -1).mean(1), [record["knn"] for record in records(folder / "eval.jsonl")]

    return run


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_demo_reaches_78_percent(demo, device):
    _, scores = demo(device, "float32")
    assert scores[-1] >= max(78, scores[0] + 5)


@pytest.mark.gpu
def test_the_demo_in_bf16_follows_float32(demo, record_property):
    (losses, scores), (plain_losses, plain_scores) = demo("cuda", "bf16"), demo("cuda", "float32")
    record_property("bf16", {"loss": losses.tolist(), "knn": scores})
    record_property("float32", {"loss": plain_losses.tolist(), "knn": plain_scores})
    assert losses == pytest.approx(plain_losses, rel=0.03)
    assert scores[-1] == pytest.approx(plain_scores[-1], abs=2.5)
