"""The plan's time, and its advice."""

import json
import random
import re

import pytest

from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.launch.plan.command import make_plan, planned_world
from dinotrain.launch.plan.hardware import planned_gpu
from dinotrain.launch.plan.step_time import step_time
from dinotrain.launch.smoke import judge_network
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.gpus import GPUS, known_gpu
from dinotrain.train.infra.memory import MemoryEstimate
from tests.support.paths import ROOT

LARGE = "recipe=dinov3_7b cluster.nodes=32"
RESULTS = ROOT / "benchmarks/results"


def timed(overrides):
    config = load_config(overrides.split())
    gpu = planned_gpu(config)
    return step_time(MemoryEstimate(config, planned_world(config), gpu and gpu[0], None))


def plan(overrides):
    """Or the refusal."""
    try:
        return make_plan(load_config(overrides.split()))
    except UserError as error:
        return f"refused: {error}"


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("dinov3_vitl16/1", "recipe=dinov3_vitl16 batch.size=64"),
        ("dinov3_vitl16/8", "recipe=dinov3_vitl16 batch.size=512"),
        ("dinov3_vitl16/8/float8", "recipe=dinov3_vitl16 batch.size=512 compute.float8=rowwise"),
        ("dinov3_vitl16/8/tensorwise", "recipe=dinov3_vitl16 batch.size=512 compute.float8=tensorwise"),
        ("dinov3_vits16/8", "recipe=dinov3_vitl16 batch.size=512 model=vit_s"),
        ("dinov3_7b/256", LARGE),
        ("dinov3_7b/256/sm_80", f"{LARGE} compute.float8=none"),  # its times are an H100's too
    ],
)
def test_the_compute_time_is_the_ledgers(case, overrides):
    ledger = json.loads((RESULTS / "gpu-compile.json").read_text())["cases"][case]
    assert 1e3 * timed(overrides).compute == pytest.approx(ledger["modelled_ms"], rel=0.05)


def test_the_plan_says_how_much_float8_would_save():
    cases = json.loads((RESULTS / "gpu-compile.json").read_text())["cases"]
    traced = 1 - cases["dinov3_vitl16/8/float8"]["modelled_ms"] / cases["dinov3_vitl16/8"]["modelled_ms"]
    shown = re.search(r"rowwise would shorten the job by an estimated (\d+)%", plan("recipe=dinov3_vitl16"))
    assert int(shown[1]) == pytest.approx(100 * traced, abs=3)


@pytest.mark.parametrize(
    "overrides",
    [
        "compute.float8=rowwise",
        "cluster.card=A100",
        "compute.precision=float32",
        "compute.device=cpu",
        "compute.kernels=[]",  # torchao's casts cost what its products save
        "data.workers=1",  # the loader is the limit
        "model=vit_ti",
        "model.dim=1000 model.heads=10",
    ],
)
def test_float8_is_not_suggested_where_it_cannot_help(overrides):
    shown = plan(f"recipe=dinov3_vitl16 {overrides}")
    assert "refused" not in shown and "would shorten" not in shown


def test_float8_halves_the_weights_that_are_gathered():
    def gathered(*overrides):
        config = load_config([*LARGE.split(), *overrides])
        return MemoryEstimate(config, planned_world(config), planned_gpu(config).info, None).gathered_in_a_step()

    assert gathered() / gathered("compute.float8=none") == pytest.approx(0.5, abs=0.02)
    assert gathered("compute.kernels=[]") == gathered("compute.float8=none")


@pytest.mark.parametrize(
    ("faster", "slower", "part"),
    [
        ("compute.float8=none", "compute.precision=float32", "compute"),
        ("", "compute.float8=none", "compute"),
        ("compute.recompute=none", "compute.recompute=selective", "compute"),
        ("compute.recompute=selective", "compute.recompute=full", "compute"),
        ("", "compute.compile=false", "compute"),
        ("cluster.card=B200", "cluster.card=H200", "compute"),
        ("cluster.card=H200", "", "compute"),
        (
            "batch.size=16384 cluster.network_gbit=10 compute.sharding=hybrid",
            "batch.size=16384 cluster.network_gbit=10",
            "communication",
        ),
        ("", "cluster.network_gbit=25", "communication"),
        ("", "cluster.link_gb_s=32", "communication"),
        ("crops.local_count=64 model=vit_ti", "crops.local_count=64 model=vit_ti cluster.cpus_per_rank=2", "loader"),
    ],
)
def test_each_setting_moves_the_time_the_right_way(faster, slower, part):
    quick, slow = timed(f"{LARGE} {faster}"), timed(f"{LARGE} {slower}")
    assert quick.range[0] < slow.range[0] and quick.range[1] < slow.range[1] and slow.limit == part


