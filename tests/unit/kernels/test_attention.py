import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.kernels.attention import attend_dense, build_packing
from dinotrain.kernels.fuse import fuse_backbone
from dinotrain.models.vit import ViT
from dinotrain.train.infra.runtime import configure_torch
from tests.support.tensors import relative_error

GROUPS = ((3, 201), (5, 41))  # real lengths, because PyTorch chooses its kernel by them
SHOULD_USE_CUDNN = varlen._should_use_cudnn  # before any deterministic run in this process has replaced it
TOKENS = 3 * 201 + 5 * 41
CPU = torch.device("cpu")


def attend(q, k, v, packing):
    return packing.attend(q, k, v)


def outputs_and_gradients(function, qkv, layout):
    qkv = qkv.detach().requires_grad_()
    output = function(*qkv.unbind(1), layout)
    probe = torch.linspace(-1, 1, output.numel(), device=qkv.device).view(output.shape).sin()
    return output.detach().float(), torch.autograd.grad((output * probe).sum(), qkv)[0].float()


@pytest.mark.parametrize(
    ("backend", "device", "dtype", "limit"),
    [
        ("sdpa", "cpu", torch.float32, 1e-5),
        ("sdpa", "cpu", torch.bfloat16, 3e-2),
        ("bmm", "cpu", torch.float32, 1e-5),
        ("bmm", "cpu", torch.bfloat16, 3e-2),
        pytest.param("sdpa", "cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
        *(
            pytest.param(name, "cuda", torch.bfloat16, 3e-2, marks=pytest.mark.gpu)
            for name in ("sdpa", "varlen", "xformers")
        ),
    ],
)
def test_back_end_equals_dense_attention_under_a_block_diagonal_mask(backend, device, dtype, limit):
    qkv = torch.randn(TOKENS, 3, 2, 64, device=device).to(dtype)
    layout = build_packing(GROUPS, backend, qkv.device)
    found = outputs_and_gradients(attend, qkv, layout)
    wanted = outputs_and_gradients(attend_dense, qkv.float(), layout)
    assert max(map(relative_error, found, wanted)) < limit


def test_bmm_keeps_its_precision_where_keys_share_a_large_offset():
    qkv = torch.randn(TOKENS, 3, 2, 64)
    qkv[:, :2] += 4  # scores near 128, between which bf16 has steps of 1
    qkv, layout = qkv.bfloat16(), build_packing(GROUPS, "bmm", CPU)
    found, wanted = attend(*qkv.unbind(1), layout), attend_dense(*qkv.float().unbind(1), layout)
    assert (found - wanted).norm() / wanted.norm() < 0.03


def test_dense_attention_keeps_crops_apart():
    qkv, layout = torch.randn(TOKENS, 3, 2, 8), build_packing(GROUPS, "sdpa", CPU)
    before = attend_dense(*qkv.unbind(1), layout)
    qkv[201:402] += 1
    changed = (attend_dense(*qkv.unbind(1), layout) != before).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == list(range(201, 402))


def test_varlen_boundaries():
    boundaries = build_packing(((2, 5), (3, 2)), "varlen", CPU).boundaries
    assert boundaries.dtype == torch.int32
    assert boundaries.tolist() == [0, 5, 10, 12, 14, 16]


def test_xformers_mask_is_the_block_diagonal():
    mask = build_packing(((2, 3), (1, 2)), "xformers", CPU).boundaries.materialize((8, 8))
    assert torch.equal(mask == 0, torch.block_diag(torch.ones(3, 3), torch.ones(3, 3), torch.ones(2, 2)).bool())


def test_varlen_runs_forward_and_backward_on_fake_tensors():
    with torch.device("meta"):
        model = ViT(BackboneSpec(dim=128, depth=1, heads=2, patch_size=4)).to(torch.bfloat16)
    fuse_backbone(model, "varlen")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
        features = model(torch.empty(2, 3, 16, 16), torch.empty(6, 3, 8, 8))
        features.cls.sum().backward()
    assert features.cls.shape == (8, 128)
    assert model.blocks[0].attn.qkv.weight.grad.shape == (384, 128)


def test_varlen_avoids_cudnn_on_an_h100_when_it_must_be_deterministic(monkeypatch, request):
    """PyTorch chooses inside its operator, so the operator's own code runs here, on fake CUDA tensors."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(varlen, "_should_use_cudnn", SHOULD_USE_CUDNN.__wrapped__)  # without its cache
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    configure_torch(ComputeConfig(deterministic=True), torch.device("cuda"))
    called = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            called.append(function.__name__)
            return function(*arguments, **keywords or {})

    with FakeTensorMode(), torch.device("cuda"), Recorder():
        q, boundaries = torch.empty(TOKENS, 2, 64, dtype=torch.bfloat16), torch.empty(9, dtype=torch.int32)
        varlen._varlen_attn._init_fn(q, q, q, boundaries, boundaries, 201, 201)
    assert [name for name in called if "attention" in name] == ["_flash_attention_forward.default"]
