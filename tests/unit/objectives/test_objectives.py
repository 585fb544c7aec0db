import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dinotrain.kernels.prototypes import (
    Chunking,
    Targets,
    TeacherLogits,
    cross_entropy,
    plain_cross_entropy,
    target_probabilities,
)
from dinotrain.models.head import l2_normalise
from dinotrain.objectives.losses import gram_loss
from dinotrain.objectives.regularisers import koleo_loss
from dinotrain.objectives.targets import next_centre, sinkhorn_bias, teacher_rows
from tests.support.tensors import relative_error

K, WIDTH = 96, 8
SEVERAL_CHUNKS = Chunking(chunk_bytes=4 * K * 10)
TEMPERATURE = torch.tensor(0.04)


def unit(*shape):
    return F.normalize(torch.randn(*shape, WIDTH), dim=-1)


def whole_sinkhorn(logits, rounds=3):
    log_q = logits.double() / 0.04
    for _ in range(rounds):
        log_q = log_q.log_softmax(0).log_softmax(1)
    return log_q.exp().float()


def probabilities(rows, bias):
    return target_probabilities(rows.logits.rows(slice(None)), TEMPERATURE, bias)[:, rows.is_real].flatten(0, 1)


@pytest.mark.parametrize("largest_logit", [1, 50])
@pytest.mark.parametrize("views", [1, 5])
@pytest.mark.parametrize("chunk_rows", [1, 17, 1000])
def test_chunked_loss_equals_the_plain_one(device, largest_logit, views, chunk_rows):
    bottleneck, prototypes = unit(views, 37), largest_logit * unit(K)
    prototypes[:2] = largest_logit * torch.stack([bottleneck[0, 0], -bottleneck[0, 0]])
    bottleneck, prototypes = bottleneck.to(device).requires_grad_(), prototypes.to(device).requires_grad_()
    teacher = TeacherLogits(bottleneck.detach()[:2].roll(1, 1), prototypes.detach())
    targets = Targets(teacher, TEMPERATURE.to(device), torch.randn(K, device=device))
    pairing = torch.randn(views, 2, device=device).softmax(1) if views > 1 else None
    arguments = bottleneck, prototypes, 0.1, targets, pairing, torch.rand(views, 37, device=device)

    def results(loss, entropies):
        return loss.detach(), entropies, *torch.autograd.grad(3 * loss, [bottleneck, prototypes])

    found = results(*cross_entropy(*arguments, Chunking(4 * K * views * chunk_rows)))
    wanted = results(*plain_cross_entropy(*arguments))
    assert all(part.isfinite().all() for part in found)
    assert max(map(relative_error, found, wanted)) < 5e-6 * largest_logit


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("chunks", [1, 2, 64])
def test_bf16_gradients_are_accurate_for_any_number_of_chunks(device, chunks, compiled):
    views, rows = 4, 512
    bottleneck = unit(views, rows).to(device, torch.bfloat16).requires_grad_()
    prototypes = unit(K).to(device, torch.bfloat16).requires_grad_()
    teacher = teacher_rows(unit(2, rows).to(device, torch.bfloat16), prototypes.detach())
    chunking = Chunking(4 * K * views * rows // chunks, compiled=compiled)
    temperature = TEMPERATURE.to(device)
    torch.compiler.reset()
    bias = sinkhorn_bias([teacher], temperature, 3, chunking)
    assert relative_error(bias, sinkhorn_bias([teacher], temperature, 3, Chunking(enabled=False))) < 1e-4

    pairing = torch.randn(views, 2, device=device).softmax(1)
    others = 0.1, Targets(teacher.logits, temperature, bias), pairing, torch.rand(views, rows, device=device)
    found, _ = cross_entropy(bottleneck, prototypes, *others, chunking)
    wanted, _ = plain_cross_entropy(bottleneck, prototypes, *others)
    torch.compiler.reset()
    gradients = [torch.autograd.grad(loss, [bottleneck, prototypes]) for loss in (found, wanted)]
    for found_grad, wanted_grad in zip(*gradients, strict=True):
        assert relative_error(found_grad.float(), wanted_grad.float()) < 6e-3


@pytest.mark.parametrize("largest_logit", [1, 50])
@pytest.mark.parametrize("keep_bytes", [0, 4 * 2 * 13 * K, 1 << 30])
def test_sinkhorn_bias_gives_the_targets_of_the_whole_batch(largest_logit, keep_bytes):
    bottleneck, prototypes = unit(3, 2, 13), largest_logit * unit(K)
    prototypes[:2] = largest_logit * torch.stack([bottleneck[0, 0, 0], -bottleneck[0, 0, 0]])
    batch = [teacher_rows(part, prototypes) for part in bottleneck]
    bias = sinkhorn_bias(batch, TEMPERATURE, 3, Chunking(SEVERAL_CHUNKS.chunk_bytes, keep_bytes))
    found = torch.cat([probabilities(rows, bias) for rows in batch])
    torch.testing.assert_close(
        found, whole_sinkhorn(bottleneck.flatten(0, 2) @ prototypes.T), atol=1e-5 * largest_logit, rtol=0
    )


def test_sinkhorn_survives_a_prototype_that_every_row_rejects():
    bottleneck, prototypes = F.normalize(0.1 * unit(1, 20) + torch.eye(WIDTH)[0], dim=-1), unit(K)
    prototypes[0] = -50 * torch.eye(WIDTH)[0]
    rows = teacher_rows(bottleneck, prototypes)
    found = probabilities(rows, sinkhorn_bias([rows], TEMPERATURE, 3, SEVERAL_CHUNKS))
    torch.testing.assert_close(found, whole_sinkhorn(bottleneck[0] @ prototypes.T), atol=5e-4, rtol=0)


def test_padding_changes_no_target_and_no_centre():
    bottleneck, prototypes, centre = unit(1, 30), 50 * unit(K), torch.randn(K)
    bare = [teacher_rows(bottleneck[:, :11], prototypes)]
    padded = [teacher_rows(bottleneck, prototypes, torch.arange(30) < real) for real in (11, 0)]
    biases = [sinkhorn_bias(batch, TEMPERATURE, 3, SEVERAL_CHUNKS) for batch in (bare, padded)]
    torch.testing.assert_close(
        probabilities(padded[0], biases[1]), probabilities(bare[0], biases[0]), atol=5e-4, rtol=0
    )
    torch.testing.assert_close(next_centre(centre, padded, 0.9), next_centre(centre, bare, 0.9))


def test_nothing_but_padding_gives_a_zero_loss_and_leaves_the_centre():
    bottleneck, prototypes, centre = unit(1, 8).requires_grad_(), unit(K), torch.randn(K)
    rows = teacher_rows(unit(1, 8), prototypes, torch.zeros(8, dtype=torch.bool))
    targets = Targets(rows.logits, TEMPERATURE, sinkhorn_bias([rows], TEMPERATURE, 3, SEVERAL_CHUNKS))
    loss, _ = cross_entropy(bottleneck, prototypes, 0.1, targets, None, torch.zeros(1, 8), SEVERAL_CHUNKS)
    assert loss == 0
    assert torch.autograd.grad(loss, bottleneck)[0].abs().max() == 0
    assert torch.equal(next_centre(centre, [rows], 0.9), centre)


def test_the_centre_follows_the_mean_of_the_micro_batches_means():
    bottleneck, prototypes, centre = unit(2, 1, 9), unit(K), torch.randn(K)
    batch = [
        teacher_rows(part, prototypes, torch.arange(9) < real) for part, real in zip(bottleneck, (2, 9), strict=True)
    ]
    mean = ((bottleneck[0, 0, :2] @ prototypes.T).mean(0) + (bottleneck[1, 0] @ prototypes.T).mean(0)) / 2
    torch.testing.assert_close(next_centre(centre, batch, 0.9), 0.9 * centre + 0.1 * mean)


@pytest.mark.parametrize("length", [1e-5, 1, 1e5])
def test_l2_normalise_has_the_value_and_gradient_of_pytorchs(device, length):
    x = (length * unit(5)).to(device).requires_grad_()
    found, wanted = l2_normalise(x), F.normalize(x, dim=-1)
    grad = torch.randn_like(x)
    assert relative_error(found, wanted) < 1e-6
    assert relative_error(*(torch.autograd.grad(y, x, grad)[0] for y in (found, wanted))) < 1e-5


def test_l2_normalise_keeps_zero_and_has_a_finite_gradient_there(device):
    x = torch.zeros(2, 4096, device=device, requires_grad=True)
    y = l2_normalise(x)
    assert not y.any()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_koleo_of_points_on_a_circle():
    angles = torch.tensor([[0.0, 0.2, 1.0]])
    points = 3 * torch.stack([angles.cos(), angles.sin()], dim=-1)
    chords = [2 * math.sin(gap / 2) for gap in (0.2, 0.2, 0.8)]
    assert koleo_loss(points).item() == pytest.approx(-sum(map(math.log, chords)) / 3, abs=1e-5)


def test_koleo_finds_neighbours_whose_dot_products_all_round_to_one():
    points = torch.tensor([[[1, 0], [1, 9e-5], [1, 1e-5], [1, 1e-4]]])
    assert koleo_loss(points).item() == pytest.approx(-math.log(1e-5), abs=1e-2)


def test_koleo_of_identical_points_is_finite():
    points = torch.ones(2, 4, 8, requires_grad=True)
    loss = koleo_loss(points)
    assert loss.isfinite() and torch.autograd.grad(loss, points)[0].isfinite().all()


def test_gram_loss_sees_only_similarities():
    patches = torch.randn(2, 9, WIDTH)
    rotation, _ = torch.linalg.qr(torch.randn(WIDTH, WIDTH))
    assert gram_loss(patches, 5 * patches @ rotation) < 1e-12
    assert gram_loss(torch.eye(4)[None], torch.ones(1, 16, 3)).item() == pytest.approx(12 / 16)


def test_the_gram_loss_of_bf16_features_has_the_plain_value_and_gradient(device):
    patches = torch.randn(2, 16, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    anchor = torch.randn(2, 64, 64, device=device, dtype=torch.bfloat16)
    resized = F.interpolate(anchor.float().mT.unflatten(2, (8, 8)), (4, 4), mode="bicubic").flatten(2).mT
    student, teacher = F.normalize(patches.float(), dim=-1), F.normalize(resized, dim=-1)
    found, wanted = gram_loss(patches, anchor), F.mse_loss(student @ student.mT, teacher @ teacher.mT)
    assert relative_error(found, wanted) < 2e-3
    assert relative_error(*(torch.autograd.grad(loss, patches)[0].float() for loss in (found, wanted))) < 1e-2


@pytest.mark.parametrize(("dtype", "in_tf32"), [(torch.bfloat16, 3), (torch.float32, 0)])
def test_only_the_gram_products_of_bf16_features_use_tf32(dtype, in_tf32):
    switches = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.name().endswith("mm"):
                switches.append(torch.backends.cuda.matmul.fp32_precision == "tf32")
            return operator(*arguments, **keywords or {})

    weight = torch.randn(8, 8, requires_grad=True)
    with Products():  # a float32 product comes before the loss, and its gradient's after it
        gram_loss((torch.randn(2, 4, 8) @ weight).to(dtype), torch.randn(2, 16, 8).to(dtype)).backward()
    assert sum(switches) == in_tf32 and not switches[0] and not switches[-1]
    assert not torch.backends.cuda.matmul.allow_tf32
