import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as reference
from PIL import Image, ImageFilter
from torch.utils._pytree import tree_leaves

from dinotrain.config.schema.views import ColourConfig, MasksConfig
from dinotrain.data.augment.colour import finish_crops, recolour
from dinotrain.data.augment.colour_draws import ColourDraws, blur_taps, draw_colours, jitter_draws
from dinotrain.data.augment.crops import centre_view, random_region, resize_crop
from dinotrain.data.augment.masks import draw_masks
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.device_transfer import to_device
from dinotrain.data.loader import Workers, step_batches
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.kernels.compiled import compile_static
from tests.support.toy import toy_config

JITTERS = {
    "brightness": lambda image, change: reference.adjust_brightness(image, 1 + change),
    "contrast": lambda image, change: reference.adjust_contrast(image, 1 + change),
    "saturation": lambda image, change: reference.adjust_saturation(image, 1 + change),
    "hue": reference.adjust_hue,
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "names", [list(JITTERS), ["brightness", "contrast"], ["hue"], ["saturation", "hue"]], ids="+".join
)
def test_jitter_in_every_order_matches_torchvision(names, rng):
    orders = list(itertools.permutations(names))
    images = torch.rand(len(orders), 3, 9, 9)
    images[:, :, 0] = images[:, :1, 0]  # grey pixels have no hue
    changes = {name: rng.uniform(-0.4, 0.4, len(orders)) for name in names}
    turns = {name: np.array([order.index(name) for order in orders]) for name in names}
    for row, found in enumerate(recolour(images, jitter_draws(changes, turns))):
        wanted = images[row]
        for name in orders[row]:
            wanted = JITTERS[name](wanted, float(changes[name][row]))
        torch.testing.assert_close(found, wanted, atol=3e-4, rtol=0)


def test_grey_blur_solarise_flip_and_normalisation_match_torchvision():
    pixels, first = torch.randint(256, (2, 3, 12, 12), dtype=torch.uint8), torch.tensor([True, False])
    taps = blur_taps(np.array([1.3, 1.3]), first.numpy(), "gaussian")
    cases = [
        (None, ColourDraws(grey=first), reference.rgb_to_grayscale(pixels[0] / 255, 3)),
        (None, ColourDraws(blur_taps=taps), reference.gaussian_blur(pixels[0] / 255, [9, 9], [1.3, 1.3])),
        (None, ColourDraws(solarise=first), reference.solarize(pixels[0], 128) / 255),
        (first, ColourDraws(), reference.horizontal_flip(pixels[0]) / 255),
    ]
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    for flips, draws, changed in cases:
        wanted = reference.normalize(torch.stack([changed, pixels[1] / 255]), mean, std)
        torch.testing.assert_close(
            finish_crops(pixels, flips, draws, mean, std, torch.float32), wanted, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("sigma", [0.1, 0.7, 1.5, 2.0])
def test_box_blur_matches_pillow_away_from_the_border(sigma, rng):
    pixels = rng.integers(0, 256, (32, 32), dtype=np.uint8)
    wanted = np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(sigma)))
    draws = ColourDraws(blur_taps=blur_taps(np.array([sigma]), np.array([True]), "boxes"))
    found = 255 * recolour(torch.from_numpy(pixels)[None, None] / 255, draws, "replicate")[0, 0].numpy()
    errors = np.abs(found - wanted)[4:-4, 4:-4]
    assert errors.max() < 3  # Pillow rounds after each of its six passes


COLOURS = {
    "gaussian": (3, ColourConfig(blur_kernel="gaussian")),
    "boxes": (3, ColourConfig(blur_kernel="boxes")),
    "widest blur": (3, ColourConfig(blur_kernel="boxes", blur_sigma=[0.1, 32.0])),
    "only contrast": (3, ColourConfig(brightness=0.0, saturation=0.0, hue=0.0)),
    "no contrast": (3, ColourConfig(contrast=0.0)),
    "five channels": (5, ColourConfig(saturation=0.0, hue=0.0, grey=0.0)),
}


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", COLOURS)
def test_compiled_colours_equal_eager_ones(name, backend, device, rng):
    channels, config = COLOURS[name]
    crops = 200  # enough for every order of the jitter
    pixels = torch.randint(256, (crops, 10, 12, channels), dtype=torch.uint8).permute(0, 3, 1, 2)
    draws = draw_colours(config, np.full(crops, 0.5), np.full(crops, 0.5), rng)
    inputs = to_device((pixels, torch.rand(crops) < 0.5, draws), torch.device(device))
    border = "reflect" if config.blur_kernel == "gaussian" else "replicate"
    arguments = *inputs, torch.rand(channels).tolist(), (1 + torch.rand(channels)).tolist(), torch.float32, border
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        found = compile_static(finish_crops)(*arguments)
    torch.compiler.reset()
    tolerance = 1e-5 if device == "cpu" else 2e-3  # a GPU's convolutions may use TF32
    torch.testing.assert_close(found, finish_crops(*arguments), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("recipe", "blur"), [("dino_vits16", [1.0, 0.1, 0.5]), ("dinov3_vitl16", [0.0, 0.9, 0.5])])
