"""The neighbour loss against its formula, and the update of its memory."""

import numpy as np
import pytest
import torch

from dinotrain.config.schema.objective import NeighboursConfig
from dinotrain.objectives.neighbours import Memory

DIM = 6
APPLIED = torch.tensor(True)


def memory_of(images, unreadable=(), **settings):
    """The images have the indices 0, 10, 20 and so on, and the last rows stay unused."""
    torch.manual_seed(0)
    memory = Memory(NeighboursConfig(memory_size=images + 7, **settings), DIM, torch.device("cpu"))
    memory.features[:images] = torch.randn(images, DIM) + 3
    memory.features[list(unreadable)] = 0
    memory.assign_rows(10 * torch.arange(images))
    return memory


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize(("images", "count", "used"), [(200, 3, 3), (200, 20, 4), (30, 20, 1)])
def test_each_crop_picks_the_neighbours_of_its_image(images, count, used):
    memory = memory_of(images, count=count, temperature=0.2)
    rows = [5, 17, 2, 29]
    cls = torch.randn(3 * len(rows), DIM)
    stored = memory.features[:images].double().numpy()
    keys = unit(stored - stored.mean(0))
    expected = []
    for view in cls.double().numpy().reshape(3, len(rows), DIM):
        for row, feature in zip(rows, unit(view), strict=True):
            logits = keys @ feature / 0.2
            nearest = np.argsort(-keys @ keys[row])[:used]
            expected.append(np.log(np.exp(logits).sum()) - logits[nearest].mean())
    assert memory.loss(cls, 10 * torch.tensor(rows)).item() == pytest.approx(np.mean(expected), rel=1e-5)


def test_a_row_moves_towards_the_mean_of_its_crops_in_all_micro_batches():
    memory = memory_of(20, momentum=0.75)
    before = memory.features.clone()
    first, second = torch.randn(2, 2, 2, DIM)  # each is [views, images, D]
    memory.loss(first.flatten(0, 1), torch.tensor([30, 50]))
    memory.loss(second.flatten(0, 1), torch.tensor([50, 70]))
    memory.update(APPLIED)

    first, second = (part.mean(0) - part.mean((0, 1)) + before[:20].mean(0) for part in (first, second))
    expected = before.clone()
    expected[[3, 5, 7]] = 0.75 * before[[3, 5, 7]] + 0.25 * torch.stack(
        [first[0], (first[1] + second[0]) / 2, second[1]]
    )
    torch.testing.assert_close(memory.features, expected)


def test_a_skipped_step_leaves_the_memory_as_it_was():
    memory = memory_of(20)
    before = memory.features.clone()
    memory.loss(torch.full([4, DIM], torch.nan), torch.tensor([30, 50]))
    memory.update(~APPLIED)
    assert torch.equal(memory.features, before)


@pytest.mark.parametrize("stranger", [40, 45, 10**6], ids=["unreadable", "between two rows", "after the last row"])
def test_an_image_without_a_row_has_no_target_and_changes_no_row(stranger):
    memory = memory_of(20, unreadable=[4])
    before = memory.features.clone()
    cls = torch.randn(4, DIM, requires_grad=True)
    memory.loss(cls, torch.tensor([stranger, stranger + 1])).backward()
    assert not cls.grad.any()
    memory.loss(cls, torch.tensor([stranger, 90]))
    memory.update(APPLIED)
    assert (memory.features != before).any(1).nonzero().tolist() == [[9]]
