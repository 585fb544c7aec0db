"""One process with four micro-batches against real gloo processes that share them out."""

import json
import math

import pytest
import torch

from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from tests.support.processes import torchrun
from tests.support.rank_script import SCENARIOS, run_scenario
from tests.support.tensors import relative_error

ALL = list(SCENARIOS)
LAYOUTS = {
    2: {
        "2x2-sharded": (ALL, ["compute.sharding=full", "compute.keep_weights_mib=0"]),
        "2x2-replicated": (["ibot", "dinov3"], ["compute.sharding=replicate"]),
        "2x2-recomputed": (["dinov3"], ["compute.recompute=selective"]),
    },
    4: {"4x1-hybrid": (ALL, ["compute.sharding=hybrid", "compute.shard_size=2"])},
}
RUNS = [(layout, name) for layouts in LAYOUTS.values() for layout, (names, _) in layouts.items() for name in names]


def run_alone(name, photos, *overrides):
    with process_group(World(), torch.device("cpu")):
        return run_scenario(name, photos, World(), overrides)


@pytest.fixture(scope="module")
def alone(photos):
    return {name: run_alone(name, photos) for name in SCENARIOS}


@pytest.fixture(scope="module")
def results(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    for ranks, layouts in LAYOUTS.items():
        extra = {"2x2-bf16": (["ibot"], ["compute.precision=bf16"])} if ranks == 2 else {}
        torchrun(ranks, "-m", "tests.support.rank_script", photos, out, json.dumps(layouts | extra))
    return out


@pytest.fixture(params=RUNS, ids="-".join)
def pair(request, alone, results):
    layout, name = request.param
    return torch.load(results / f"{layout}-{name}.pt"), alone[name]


def test_initial_weights_do_not_depend_on_the_ranks(pair):
    shared, lone = pair
    torch.testing.assert_close(shared["initial"], lone["initial"], atol=0, rtol=0)


def test_losses_agree_also_where_micro_batches_have_no_masks(pair):
    shared, lone = pair
    for found, wanted in zip(shared["losses"], lone["losses"], strict=True):
        assert all(map(math.isfinite, found.values()))
        assert found == pytest.approx(wanted, abs=1e-4)
    assert shared["losses"][3].get("ibot", 0) == 0


def test_gradients_agree_before_clipping(pair):
    shared, lone = pair
    for step, (found, wanted) in enumerate(zip(shared["gradients"], lone["gradients"], strict=True)):
        for name in wanted:
            assert relative_error(found[name], wanted[name]) < 1e-3, (step, name)


def test_final_weights_and_centres_agree(pair):
    shared, lone = pair
    moved = (
        lone["final"]["student.backbone.blocks.0.ffn.up.weight"] - lone["initial"]["backbone.blocks.0.ffn.up.weight"]
    )
    assert moved.abs().max() > 3e-3
    torch.testing.assert_close(shared["final"], lone["final"], atol=1e-4, rtol=0)


def test_the_sharded_teacher_follows_its_updates(pair):
    assert max(pair[0]["teacher_lag"]) < 1e-6


@pytest.mark.parametrize("layout", ["2x2-sharded", "2x2-replicated", "4x1-hybrid"])
def test_shards_are_not_gathered_by_the_coalesced_collective_that_corrupts_the_heap_in_gloo(results, layout):
    wanted = [] if layout == "2x2-replicated" else ["c10d::allgather_"]
    assert torch.load(results / f"{layout}-dinov3.pt")["gathered_by"] == wanted


@pytest.mark.parametrize(("layout", "share"), [("2x2-sharded", 0.5), ("2x2-replicated", 1), ("4x1-hybrid", 0.5)])
def test_a_rank_holds_only_its_share(results, layout, share):
    assert torch.load(results / f"{layout}-dinov3.pt")["share_held"] == pytest.approx(share, abs=0.01)


def test_ranks_agree_in_bf16_too(results, photos):
    shared = torch.load(results / "2x2-bf16-ibot.pt")
    lone = run_alone("ibot", photos, "compute.precision=bf16")
    assert [terms["loss"] for terms in shared["losses"]] == pytest.approx(
        [terms["loss"] for terms in lone["losses"]], abs=2e-2
    )
    for name, wanted in lone["gradients"][0].items():
        assert relative_error(shared["gradients"][0][name], wanted) < 1e-2, name
