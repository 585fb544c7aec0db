import pytest
import torch

from dinotrain import UserError
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.ranks import World
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.runtime import choose_runtime

H100, V100, P100 = GpuInfo("H100", (9, 0)), GpuInfo("V100", (7, 0)), GpuInfo("P100", (6, 0))
FOUR_NODES = World(rank=11, size=32, local_rank=3, local_size=8)


def choose(gpu, *overrides, world=None):
    return choose_runtime(load_config(["recipe=dinov3_vitl16", *overrides]), world or World(), gpu)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)


def test_a_cpu_needs_no_flags_and_no_compiler(no_compiler):
    runtime = choose(None)
    assert (runtime.compile, runtime.notices) == (False, ())


def test_a_modern_card_gets_the_fast_path():
    runtime = choose(H100, world=FOUR_NODES)
    assert (runtime.dtype, runtime.compile, runtime.shard_size) == (torch.bfloat16, True, 8)
    assert runtime.device == torch.device("cuda", 3)
    assert runtime.workers.count > 0 and runtime.workers.pin_memory


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_card_without_bf16_is_told_what_it_gets(precision):
    runtime = choose(V100, f"compute.precision={precision}")
    assert runtime.dtype == torch.float32
    assert "V100 has no bf16, so the run is in float32" in runtime.notices[0]


def test_a_card_that_cannot_compile_runs_eagerly_and_says_so(no_compiler):
    for gpu, reason in ((P100, "too old"), (H100, "no compiler")):
        assert not choose(gpu).compile
        assert reason in choose(gpu).notices[-1]
        with pytest.raises(UserError, match=reason):
            choose(gpu, "compute.compile=true")


@pytest.mark.parametrize(
    ("word", "size"), [("compute.sharding=full", 32), ("compute.sharding=replicate", 1), ("compute.shard_size=16", 16)]
)
def test_shard_sizes(word, size):
    assert choose(H100, word, world=FOUR_NODES).shard_size == size


@pytest.mark.parametrize(
    ("gpu", "overrides", "ranks", "message"),
    [
        (H100, [], 24, "ranks in [1, 2, 4, 8, 16, 32], or batch.size=1536"),
        (H100, [], 256, "or batch.micro=8"),
        (H100, ["compute.shard_size=3"], 8, "must divide the 8 ranks"),
        (None, ["compute.attention=varlen"], 1, "no CPU kernel"),
        (H100, ["compute.attention=bmm"], 1, "is for a CPU"),
        (V100, ["compute.attention=varlen"], 1, "needs bf16"),
    ],
)
def test_refusals_say_what_would_work(gpu, overrides, ranks, message):
    with pytest.raises(UserError) as caught:
        choose(gpu, *overrides, world=World(size=ranks))
    assert message in str(caught.value)


def test_the_7b_recipe_takes_float8_on_an_h100_and_says_that_an_a100_gets_bf16():
    config = load_config(["recipe=dinov3_7b"])
    on_h100, on_a100 = (choose_runtime(config, World(), gpu) for gpu in (H100, GpuInfo("A100", (8, 0))))
    assert (on_h100.float8, on_a100.float8, on_a100.dtype) == ("rowwise", None, torch.bfloat16)
    assert "on A100 the linear maps are in bf16" in on_a100.notices[-1]