def test_rates_of_each_view(recipe, blur, photos):
    config = toy_config(recipe, "batch.size=1000", "batch.micro=1000", "crops.local_count=1")
    raw = draw_batch(config, open_source("sample:train", "data.path"), 0, 0)

    def rates(happens):
        return torch.cat([happens(crops) for crops in raw[:2]]).view(3, -1).float().mean(1).tolist()

    assert rates(lambda crops: crops.flips) == pytest.approx([0.5] * 3, abs=0.05)
    assert rates(lambda crops: crops.colours.jitter.hue != 0) == pytest.approx([0.8] * 3, abs=0.04)
    assert rates(lambda crops: crops.colours.grey) == pytest.approx([0.2] * 3, abs=0.04)
    assert rates(lambda crops: (crops.colours.blur_taps > 0).sum(1) > 1) == pytest.approx(blur, abs=0.05)
    assert raw.global_crops.colours.solarise.view(2, -1).float().mean(1).tolist() == pytest.approx([0, 0.2], abs=0.04)
    assert raw.local_crops.colours.solarise is None


def test_regions_keep_to_their_area_and_aspect(rng):
    image = torch.empty(3, 400, 400, dtype=torch.uint8)
    rows, columns = np.array([random_region(image, [0.05, 0.32], rng).shape[1:] for _ in range(2000)]).T
    assert np.quantile(rows * columns / 400**2, [0, 0.5, 1]) == pytest.approx([0.05, 0.185, 0.32], abs=0.01)
    assert np.quantile(columns / rows, [0, 0.5, 1]) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.02)


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (500, 2)])
def test_images_of_extreme_shapes_still_give_views(shape, rng):
    image = torch.full((3, *shape), 7, dtype=torch.uint8)
    for view in (resize_crop(random_region(image, [0.32, 1], rng), 16), centre_view(image, 16, 0.875)):
        assert torch.equal(view, torch.full((3, 16, 16), 7, dtype=torch.uint8))


@pytest.mark.parametrize("kind", ["independent", "stratified", "exact"])
def test_masks_hide_about_15_percent_and_keep_one_shape(kind, rng):
    draws = [draw_masks(MasksConfig(kind=kind), 128, 14, rng) for _ in range(10)]
    assert len({len(masks.patch_indices) for masks in draws}) == 1
    assert np.mean([masks.mask.float().mean() for masks in draws]) == pytest.approx(0.145, abs=0.015)
    for hidden, patch_indices, weights in draws:
        assert torch.equal(patch_indices[weights > 0], hidden.flatten().nonzero()[:, 0])
        torch.testing.assert_close(torch.zeros(128).index_add(0, patch_indices // 196, weights), hidden.any(1) / 128)
        assert hidden.sum(1).max() <= 98
        assert kind == "independent" or hidden.any(1).sum() == 64
    grids = draws[0].mask.view(-1, 14, 14)
    assert (grids[:, 1:] & grids[:, :-1]).sum() / grids[:, 1:].sum() > 0.6  # blocks, where single cells give 0.35


def test_exact_masks_climb_a_fixed_ladder(rng):
    counts = draw_masks(MasksConfig(), 8, 16, rng).mask.sum(1).sort().values
    assert counts.tolist() == [0, 0, 0, 0, 51, 76, 102, 128]


def test_crops_are_view_major(tmp_path):
    for value in range(6):
        Image.new("L", (30, 20), value).save(tmp_path / f"{value}.png")
    raw = draw_batch(toy_config("dinov3_vitl16"), open_source(str(tmp_path), "data.path"), step=2, micro=1)
    images = stream_indices(0, 6, 2 * 8 + 4, 4).tolist()
    assert raw.global_crops.pixels[:, 0, 0, 0].tolist() == images * 2
    assert raw.local_crops.pixels[:, 0, 0, 0].tolist() == images * 3


def test_gram_crops_show_the_global_crops_larger_and_undistorted(photos):
    source, gram = open_source(str(photos), "data.path"), "schedule.gram_weight.peak=1"
    plain = "colour.jitter=0", "colour.grey=0", "colour.blur=[0,0,0]", "colour.solarise=0"
    configs = toy_config("dinov3_vitl16", gram), toy_config("dinov3_vitl16", gram, *plain)
    distorted, clean = (
        finish_batch(draw_batch(config, source, 0, 0), config, torch.device("cpu"), torch.float32, False)
        for config in configs
    )
    assert torch.equal(distorted.gram_crops, clean.gram_crops)
    assert not torch.equal(distorted.global_crops, clean.global_crops)
    torch.testing.assert_close(
        torch.nn.functional.avg_pool2d(clean.gram_crops, 2), clean.global_crops, atol=0.06, rtol=0
    )


def test_batches_do_not_depend_on_workers_ranks_or_the_first_step(photos):
    config, source = toy_config("dinov3_7b"), open_source(str(photos), "data.path")
    *_, late = step_batches(config, source, range(4), World(), Workers(0))
    (second_rank,) = step_batches(config, source, range(3, 4), World(rank=1, size=2), Workers(2))
    torch.testing.assert_close(tree_leaves(second_rank), tree_leaves(late[1:]), atol=0, rtol=0)
    assert not torch.equal(late[0].masks.mask, late[1].masks.mask)
