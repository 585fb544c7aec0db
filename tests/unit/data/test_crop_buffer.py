import numpy as np
import pytest
import torch
from PIL import Image

from dinotrain.data.augment.crop_buffer import CropBuffer
from dinotrain.data.augment.crops import as_tensor, random_region, resize_crop, stack_crops
from dinotrain.data.batches import draw_batch, micro_batch_indices, training_decoding
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.read_ahead import read_image
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sources.opening import open_source
from tests.support.toy import toy_config

SHAPES = [(1, 1), (1, 40), (40, 1), (16, 16), (16, 33), (33, 16), (7, 9), (90, 70)]  # the crops' side is 16


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("deep", [(), (0,), (3, 4), range(len(SHAPES))], ids=["bytes", "last", "some", "floats"])
def test_a_buffer_holds_what_resizing_and_stacking_give(channels, deep):
    rng, buffer, wanted = np.random.default_rng(0), CropBuffer(len(SHAPES), 16, channels), []
    for row, (height, width) in reversed(list(enumerate(SHAPES))):
        image = rng.integers(0, 256, (100, 100, channels), dtype=np.uint8)
        image = image / np.float32(255) if row in deep else image
        wanted.insert(0, resize_crop(as_tensor(image)[:, 3 : 3 + height, 5 : 5 + width], 16))
        crop = buffer.fill(row, image[3 : 3 + height, 5 : 5 + width])
        torch.testing.assert_close(crop[0], wanted[0], atol=0, rtol=0)
    torch.testing.assert_close(buffer.pixels, stack_crops(wanted), atol=0, rtol=0, check_stride=True)


def test_a_worker_fills_shared_memory_so_that_sending_copies_nothing():
    def make(value):
        buffer = CropBuffer(1, 4, 3)
        buffer.fill(0, np.full((8, 8, 3), value, dtype=np.uint8))
        return buffer.pixels.is_shared(), buffer.pixels

    found = [(is_shared, pixels.unique().tolist()) for is_shared, pixels in prefetch(make, [5, 6], Workers(1))]
    assert found == [(True, [5]), (True, [6])]


@pytest.mark.parametrize("has_deep_image", [False, True])
def test_a_batch_equals_its_crops_cut_one_by_one(tmp_path, has_deep_image):
    rng = np.random.default_rng(0)
    for number, orientation in enumerate([1, 3, 6, 8]):
        exif, pixels = Image.Exif(), rng.integers(0, 256, (50, 70, 3), dtype=np.uint8)
        exif[0x0112] = orientation
        if has_deep_image and number == 2:
            Image.fromarray(pixels[..., 0] * np.uint16(257)).save(tmp_path / f"{number}.png")
        else:
            Image.fromarray(pixels).save(tmp_path / f"{number}.jpg", exif=exif)
    config = toy_config("dinov3_vitl16", "schedule.gram_weight.peak=1", images=4)
    source, rng, images = open_source(str(tmp_path), "data.path"), generator(config.seed, Purpose.CROPS, 2, 1), []
    for index in micro_batch_indices(config, source, 2, 1):
        image = as_tensor(read_image(source, index, training_decoding(config)))
        gram = [resize_crop(random_region(image, config.crops.global_area, rng), 32) for _ in range(2)]
        local = [resize_crop(random_region(image, config.crops.local_area, rng), 8) for _ in range(3)]
        images.append(([resize_crop(crop, 16) for crop in gram], local, gram))
    for found, views in zip(draw_batch(config, source, 2, 1)[:3], zip(*images, strict=True), strict=True):
        wanted = stack_crops([crop for view in zip(*views, strict=True) for crop in view])
        assert wanted.is_floating_point() == has_deep_image
        torch.testing.assert_close(found.pixels, wanted, atol=0, rtol=0)
