"""The CPU's fast paths against plain PyTorch, and the choice of bf16."""

import pytest
import torch
import torch.nn.functional as F

from dinotrain.cli.entry import main
from dinotrain.config.network import BackboneSpec
from dinotrain.distributed.ranks import World
from dinotrain.kernels import cpu_cache, onednn
from dinotrain.kernels.bmm_attention import bmm_attention
from dinotrain.kernels.fuse import fuse_backbone
from dinotrain.models.vit import ViT
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.train.infra.runtime import choose_runtime
from tests.support.plain_step import BF16, BF16_LIMIT, two_steps, worst_error
from tests.support.plugged import write_plugin
from tests.support.run_outputs import records, weights
from tests.support.tensors import assert_same, randomise, relative_error

CAPABILITIES = dict(torch.cpu.get_capabilities())
needs_onednn = pytest.mark.skipif(not CAPABILITIES.get("avx2"), reason="oneDNN is used on x86 only")
needs_bf16 = pytest.mark.skipif(not CAPABILITIES.get("avx512_bf16"), reason="this processor has no bf16")
AUTO = "compute.precision=auto"


@pytest.fixture
def processor(monkeypatch):
    def pretend(**flags):
        capabilities = CAPABILITIES | {"avx512_bf16": False, "amx_bf16": False} | flags
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)

    return pretend


@pytest.fixture
def as_if_large(monkeypatch):
    """Toy sizes then take oneDNN, and several tiles of which the last is short."""
    monkeypatch.setattr(onednn, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(cpu_cache, "_BYTES_PER_THREAD", 1500)


def numerics(run):
    return newest_listed(RunFolder(run)).config.record.numerics


@pytest.mark.parametrize(
    ("flags", "dtype", "attention"),
    [
        ({"avx512_bf16": True}, torch.bfloat16, "bmm"),
        ({"amx_bf16": True}, torch.bfloat16, "bmm"),
        ({}, torch.float32, "sdpa"),
    ],
)
def test_a_new_run_takes_bf16_where_the_processor_has_it(processor, flags, dtype, attention):
    processor(**flags)
    runtime = choose_runtime(load_config(["recipe=demo"]), World(), None)
    assert (runtime.dtype, runtime.attention, runtime.notices) == (dtype, attention, ())


def test_a_resume_keeps_float32_on_a_processor_with_bf16(processor, train):
    processor()
    whole, run = train("whole", AUTO, "run.steps=3"), train("run", AUTO, "run.steps=3", "run.stop_at=1")
    processor(avx512_bf16=True)
    train("run", AUTO, "run.steps=3", "run.stop_at=2")
    assert main(["train", f"run.dir={run}"]) == 0
    assert_same(weights(run), weights(whole))
    assert "the run stays in float32; compute.precision=bf16" in (run / "train.log").read_text()


def test_a_cpu_does_not_emulate_float8_unasked(processor):
    processor(avx512_bf16=True)
    runtime = choose_runtime(load_config(["recipe=dinov3_7b"]), World(), None)
    assert (runtime.dtype, runtime.float8) == (torch.bfloat16, None)
    assert "a CPU only emulates float8" in runtime.notices[0]


def test_a_layer_of_a_plug_in_that_needs_float32_still_trains(processor, train, tmp_path):
    body = """
@dinotrain.register("widened")
class Widened(dinotrain.Model):
    def modify(self, backbone):
        backbone.blocks[0].ffn.up.register_forward_hook(lambda layer, inputs, output: output.float())
"""
    processor(avx512_bf16=True)
    run = train("run", AUTO, write_plugin(tmp_path, body), "ext.widened.enabled=true", "run.steps=1")
    assert numerics(run) == "float32"


@needs_bf16
def test_a_run_in_bf16_resumes_exactly_and_keeps_bf16_elsewhere(processor, train):
    whole, run = train("whole", AUTO, "run.stop_at=3"), train("run", AUTO, "run.stop_at=1")
    assert_same(weights(train("run", AUTO, "run.stop_at=3")), weights(whole))
    processor()
    assert numerics(train("run", AUTO, "run.stop_at=4")) == "bfloat16"
    assert numerics(train("run", "compute.precision=float32", "run.stop_at=5")) == "float32"
    assert numerics(run) == "float32"


@needs_bf16
def test_a_cpu_scores_a_run_in_float32_unless_bf16_was_asked_for(train):
    def first_scores(precision):
        run = train(precision, f"compute.precision={precision}", "eval.holdout=0.3", "run.steps=1")
        return records(run / "eval.jsonl")[0]

    assert first_scores("auto") == first_scores("float32") != first_scores("bf16")


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_bf16)], ids=str)
@pytest.mark.parametrize(("inputs", "outputs", "has_bias"), [(24, 40, True), (40, 24, False)])
def test_onednn_equals_a_linear_layer(as_if_large, dtype, inputs, outputs, has_bias):
    shapes = [(33, inputs), (outputs, inputs), (outputs,)][: 2 + has_bias]
    tensors = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    grad = torch.randn(33, outputs).to(dtype)
    found, wanted = onednn.linear(*tensors), F.linear(*tensors)
    assert type(found.grad_fn).__name__ == "_LinearBackward"
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, tensors, grad), torch.autograd.grad(wanted, tensors, grad))


