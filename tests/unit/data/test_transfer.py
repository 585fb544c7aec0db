import pytest
import torch
from torch.utils._pytree import tree_leaves

from dinotrain.data.batches import draw_batch
from dinotrain.data.device_transfer import Download, _copy_stream, to_device
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.sources.opening import open_source
from tests.support.toy import toy_config

GPU = torch.device("cuda", 0)
BUSY_CYCLES = 4_000_000_000  # about two seconds, in which the host queues all that a test has to queue


def test_a_loaders_batch_arrives_with_its_values_and_layout(device, photos):
    config, source = toy_config("dinov3_vitl16"), open_source(str(photos), "data.path")
    (raw,) = prefetch(lambda step: draw_batch(config, source, step, 0), [0], Workers(1, pin_memory=device == "cuda"))
    moved = to_device(raw, torch.device(device))
    assert type(moved) is type(raw)
    for found, wanted in zip(tree_leaves(moved), tree_leaves(raw), strict=True):
        if isinstance(wanted, torch.Tensor):
            assert found.device.type == device and (device == "cpu" or wanted.is_pinned())
            assert torch.equal(found.cpu(), wanted) and found.stride() == wanted.stride()
        else:
            assert found == wanted


@pytest.fixture
def pinned():
    """Eight batches. Memory and kernels are used once here, since a first use may make the host wait."""
    batches = [torch.full((1 << 20,), value).pin_memory() for value in range(1, 9)]
    for batch in [to_device(torch.zeros_like(batch), GPU) for batch in batches]:
        batch.max()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return batches


@pytest.mark.gpu
def test_copies_overtake_queued_kernels_and_spare_the_memory_that_those_will_read(pinned):
    torch.cuda._sleep(BUSY_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    largest = [to_device(batch, GPU).max() for batch in pinned]  # each copy is freed before its kernel runs
    _copy_stream(GPU, "up").synchronize()
    assert not busy.query()
    assert torch.stack(largest).tolist() == list(range(1, 9))


@pytest.mark.gpu
def test_kernels_wait_for_a_late_copy_and_the_host_does_not(pinned):
    with torch.cuda.stream(_copy_stream(GPU, "up")):
        torch.cuda._sleep(BUSY_CYCLES)
    busy = _copy_stream(GPU, "up").record_event()
    largest = to_device(pinned[4], GPU).max()
    assert not busy.query()
    assert largest.item() == 5


@pytest.mark.gpu
def test_a_download_follows_earlier_kernels_and_does_not_wait_for_later_ones(pinned):
    Download(to_device(pinned[0], GPU) + 1, GPU).result()
    torch.cuda._sleep(BUSY_CYCLES // 8)
    download = Download(to_device(pinned[2], GPU) + 1, GPU)
    torch.cuda._sleep(BUSY_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    assert download.result().unique().tolist() == [4]
    assert not busy.query()
