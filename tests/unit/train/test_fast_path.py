"""Each way of computing the step against the plain one: float32, eager, unpacked, whole logits."""

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from dinotrain.distributed.dtensors import local
from dinotrain.distributed.ranks import World
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.train.state import TrainState
from tests.support.plain_step import (
    BF16,
    BF16_LIMIT,
    COMPILED,
    FLOAT8_LIMIT,
    REAL_LENGTHS,
    RECIPES,
    REFERENCES,
    assert_matches_plain,
    two_steps,
    worst_error,
)
from tests.support.reference_case import Case
from tests.support.reference_steps import CASES, replay

FOR_FLOAT8 = BF16, "model.qkv_bias=none", "model.ffn_align=16"
SCALE_LIMIT = 0.045  # rounding alone gives up to 3.2% in float8


def worst_scale_error(found, wanted):
    """Of the blocks' matrices, along the true gradient. Rounding averages out there, and a mistake does not."""
    names = [name for name in wanted if ".blocks." in name and wanted[name].ndim == 2]
    return max(abs(float((found[name] * wanted[name]).sum() / wanted[name].square().sum()) - 1) for name in names)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "word",
    [
        BF16,
        "compute.recompute=selective",
        "compute.recompute=full",
        "compute.loss_chunk_mib=0.001",
    ],
)
def test_eager_switches(recipe, photos, device, word):
    assert_matches_plain(recipe, photos, device, word)


def test_kept_teacher_logits(photos, device):
    assert_matches_plain("dinov3", photos, device, "compute.keep_logits_mib=1")


@pytest.mark.parametrize("scaling", ["rowwise", "tensorwise"])
def test_float8(photos, device, scaling):
    overrides = FOR_FLOAT8
    if device == "cuda":
        overrides += COMPILED, "compute.recompute=selective"
    losses, gradient = two_steps("dinov3", photos, f"compute.device={device}", *overrides, f"compute.float8={scaling}")
    bf16_losses, bf16_gradient = two_steps("dinov3", photos, *overrides[:3])
    assert losses == pytest.approx(bf16_losses, abs=0.1)
    assert 0.01 < worst_error(gradient, bf16_gradient) < FLOAT8_LIMIT
    assert worst_scale_error(gradient, bf16_gradient) < SCALE_LIMIT


def with_a_wrong_scale(state):
    """One product's backward pass is 7% off, as with 480 taken for the largest float8 value, which is 448."""

    def spoil(layer, inputs, output):
        output.register_hook(lambda grad: grad * (480 / 448))

    state.student.backbone.blocks[0].ffn.down.register_forward_hook(spoil)


@pytest.mark.parametrize(
    ("overrides", "plain", "error", "limit"),
    [
        ((BF16,), REFERENCES, worst_error, BF16_LIMIT),
        ((*FOR_FLOAT8, "compute.float8=rowwise"), FOR_FLOAT8, worst_scale_error, SCALE_LIMIT),
    ],
    ids=["bf16", "float8"],
)
def test_a_small_mistake_exceeds_the_limit(photos, overrides, plain, error, limit):
    _, spoilt = two_steps("dinov3", photos, *overrides, mistake=with_a_wrong_scale)
    assert error(spoilt, two_steps("dinov3", photos, *plain)[1]) > limit


@pytest.mark.slow
def test_compiled_on_the_cpu(photos):
    assert_matches_plain("dinov3", photos, "cpu", COMPILED, "compute.recompute=selective")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("dinov3", [COMPILED]),
        ("ibot", [COMPILED, BF16]),
        *(("dinov3", [BF16, f"compute.attention={name}"]) for name in ("varlen", "xformers")),
        *(
            ("dinov3", [COMPILED, BF16, "compute.recompute=selective", f"compute.attention={name}"])
            for name in ("sdpa", "varlen", "xformers")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(word.removeprefix("compute.") for word in value),
)
def test_compiled_and_fused_on_the_gpu(recipe, photos, overrides):
    assert_matches_plain(recipe, photos, "cuda", *overrides, shape=REAL_LENGTHS)


def test_only_full_activation_checkpointing_repeats_matrix_products(photos):
    flops = {}
    for mode in ("none", "selective", "full"):
        with FlopCounterMode(display=False) as counter:
            two_steps("dinov3", photos, f"compute.recompute={mode}")
        flops[mode] = counter.get_total_flops()
    assert flops["none"] == flops["selective"] < flops["full"]


def test_a_rank_of_256_allocates_only_its_shards_of_7b():
    config, world = load_config(["recipe=dinov3_7b", "model.depth=1"]), World(size=256, local_size=8)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=256)
    try:
        state = TrainState(config, choose_runtime(config, world, None)).tensors().values()
        held = sum(local(tensor).untyped_storage().nbytes() for tensor in state)
        assert held == pytest.approx(sum(4 * tensor.numel() for tensor in state) / 256, rel=0.05)
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_gpu_matches_the_official_trainer(path):
    replay(Case(path), "cuda")