@needs_onednn
def test_onednns_gelu_is_the_exact_one(as_if_large):
    x, weight, bias = torch.randn(33, 24), torch.randn(40, 24) / 3, torch.randn(40)
    with torch.no_grad():
        torch.testing.assert_close(onednn.linear_gelu(x, weight, bias), F.gelu(F.linear(x, weight, bias)))


@pytest.mark.parametrize("tokens", [16, 32, 41], ids=["kept", "whole vectors", "computed again"])
def test_bmm_attention_has_the_gradients_of_sdpa(as_if_large, tokens):
    qkv, grad = torch.randn(3, 5, tokens, 2, 4, requires_grad=True), torch.randn(5, tokens, 2, 4)
    found = bmm_attention(*qkv)
    wanted = F.scaled_dot_product_attention(*qkv.transpose(2, 3)).transpose(1, 2)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, qkv, grad), torch.autograd.grad(wanted, qkv, grad))


@needs_onednn
@pytest.mark.parametrize("qkv_bias", ["none", "masked_key"])
def test_a_vit_with_paired_channels_equals_the_plain_one(as_if_large, qkv_bias):
    spec = BackboneSpec(dim=32, depth=2, heads=2, patch_size=4, position="rope", registers=1, qkv_bias=qkv_bias)
    model, crops = randomise(ViT(spec)), (torch.randn(3, 3, 16, 12), torch.randn(5, 3, 8, 8))

    def results():
        cls, patches = model(*crops)
        loss = cls.sin().sum() + patches.sin().sum()
        return cls, patches, *torch.autograd.grad(loss, list(model.blocks.parameters()))

    wanted = results()
    fuse_backbone(model, "bmm", cpu_paths=True)
    assert max(map(relative_error, results(), wanted)) < 1e-4


@pytest.mark.parametrize(
    "overrides", [[], ["compute.recompute=selective"], pytest.param([BF16], marks=needs_bf16)], ids=str
)
def test_the_step_in_tiles_equals_the_plain_one(photos, request, overrides):
    plain = two_steps("dinov3", photos, "compute.packed=false", "compute.chunked_loss=false")
    request.getfixturevalue("as_if_large")
    losses, gradients = two_steps("dinov3", photos, "compute.attention=bmm", *overrides)
    assert losses == pytest.approx(plain[0], abs=5e-2 if BF16 in overrides else 1e-4)
    assert worst_error(gradients, plain[1]) < (BF16_LIMIT if BF16 in overrides else 1e-3)