def test_any_gpu_can_be_planned_for_under_its_own_name():
    small = "recipe=dinov3_vits16"
    for name, spec in GPUS.items():
        shown = plan(f"{small} cluster.card={name.replace(' ', '-')}")
        assert f"a rank of {spec.gib:.0f} " in shown and "an estimated" in shown
    assert "float32" in plan(f"{small} cluster.card=T4")
    assert "GPU with the speed of H100" in plan(f"{small} cluster.card_gib=24")
    assert "describe it with cluster.card_gib, cluster.card_tflops" in plan(f"{small} cluster.card=MI300X")
    described = "cluster.card=Mine cluster.card_gib=80 cluster.card_tflops=989 cluster.card_memory_gb_s=3350"
    assert timed(f"{small} {described}").compute == timed(small).compute
    names = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090", "NVIDIA RTX A1000"
    assert list(map(known_gpu, names)) == ["A100 40GB", "H100", "RTX 4090", None]


def test_a_benchmark_of_the_site_comes_before_the_model(tmp_path):
    report = json.loads((RESULTS / "cpu-throughput.json").read_text())
    row, overrides = report["rows"]["default"], "recipe=dinov3_vits16 batch.micro=16 cluster.ranks_per_node=1"
    overrides += f" cluster.benchmark={tmp_path / 'bench.json'}"
    for card, device in ((None, "cpu"), ("NVIDIA H100 80GB HBM3", "cuda")):
        row["device"] = device
        (tmp_path / "bench.json").write_text(json.dumps(report | {"card": card}))
        same, large, double = (timed(f"{overrides} compute.device={device} batch.size={size}") for size in (16, 32, 64))
        assert same.compute == pytest.approx(row["step_s"] - row["phase_s"]["data"])
        assert double.compute == pytest.approx(2 * large.compute, rel=0.05)
    assert "was measured on NVIDIA H100" in plan(f"{overrides} cluster=a100")
    (tmp_path / "bench.json").write_text("{}")
    assert "is not the JSON of `make bench`" in plan(overrides)


@pytest.mark.parametrize("seed", range(30))
def test_every_piece_of_advice_gives_a_plan_that_fits(seed):
    rng = random.Random(seed)
    options = {
        "recipe": ["dinov3_7b", "dinov3_vitl16", "dinov2_vitg14", "ibot_vits16", "dino_vits16", "dinov3_7b_highres"],
        "cluster.nodes": [1, 1, 2, 3, 5, 32],
        "cluster.gpus_per_node": [1, 4, 8],
        "cluster.card": ["T4", "RTX4090", "A100-40GB", "H100"],
        "compute.sharding": ["hybrid", "full", "replicate"],
        "batch.size": [192, 768, 3072, 49152],
    }
    overrides = " ".join(f"{key}={rng.choice(values)}" for key, values in options.items())
    shown = plan(overrides)
    advice = re.findall(r"With (the same|another) result, this fits: (.*?)\.(?: |$)", shown, re.MULTILINE)
    assert advice or "No setting" in shown or not re.search("refused|will not fit", shown)
    for result, remedy in advice:
        assert not re.search("refused|will not fit", plan(f"{overrides} {remedy}"))
        assert ("batch." in remedy) == (result == "another")


def test_three_nodes_of_four_gpus_get_a_micro_batch_or_are_told_one(capsys):
    site = ["cluster.nodes=3", "cluster.gpus_per_node=4", "batch.size=960"]
    assert main(["plan", "recipe=dino_vits16", *site]) == 0
    assert "12 ranks × 2 accumulated × 40" in capsys.readouterr().out
    for overrides in (["recipe=dinov3_vitl16"], ["recipe=dino_vits16", "batch.micro=64"]):
        assert main(["plan", *overrides, *site]) == 2
        assert "this fits: batch.micro=40." in capsys.readouterr().err


def test_a_resnet_gets_advice_that_fits_and_knows_of_its_batch_norm():
    shown = plan("recipe=dino_resnet50 cluster.card=T4 cluster.gpus_per_node=4 batch.micro=128")
    assert "With another result, this fits: batch.micro=" in shown and "same result" not in shown
    assert main(["plan", "recipe=dino_resnet50", "cluster.nodes=3", "cluster.gpus_per_node=4", "batch.size=960"]) == 2


def test_idle_gpus_and_endless_passes_are_warned_of(photos):
    shown = plan(f"recipe=dinov3_vitl16 batch.size=128 data.path={photos} run.steps=125000")
    assert "6 of a node's 8 GPUs get no work. With another result, this fits: batch.micro=16." in shown
    assert "666,667 passes over 24 images" in shown


def test_a_slow_network_is_named_with_what_to_look_at():
    assert "fast enough" in next(judge_network(66e9, 300, 0.9))
    assert re.search("too slow.*NCCL_IB_HCA", next(judge_network(66e9, 10, 7)))
