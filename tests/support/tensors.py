"""Making and comparing the tensors of models."""

import pytest
import torch

# A process runs Triton either in the interpreter or on its GPU.
TRITON_DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * (not torch.cuda.is_available())]


def randomise(module):
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.normal_(1 if "norm" in name or "gamma" in name else 0, 0.15)
    return module


def tokens(backbone, images):
    cls, patches = backbone(images)
    return torch.cat([cls[:, None], patches], 1)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def relative_error(found, wanted):
    found, wanted = found.detach(), wanted.detach()
    return float((found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-30))


def part(state, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
