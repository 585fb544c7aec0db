"""The trainer with our kernels on, against the plain path; and the layers that must not be fused away."""

import io

import pytest
import torch
from PIL import Image
from torch import nn

from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SAMPLE_TRAIN
from dinotrain.kernels.compiled import compile_static
from dinotrain.kernels.fuse import fuse_block
from dinotrain.models.block import Block
from dinotrain.models.drop_path import DropPath
from dinotrain.models.packing import Packing
from dinotrain.optim.mixed_precision import Bf16Weights
from dinotrain.optim.schedules import values_at
from dinotrain.train.step import train_step
from tests.support.plain_step import BF16, COMPILED, REAL_LENGTHS, assert_matches_plain
from tests.support.processes import torchrun
from tests.support.run_outputs import losses
from tests.support.steps import batches_for, lone_state
from tests.support.tensors import TRITON_DEVICES, assert_same, randomise
from tests.support.toy import AT_PEAK_LR, toy_config

TUNED = "compute.kernels=[norm,gelu,rope,adamw]"
PLAIN = "compute.kernels=[]", "compute.attention=math", "compute.packed=false", "compute.chunked_loss=false"
LAYERS = ["norm1", "attn", "attn.qkv", "attn.proj", "norm2", "ffn", "ffn.up", "ffn.down"]


def assert_same_losses(run, other, limit):
    assert len(losses(run)) == 4
    torch.testing.assert_close(losses(run), losses(other), atol=limit, rtol=0)


@pytest.mark.parametrize("device", TRITON_DEVICES)
def test_training_with_every_kernel_gives_the_plain_losses(train, overrides_for, tmp_path, device):
    """On real images; across a save and a resume; and on the CPU also on two ranks."""
    (images := tmp_path / "images").mkdir()
    sample = open_source(SAMPLE_TRAIN, "data.path")
    for index in range(16):
        Image.open(io.BytesIO(sample.fetch(index))).save(images / f"{index}.png")
    settings = [
        *AT_PEAK_LR,
        f"data.path={images}",
        "run.steps=4",
        "model.layer_scale=0.5",
        "batch.size=4",
        "batch.micro=2",
    ]
    settings += ["model.drop_path=0.3", "compute.precision=float32", "compute.compile=false"]
    plain = train("plain", *settings, *PLAIN)
    train("one", *settings, TUNED, f"compute.device={device}", "run.stop_at=2")
    one = train("one", *settings, TUNED, f"compute.device={device}")
    assert "kernels: norm, gelu, rope, adamw" in (one / "train.log").read_text()
    assert_same_losses(one, plain, 1e-4)
    if device == "cpu":
        torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *settings, TUNED))
        assert_same_losses(tmp_path / "two", plain, 1e-4)


@pytest.mark.parametrize("device", TRITON_DEVICES)
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [("dinov3", [BF16, "compute.recompute=selective"]), ("ibot", ["compute.recompute=full"])],
    ids=["dinov3", "ibot"],
)
def test_the_kernels_give_the_plain_gradients(recipe, photos, device, overrides):
    assert_matches_plain(
        recipe, photos, device, TUNED, *overrides, shape=["model.dim=64", "batch.size=2", "batch.micro=2"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["sdpa", "varlen"])
def test_the_kernels_compiled_on_the_gpu(photos, attention):
    overrides = TUNED, COMPILED, BF16, f"compute.attention={attention}"
    assert_matches_plain("dinov3", photos, "cuda", *overrides, shape=REAL_LENGTHS)


@pytest.mark.slow
def test_float8_all_gather_changes_only_the_rounding(overrides_for, tmp_path):
    settings = *AT_PEAK_LR, "run.steps=4", BF16, "compute.float8=tensorwise", "model.layer_scale=0.5"
    for name, gathers in (("bf16", False), ("float8", True)):
        torchrun(2, "-m", "dinotrain", "train", *overrides_for(name, *settings, f"compute.float8_all_gather={gathers}"))
    assert losses(tmp_path / "float8") != losses(tmp_path / "bf16")
    assert_same_losses(tmp_path / "float8", tmp_path / "bf16", 0.1)


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *arguments):
        return 2 * self.layer(*arguments)


def doubled_by(how, block, name):
    layer = block.get_submodule(name)
    if how == "hook":
        layer.register_forward_hook(lambda layer, inputs, output: 2 * output)
    elif how == "wrapper":
        block.set_submodule(name, Doubled(layer))
    elif how == "forward":
        layer.forward = lambda *arguments, forward=layer.forward: 2 * forward(*arguments)
    else:
        last_layer = {"attn": "attn.proj", "ffn": "ffn.down"}.get(name, name)
        for weight in block.get_submodule(last_layer).parameters():
            weight.data *= 2


def tuned_block(device):
    torch.manual_seed(0)
    block = randomise(Block(toy_config("dinov3_vits16", "model.qkv_bias=full").model)).to(device)
    fuse_block(block, ["norm", "gelu", "rope"])
    return block


def output_and_gradient(block, device):
    torch.manual_seed(1)
    x, angles = torch.randn(10, 32).to(device).requires_grad_(), torch.randn(5, 8).to(device)
    layout = Packing(((2, 5),)), [torch.stack([angles.cos(), angles.sin()], 1)]
    drop_path = DropPath(scale=torch.rand(10, 1).to(device))
    outputs = [
        block(x, *layout, (DropPath(), DropPath()), None),
        block(x, *layout, (drop_path, drop_path), None),
        block(x, *layout, (drop_path, drop_path), torch.tensor([0, 5], device=device)),
    ]
    with torch.no_grad():
        without_gradients = block(x, *layout, (DropPath(), DropPath()), None)
    return outputs, without_gradients, torch.autograd.grad(torch.cat(outputs).square().sum(), x)


@pytest.mark.parametrize("device", TRITON_DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_hooked_or_wrapped_layer_is_called(name, device):
    results = []
    for how in ("weights", "hook", "wrapper", "forward"):
        doubled_by(how, block := tuned_block(device), name)
        results.append(output_and_gradient(block, device))
        torch.testing.assert_close(results[-1], results[0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("device", TRITON_DEVICES)
def test_a_hook_is_called_although_a_plain_block_was_compiled_first(device):
    plain, hooked, wanted = (tuned_block(device) for _ in range(3))
    doubled_by("hook", hooked, "ffn.up")
    doubled_by("weights", wanted, "ffn.up")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for block in (plain, hooked):
            block.forward = compile_static(block.forward)
            found = output_and_gradient(block, device)
    torch.compiler.reset()
    torch.testing.assert_close(found, output_and_gradient(wanted, device), atol=1e-3, rtol=1e-4)


def test_a_lone_rank_in_bf16_computes_what_fsdp_would(photos):
    states = []
    for keep_mib in (0, 100):
        config = toy_config("dinov3_vits16", *AT_PEAK_LR, BF16, f"compute.keep_weights_mib={keep_mib}")
        with lone_state(config) as state:
            assert (Bf16Weights.of(state.student) is not None) == bool(keep_mib)
            for step in range(3):
                train_step(state, batches_for(state, photos, step), values_at(config, step, 24))
            states.append({name: getattr(one, "_local_tensor", one) for name, one in state.tensors().items()})
    assert_same(*states)


def test_kernels_are_refused_where_triton_cannot_run(refusal, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "only with TRITON_INTERPRET=1" in refusal("run", TUNED)
    assert "a list out of norm, gelu" in refusal("run", "compute.kernels=[flash]")
