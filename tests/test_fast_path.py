"""Each way of computing the step against the plain one: float32, eager, unpacked, whole logits."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from dinotrain.distributed.dtensors import local
from dinotrain.distributed.ranks import World
from dinotrain.optim.schedules import values_at
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.train.state import TrainState
from tests.helpers import AT_PEAK_LR, batches_for, lone_state, step_with_gradients, toy_config
from tests.reference_case import Case
from tests.test_reference import CASES, replay

RECIPES = {
    "dinov3": ["dinov3_7b", "model.layer_scale=0.5", "model.qkv_bias=masked_key", "schedule.gram_weight.peak=1"],
    "ibot": ["ibot_vits16"],
}
PLAIN = ["model.dim=128", "compute.precision=float32", "compute.compile=false", "compute.keep_logits_mib=0"]
REFERENCES = ["compute.packed=false", "compute.chunked_loss=false"]
REAL_LENGTHS = ["crops.global_size=56", "crops.local_size=24"]  # PyTorch chooses attention kernels by length
BF16, COMPILED = "compute.precision=bf16", "compute.compile=true"
FOR_FLOAT8 = BF16, "model.qkv_bias=none", "model.ffn_align=16"
# Of the worst tensor's gradient. Rounding alone gives up to 3.6% in bf16, and 15% in float8 against bf16.
BF16_LIMIT, FLOAT8_LIMIT = 0.05, 0.2
SCALE_LIMIT = 0.045  # rounding alone gives up to 3.2% in float8


def two_steps(recipe, photos, *words, mistake=None):
    """The losses, and the first step's gradients."""
    config = toy_config(*RECIPES[recipe], *AT_PEAK_LR, "schedule.lr.peak=1e-4", *PLAIN, *words)
    losses, gradients = [], []
    with lone_state(config) as state:
        if mistake:
            mistake(state)
        for step in range(2):
            now = values_at(config, step, 24)
            results, own = step_with_gradients(state, batches_for(state, photos, step), now)
            losses.append(float(results["loss"]))
            gradients.append(own)
        assert {tensor.dtype for tensor in (*state.tensors().values(), *gradients[0].values())} == {torch.float32}
    return losses, gradients[0]


def worst_error(found, wanted):
    """Tensor by tensor, so that no large gradient hides a wrong small one."""
    return max(float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in wanted)


def worst_scale_error(found, wanted):
    """Of the blocks' matrices, along the true gradient. Rounding averages out there, and a mistake does not."""
    names = [name for name in wanted if ".blocks." in name and wanted[name].ndim == 2]
    return max(abs(float((found[name] * wanted[name]).sum() / wanted[name].square().sum()) - 1) for name in names)


def assert_matches_plain(recipe, photos, device, *words, shape=()):
    loss_limit, gradient_limit = (5e-2, BF16_LIMIT) if BF16 in words else (1e-4, 1e-3)
    losses, gradient = two_steps(recipe, photos, f"compute.device={device}", *words, *shape)
    plain_losses, plain_gradient = two_steps(recipe, photos, *REFERENCES, *shape)
    assert losses == pytest.approx(plain_losses, abs=loss_limit)
    assert worst_error(gradient, plain_gradient) < gradient_limit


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
    words = FOR_FLOAT8
    if device == "cuda":
        words += COMPILED, "compute.recompute=selective"
    losses, gradient = two_steps("dinov3", photos, f"compute.device={device}", *words, f"compute.float8={scaling}")
    bf16_losses, bf16_gradient = two_steps("dinov3", photos, *words[:3])
    assert losses == pytest.approx(bf16_losses, abs=0.1)
    assert 0.01 < worst_error(gradient, bf16_gradient) < FLOAT8_LIMIT
    assert worst_scale_error(gradient, bf16_gradient) < SCALE_LIMIT


def with_a_wrong_scale(state):
    """One product's backward pass is 7% off, as with 480 taken for the largest float8 value, which is 448."""

    def spoil(layer, inputs, output):
        output.register_hook(lambda grad: grad * (480 / 448))

    state.student.backbone.blocks[0].ffn.down.register_forward_hook(spoil)


@pytest.mark.parametrize(
    ("words", "plain", "error", "limit"),
    [
        ((BF16,), REFERENCES, worst_error, BF16_LIMIT),
        ((*FOR_FLOAT8, "compute.float8=rowwise"), FOR_FLOAT8, worst_scale_error, SCALE_LIMIT),
    ],
    ids=["bf16", "float8"],
)
def test_a_small_mistake_exceeds_the_limit(photos, words, plain, error, limit):
    _, spoilt = two_steps("dinov3", photos, *words, mistake=with_a_wrong_scale)
    assert error(spoilt, two_steps("dinov3", photos, *plain)[1]) > limit


@pytest.mark.slow
def test_compiled_on_the_cpu(photos):
    assert_matches_plain("dinov3", photos, "cpu", COMPILED, "compute.recompute=selective")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "words"),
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
def test_compiled_and_fused_on_the_gpu(recipe, photos, words):
    assert_matches_plain(recipe, photos, "cuda", *words, shape=REAL_LENGTHS)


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
