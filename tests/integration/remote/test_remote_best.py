"""The best backbone of a run at a URL, against a real S3 server."""

import shutil

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.utils.storage import Store
from dinotrain.weights.backbone import open_backbone
from tests.support.adapted import IMPROVING, adapting, draw_tints, half_blind_copy
from tests.support.object_storage import NAME, URL, needs_server

pytestmark = needs_server


def test_the_best_lies_in_the_bucket_and_goes_back_with_the_checkpoints(server, model, cache, tmp_path):
    start = half_blind_copy(model, tmp_path / "start")
    tints = draw_tints(tmp_path / "tints", 80)

    def train_on_a_new_machine(*more):
        shutil.rmtree(cache, ignore_errors=True)
        assert main(["train", *adapting(start, tints, URL, *IMPROVING, *more)]) == 0
        return open_backbone(f"{URL}/best").step

    early_step = train_on_a_new_machine("run.stop_at=4")
    last_step = train_on_a_new_machine()
    assert 0 < early_step <= 4 < last_step
    assert len({name.partition("/")[0] for name in server.names(f"{NAME}/best_so_far")}) <= 3
    results = dinotrain.evaluate(model=f"{URL}/best", train=tints, holdout=0.4, out=tmp_path / "out")
    assert results["step"] == last_step and results["verdict"]["answer"] == "better"

    checkpoints = Store(f"{URL}/checkpoints")
    checkpoints.remove([name for name in checkpoints.listing() if not name.startswith("step_00000004")])
    assert train_on_a_new_machine("run.stop_at=4") == early_step
